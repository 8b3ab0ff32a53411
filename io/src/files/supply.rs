//! Decodes a piece's blocks into records, either on the stage's thread or ahead of the stage on
//! other threads.
//!
//! A *piece* is the range of a file that one reader reads, and a *block* is a run of whole records.
//! The *stage* is the chain of fused steps that starts with this source and runs on one thread.
//! *Rejects* are records that cannot be decoded (dead letters).

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures::channel::{mpsc, oneshot};
use futures::{FutureExt, StreamExt};
use panewise_sdk::source::Reject;
use panewise_sdk::{Element, Error, ErrorKind, Result};

use super::blocks::{Block, Blocks, count_lines};
use super::format::{Decode, Decoded, Decoder};
use super::hive::partition_of;
use super::origin::{Lines, Origin};
use super::pieces::Piece;
use super::progress::FilePosition;
use super::{Files, NoteOrigin};
use crate::feed;

/// The records and rejects of one block.
pub(super) struct Parsed<T> {
    pub(super) records: Vec<T>,
    pub(super) rejects: Vec<Reject>,
    /// The block's start within its piece.
    pub(super) start: FilePosition,
    /// The block's end within its piece.
    pub(super) end: FilePosition,
}

/// Decodes the blocks of one piece, and adds the file name and line to each error.
pub(super) struct Parser<T, D> {
    /// Holds the piece, and converts line counts within the piece to line numbers in the file.
    file: Arc<Lines>,
    decoder: D,
    /// The user's function that stores a record's file and line in the record, if there is one.
    note_origin: Option<NoteOrigin<T>>,
}

impl<T, D: Decoder<T>> Parser<T, D> {
    /// Returns a function that opens a piece, and gives its blocks and their parser.
    pub(super) fn open<F: Decode<T, Decoder = D>>(
        piece: Piece,
        files: &Files<F, T>,
    ) -> impl FnOnce() -> Result<(Blocks, Self)> + Send + use<F, T, D> {
        let format = files.format.clone();
        let limit = files.max_record_bytes;
        let note_origin = files.note_origin;
        // These are the fields and values of the `field=value` folders that the file is in.
        let partition = partition_of(&files.path, &piece.path);
        move || {
            let (blocks, decoder) = piece
                .open(&format, limit)
                .map_err(|error| error.context(piece.name()))?;
            let parser = Parser {
                file: Lines::new(piece, partition),
                decoder,
                note_origin,
            };
            Ok((blocks, parser))
        }
    }

    pub(super) fn next_block(&self, blocks: &mut Blocks) -> Result<Option<Block>> {
        blocks.next().or_else(|error| {
            // `lines_before_error` is set if the error is about one line of the piece.
            let line = match blocks.lines_before_error {
                Some(lines) => format!(", line {}", self.file.number(lines)?),
                None => String::new(),
            };
            Err(error.context(format_args!("{}{line}", self.file.piece.name())))
        })
    }

    pub(super) fn parse(&self, block: &Block) -> Result<Parsed<T>> {
        // Expect one record for each line, but reserve no more than one for every 8 bytes.
        let capacity =
            ((block.end.lines - block.start.lines) as usize + 1).min(block.bytes.len() / 8);
        // `starts` collects each record's offset in the block, which gives the record's line.
        let starts = self
            .note_origin
            .is_some()
            .then(|| Vec::with_capacity(capacity));
        let mut decoded = Decoded {
            records: Vec::with_capacity(capacity),
            starts,
            bad: Vec::new(),
            origin: Origin::new(Arc::clone(&self.file), block.start.lines),
        };
        self.decoder
            .decode(block, &mut decoded)
            .map_err(|error| error.context(self.file.piece.name()))?;
        if let (Some(note), Some(starts)) = (self.note_origin, decoded.starts) {
            let mut lines_before = line_counter(block);
            for (record, start) in decoded.records.iter_mut().zip(starts) {
                note(
                    record,
                    Origin::new(Arc::clone(&self.file), lines_before(start)),
                );
            }
        }
        let mut lines_before = line_counter(block);
        let rejects = decoded.bad.into_iter().map(|bad| {
            let lines = lines_before(bad.bytes.start);
            let record = String::from_utf8_lossy(&block.bytes[bad.bytes]).into_owned();
            let reject = Reject {
                input: self.file.piece.name(),
                line: Some(self.file.number(lines)?),
                column: bad.column,
                cause: bad.cause,
                record,
            };
            // A fatal bad record, such as one with an unclosed quote, may include good records. So
            // it fails the job instead of becoming a reject.
            if bad.is_fatal {
                let help =
                    "correct the quoting; until then the rows that follow cannot be told apart";
                return Err(Error::new(ErrorKind::BadRecord, reject).help(help));
            }
            Ok(reject)
        });
        Ok(Parsed {
            rejects: rejects.collect::<Result<_>>()?,
            records: decoded.records,
            start: block.start,
            end: block.end,
        })
    }
}

/// Returns a function that gives the number of the piece's lines before an offset in the block. The
/// function must be called with increasing offsets.
fn line_counter(block: &Block) -> impl FnMut(usize) -> u64 {
    let mut counted_to = 0;
    let mut lines = block.start.lines;
    move |offset| {
        lines += count_lines(&block.bytes[counted_to..offset]);
        counted_to = offset;
        lines
    }
}

/// The future result of a block that some thread is decoding.
type PendingBlock<T> = oneshot::Receiver<Result<Parsed<T>>>;

/// The state that the read-ahead threads of one piece share.
struct ReadAhead<T, D> {
    input: Mutex<OrderedInput<T>>,
    parser: Parser<T, D>,
}

/// The input and the output queue. One lock covers both, so that results are queued in input order.
struct OrderedInput<T> {
    blocks: Blocks,
    queue: mpsc::Sender<PendingBlock<T>>,
}

/// Starts the read-ahead threads, and returns the queue of their results. One thread at a time
/// reads the next block from the input and queues a future for its result. The threads then decode
/// their blocks in parallel.
fn read_ahead<T: Element, D: Decoder<T>>(
    open: impl FnOnce() -> Result<(Blocks, Parser<T, D>)> + Send + 'static,
    threads: usize,
) -> Result<mpsc::Receiver<PendingBlock<T>>> {
    let (mut queue, pending_blocks) = mpsc::channel(2 * threads);
    // `Error::catch` turns a panic into an error.
    feed::spawn(move || match Error::catch(open) {
        Err(error) => {
            let (result_sender, pending) = oneshot::channel();
            _ = result_sender.send(Err(error));
            _ = queue.start_send(pending);
        }
        Ok((blocks, parser)) => {
            let input = Mutex::new(OrderedInput { blocks, queue });
            let shared = Arc::new(ReadAhead { input, parser });
            let work = move || while shared.decode_next().is_some() {};
            for _ in 1..threads {
                // A thread that cannot be started only makes reading slower.
                _ = feed::spawn(work.clone());
            }
            work();
        }
    })?;
    Ok(pending_blocks)
}

impl<T, D: Decoder<T>> ReadAhead<T, D> {
    /// Reads and decodes the next block. Returns `None` when the thread should end.
    fn decode_next(&self) -> Option<()> {
        let (result_sender, pending) = oneshot::channel();
        let block = {
            let OrderedInput { blocks, queue } = &mut *self.input.lock().ok()?;
            if !feed::wait_for_room(queue) {
                return None;
            }
            let block = Error::catch(|| self.parser.next_block(blocks)).transpose()?;
            queue.start_send(pending).ok()?;
            if block.is_err() {
                queue.close_channel();
            }
            block
        };
        let parsed = block.and_then(|block| Error::catch(|| self.parser.parse(&block)));
        result_sender.send(parsed).ok()
    }
}

/// The decoded blocks of one piece, in order.
pub(super) enum Supply<T, D> {
    /// The stage's own thread reads and decodes.
    Inline {
        blocks: Box<Blocks>,
        parser: Parser<T, D>,
    },
    /// Other threads read and decode ahead of the stage.
    Ahead {
        queue: mpsc::Receiver<PendingBlock<T>>,
        /// The block that the stage is waiting for.
        awaited: Option<PendingBlock<T>>,
    },
}

impl<T: Element, D: Decoder<T>> Supply<T, D> {
    pub(super) fn new<F: Decode<T, Decoder = D>>(
        piece: Piece,
        files: &Files<F, T>,
    ) -> Result<Self> {
        // This is the number of read-ahead threads that the piece is to have.
        let threads = piece.threads;
        let open = Parser::open(piece, files);
        if threads > 0 {
            return Ok(Self::Ahead {
                queue: read_ahead(open, threads)?,
                awaited: None,
            });
        }
        let (blocks, parser) = open()?;
        Ok(Self::Inline {
            blocks: Box::new(blocks),
            parser,
        })
    }

    /// Returns whether the next block has been read, and another thread is decoding it.
    pub(super) fn is_decoding(&self) -> bool {
        matches!(
            self,
            Self::Ahead {
                awaited: Some(_),
                ..
            }
        )
    }

    /// Stops reading ahead. Returns whether blocks may have been read ahead already.
    pub(super) fn close(&mut self) -> bool {
        let Self::Ahead { queue, .. } = self else {
            return false;
        };
        queue.close();
        true
    }

    /// Polls for the next block. The result is `None` at the end of the piece.
    pub(super) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Parsed<T>>>> {
        match self {
            Self::Inline { blocks, parser } => {
                let block = parser.next_block(blocks).transpose();
                Poll::Ready(block.map(|block| parser.parse(&block?)))
            }
            Self::Ahead { queue, awaited } => {
                if awaited.is_none() {
                    *awaited = std::task::ready!(queue.poll_next_unpin(cx));
                }
                let Some(pending) = awaited else {
                    return Poll::Ready(None);
                };
                let received = std::task::ready!(pending.poll_unpin(cx));
                *awaited = None;
                Poll::Ready(Some(received.unwrap_or_else(|_| {
                    Err(Error::failed("a thread that read the input has died"))
                })))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use rand::rngs::SmallRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::files::pieces::{self, Division};
    use crate::{Csv, Text};

    /// Divides a file among `workers` with no minimum piece size, and reads the pieces with a
    /// record size limit of `limit`, which also limits each block to about that size. Returns the
    /// number of pieces, and all records and rejects.
    fn read_in_pieces<T, F: Decode<T>>(
        format: &F,
        content: &[u8],
        workers: usize,
        limit: usize,
    ) -> (usize, (Vec<T>, Vec<Reject>)) {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(content).unwrap();
        let division = Division {
            workers,
            ordered: false,
            is_durable: false,
            min_piece_bytes: 1,
            max_record_bytes: limit,
        };
        let pieces = pieces::divide(vec![file.path().into()], format, &division).unwrap();
        let count = pieces.len();
        let mut records = Vec::new();
        let mut rejects = Vec::new();
        for piece in pieces {
            let (mut blocks, decoder) = piece.open(format, limit).unwrap();
            let parser = Parser {
                file: Lines::new(piece, Vec::new()),
                decoder,
                note_origin: None,
            };
            while let Some(block) = parser.next_block(&mut blocks).unwrap() {
                let parsed = parser.parse(&block).unwrap();
                records.extend(parsed.records);
                rejects.extend(parsed.rejects);
            }
        }
        (count, (records, rejects))
    }

    #[test]
    fn crlf_lines_appear_once_wherever_the_file_is_cut() {
        let content = b"\xef\xbb\xbfone\r\n\r\ntwo\r\nb\xffd\r\nthree\r\nfour";
        for (workers, limit) in
            (1..=content.len()).flat_map(|workers| (5..12).map(move |limit| (workers, limit)))
        {
            let (_, (lines, rejects)) =
                read_in_pieces(&Text::<String>::new("").format, content, workers, limit);
            assert_eq!(
                lines,
                ["one", "", "two", "three", "four"],
                "{workers} workers, limit {limit}"
            );
            assert_eq!(
                rejects.iter().map(|reject| reject.line).collect::<Vec<_>>(),
                [Some(4)]
            );
        }
    }

    #[test]
    fn rows_without_quotes_appear_once_wherever_the_file_is_cut() {
        let format = Csv::<(usize, String)>::new("").has_header(true).format;
        let rows = (0..140)
            .map(|length| (length, "x".repeat(length)))
            .collect::<Vec<_>>();
        for (workers, ending) in (1..40).zip(["\n", "\r\n", "\r"].into_iter().cycle()) {
            let lines = rows[..100 + workers]
                .iter()
                .map(|(id, text)| format!("{ending}{id},{text}"));
            let content = format!("\"id\",{}", "t".repeat(900)) + &lines.collect::<String>();
            let (_, read) = read_in_pieces(&format, content.as_bytes(), workers, 1000);
            assert_eq!(
                read,
                (rows[..100 + workers].to_vec(), Vec::new()),
                "{workers} workers"
            );
        }
    }

    #[test]
    fn quoted_line_breaks_give_the_same_rows_for_any_number_of_workers() {
        let format = Csv::<(u32, String)>::new("").has_header(true).format;
        for seed in 0..60 {
            let mut random = SmallRng::seed_from_u64(seed);
            let mut content = String::from("\u{feff}\"id\",text\r\n");
            let mut rows = Vec::new();
            for id in 0..40 {
                let parts = ["\n", "\r\n", "\"", ",", "7,", "x"];
                let mut text = (0..random.random_range(0..5))
                    .map(|_| *parts.choose(&mut random).unwrap())
                    .collect::<String>();
                if random.random_ratio(1, 5) {
                    text = "5\" disk".into();
                    content += &format!("{id},{text}\n");
                } else {
                    content += &format!("{id},\"{}\"\r\n", text.replace('"', "\"\""));
                }
                rows.push((id, text));
            }
            let workers = random.random_range(2..30);
            let limit = random.random_range(20..60);
            let (pieces, read) = read_in_pieces(&format, content.as_bytes(), workers, limit);
            assert!(pieces > 1);
            assert_eq!(read, (rows, Vec::new()), "seed {seed}");
        }
    }
}
