//! Turns a piece's blocks into records, on the stage's thread or ahead of it on others.

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures::channel::{mpsc, oneshot};
use futures::{FutureExt, StreamExt};
use panewise_sdk::source::Reject;
use panewise_sdk::{Element, Error, ErrorKind, Result};

use super::blocks::{Block, Blocks, count_lines};
use super::format::{Decode, Decoded, Decoder};
use super::origin::{Lines, Origin};
use super::pieces::Piece;
use super::progress::Place;
use super::{Files, NoteOrigin};
use crate::feed;

/// The content of one block.
pub(super) struct Parsed<T> {
    pub(super) records: Vec<T>,
    pub(super) rejects: Vec<Reject>,
    pub(super) span: [Place; 2],
}

/// Decodes the blocks of one piece, and says where in the file its faults are.
pub(super) struct Parser<T, D> {
    file: Arc<Lines>,
    decoder: D,
    note_origin: Option<NoteOrigin<T>>,
}

impl<T, D: Decoder<T>> Parser<T, D> {
    fn next_block(&self, blocks: &mut Blocks) -> Result<Option<Block>> {
        blocks.next().or_else(|error| {
            let line = if blocks.overflowed {
                format!(", line {}", self.file.number(blocks.place.lines)?)
            } else {
                String::new()
            };
            Err(error.context(format_args!("{}{line}", self.file.piece.name())))
        })
    }

    fn parse(&self, block: &Block) -> Result<Parsed<T>> {
        let room =
            ((block.span[1].lines - block.span[0].lines) as usize + 1).min(block.bytes.len() / 8);
        let starts = self.note_origin.map(|_| Vec::with_capacity(room));
        let mut decoded = Decoded {
            records: Vec::with_capacity(room),
            starts,
            bad: Vec::new(),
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
            span: block.span,
        })
    }
}

/// Gives how many lines of the piece come before each of some offsets in a block, which must be in order.
fn line_counter(block: &Block) -> impl FnMut(usize) -> u64 {
    let (mut counted, mut lines) = (0, block.span[0].lines);
    move |offset| {
        lines += count_lines(&block.bytes[std::mem::replace(&mut counted, offset)..offset]);
        lines
    }
}

/// A block that some thread is decoding.
type Promise<T> = oneshot::Receiver<Result<Parsed<T>>>;

/// Starts threads that take turns to cut a block and queue its promise, and then decode side by side.
fn read_ahead<T: Element, D: Decoder<T>>(
    open: impl FnOnce() -> Result<(Blocks, Parser<T, D>)> + Send + 'static,
    threads: usize,
) -> Result<mpsc::Receiver<Promise<T>>> {
    let (mut queue, promises) = mpsc::channel(2 * threads);
    feed::spawn(move || match Error::catch(open) {
        Err(error) => {
            let (keep, promise) = oneshot::channel();
            _ = (keep.send(Err(error)), queue.start_send(promise));
        }
        Ok((blocks, parser)) => {
            let shared = Arc::new((Mutex::new((blocks, queue)), parser));
            let work = move || while decode_next(&shared.0, &shared.1).is_some() {};
            // Fewer threads than were wanted are only slower.
            (1..threads).for_each(|_| _ = feed::spawn(work.clone()));
            work();
        }
    })?;
    Ok(promises)
}

fn decode_next<T, D: Decoder<T>>(
    turn: &Mutex<(Blocks, mpsc::Sender<Promise<T>>)>,
    parser: &Parser<T, D>,
) -> Option<()> {
    let (keep, promise) = oneshot::channel();
    let block = {
        let (blocks, queue) = &mut *turn.lock().ok()?;
        feed::wait_for_room(queue).then_some(())?;
        let block = Error::catch(|| parser.next_block(blocks)).transpose()?;
        queue.start_send(promise).ok()?;
        if block.is_err() {
            queue.close_channel();
        }
        block
    };
    keep.send(block.and_then(|block| Error::catch(|| parser.parse(&block))))
        .ok()
}

pub(super) enum Supply<T, D> {
    Here(Box<(Blocks, Parser<T, D>)>),
    /// The queue of promises, and the one that is being waited for.
    Ahead(mpsc::Receiver<Promise<T>>, Option<Promise<T>>),
}

impl<T: Element, D: Decoder<T>> Supply<T, D> {
    pub(super) fn new(piece: Piece, files: &Files<impl Decode<T, Decoder = D>, T>) -> Result<Self> {
        let (threads, format, limit, note_origin) = (
            piece.threads,
            files.format.clone(),
            files.max_record_bytes,
            files.note_origin,
        );
        let open = move || {
            let (blocks, decoder) = piece
                .open(&format, limit)
                .map_err(|error| error.context(piece.name()))?;
            Ok((
                blocks,
                Parser {
                    file: Lines::new(piece),
                    decoder,
                    note_origin,
                },
            ))
        };
        if threads == 0 {
            open().map(|here| Self::Here(Box::new(here)))
        } else {
            Ok(Self::Ahead(read_ahead(open, threads)?, None))
        }
    }

    pub(super) fn is_decoding(&self) -> bool {
        matches!(self, Self::Ahead(_, Some(_)))
    }

    /// Stops reading ahead, and says whether anything may have been.
    pub(super) fn close(&mut self) -> bool {
        let Self::Ahead(promises, _) = self else {
            return false;
        };
        promises.close();
        true
    }

    pub(super) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Parsed<T>>>> {
        match self {
            Self::Here(here) => {
                let (blocks, parser) = &mut **here;
                Poll::Ready(
                    parser
                        .next_block(blocks)
                        .transpose()
                        .map(|block| parser.parse(&block?)),
                )
            }
            Self::Ahead(promises, awaited) => {
                if awaited.is_none() {
                    *awaited = std::task::ready!(promises.poll_next_unpin(cx));
                }
                let Some(promise) = awaited else {
                    return Poll::Ready(None);
                };
                let kept = std::task::ready!(promise.poll_unpin(cx));
                *awaited = None;
                Poll::Ready(Some(kept.unwrap_or_else(|_| {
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

    /// Reads a file in as many pieces as it allows, with blocks no larger than `limit`.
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
            smallest: 1,
            max_record_bytes: limit,
        };
        let pieces = pieces::divide(file.path(), format, &division).unwrap();
        let (count, mut all) = (pieces.len(), (Vec::new(), Vec::new()));
        for piece in pieces {
            let (mut blocks, decoder) = piece.open(format, limit).unwrap();
            let parser = Parser {
                file: Lines::new(piece),
                decoder,
                note_origin: None,
            };
            while let Some(block) = parser.next_block(&mut blocks).unwrap() {
                let Parsed {
                    records, rejects, ..
                } = parser.parse(&block).unwrap();
                all.0.extend(records);
                all.1.extend(rejects);
            }
        }
        (count, all)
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
                Vec::from_iter(rejects.iter().map(|reject| reject.line)),
                [Some(4)]
            );
        }
    }

    #[test]
    fn rows_without_quotes_appear_once_wherever_the_file_is_cut() {
        let format = Csv::<(usize, String)>::new("").has_header(true).format;
        let rows = Vec::from_iter((0..140).map(|length| (length, "x".repeat(length))));
        for (workers, ending) in (1..40).zip(["\n", "\r\n", "\r"].into_iter().cycle()) {
            let lines = rows[..100 + workers]
                .iter()
                .map(|(id, text)| format!("{ending}{id},{text}"));
            let content = format!("\"id\",{}", "t".repeat(900)) + &String::from_iter(lines);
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
            let (mut content, mut rows) = (String::from("\u{feff}\"id\",text\r\n"), Vec::new());
            for id in 0..40 {
                let parts = ["\n", "\r\n", "\"", ",", "7,", "x"];
                let mut text = String::from_iter(
                    (0..random.random_range(0..5)).map(|_| *parts.choose(&mut random).unwrap()),
                );
                if random.random_ratio(1, 5) {
                    text = "5\" disk".into();
                    content += &format!("{id},{text}\n");
                } else {
                    content += &format!("{id},\"{}\"\r\n", text.replace('"', "\"\""));
                }
                rows.push((id, text));
            }
            let (workers, limit) = (random.random_range(2..30), random.random_range(20..60));
            let (pieces, read) = read_in_pieces(&format, content.as_bytes(), workers, limit);
            assert!(pieces > 1);
            assert_eq!(read, (rows, Vec::new()), "seed {seed}");
        }
    }
}
