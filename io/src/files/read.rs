//! Implements [`Source`] for [`Files`]. Each split (the unit of input that one reader reads) is a
//! [`Piece`]: a whole file or a range of one. A piece is decoded in *blocks*, which are runs of
//! whole records. *Rejects* are records that cannot be decoded (dead letters).

use std::path::PathBuf;
use std::task::{Context, Poll};

use panewise_sdk::source::{
    Chunk, Position, Read, Reader, Rereading, Source, SourceInfo, SplitRequest, Watermark,
};
use panewise_sdk::{Element, Error, Result};

use super::Files;
use super::format::{Decode, Decoder};
use super::pieces::{self, Division, MIN_PIECE_BYTES, Piece};
use super::progress::Progress;
use super::supply::{Parsed, Parser, Supply};

impl<F, T> Files<F, T> {
    /// Returns whether the input is a *pipe*, which in this file means standard input, or any path
    /// that exists and is not a regular file.
    fn is_pipe(&self) -> bool {
        super::is_standard(&self.path) || self.path.metadata().is_ok_and(|file| !file.is_file())
    }

    /// Returns whether the input gives new data each time it is opened. A pipe that is read as
    /// bounded input is assumed to give the same data when the program is run again, as with
    /// `cat file | program`.
    fn is_live(&self) -> bool {
        !self.bounded && self.is_pipe()
    }

    /// Decodes the input outside of any job, and passes the records of one block after another to
    /// `wants_more` until `wants_more` returns false. Records that cannot be decoded are skipped,
    /// and a pipe is not read. Returns whether the whole input has been read.
    #[doc(hidden)]
    pub fn preview(&self, mut wants_more: impl FnMut(Vec<T>) -> bool) -> Result<bool>
    where
        F: Decode<T>,
    {
        if self.is_pipe() {
            return Ok(false);
        }
        for path in self.selection.files()? {
            // `Parser::open` returns a function that opens the piece, which is called at once.
            let (mut blocks, parser) = Parser::open(Piece::whole(path), self)()?;
            while let Some(block) = parser.next_block(&mut blocks)? {
                if !wants_more(parser.parse(&block)?.records) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Divides the files at these paths into pieces.
    fn divide(&self, paths: Vec<PathBuf>, request: SplitRequest) -> Result<Vec<Piece>>
    where
        F: Decode<T>,
    {
        let division = Division {
            workers: request.parallelism,
            // `ordered` says that the pieces are read one after another, and `is_durable` that
            // checkpoints store the read positions.
            ordered: request.ordered || !self.bounded,
            is_durable: request.is_durable && !self.is_live(),
            min_piece_bytes: MIN_PIECE_BYTES,
            max_record_bytes: self.max_record_bytes,
        };
        pieces::divide(paths, &self.format, &division)
    }
}

impl<T: Element, F: Decode<T>> Source for Files<F, T> {
    type Item = T;
    type Split = Piece;

    fn info(&self) -> SourceInfo {
        let mut info = if self.bounded {
            SourceInfo::bounded()
        } else {
            // The watermark does not move until the input ends.
            SourceInfo::unbounded(Watermark::None)
        };
        // `sequential` says that the splits are read one after another. `finite` says that the
        // input is known to end, even if it is processed as an unbounded stream. `target` is the
        // name by which a checkpoint tells this source from others.
        info.sequential = !self.bounded;
        info.finite = !self.is_live();
        info.target = Some(self.path.display().to_string());
        // This function lets validation check that no sink writes files that this source reads.
        info.would_read = Some(super::would_read);
        // Only this process can read a pipe.
        info.is_local = self.is_pipe() && !self.path.is_dir();
        // `rereading` says whether the source can go back to an earlier position. `InNewRun` means
        // that it can do so only when the program is run again.
        if self.is_live() {
            info.rereading = Rereading::Never;
        } else if self.is_pipe() {
            info.rereading = Rereading::InNewRun;
        }
        info
    }

    /// Returns the field names of the first file that names its fields, as in a CSV header. A pipe
    /// can be read only once, so the result for a pipe is `None`.
    fn fields(&self) -> Result<Option<Vec<String>>> {
        if self.info().is_local {
            return Ok(None);
        }
        for path in self.selection.files()? {
            let piece = Piece::whole(path);
            let (_, decoder) = piece
                .open(&self.format, self.max_record_bytes)
                .map_err(|error| error.context(piece.name()))?;
            let Some(mut fields) = decoder.fields() else {
                continue;
            };
            // The user may have asked for the fields of the `field=value` folders too.
            if self.has_partition_fields {
                let mut names = self.partition_names()?;
                names.retain(|name| !fields.contains(name));
                fields.append(&mut names);
            }
            return Ok(Some(fields));
        }
        Ok(None)
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<Piece>> {
        self.divide(self.selection.files()?, request)
    }

    fn open(&self, piece: Piece) -> Result<Box<dyn Reader<T, Piece>>> {
        // A `Supply` reads and decodes the blocks, either on this thread or ahead on other threads.
        let supply = Supply::new(piece.clone(), self)?;
        let is_resuming = piece
            .progress
            .as_ref()
            .is_some_and(|progress| progress.start != progress.end);
        Ok(Box::new(PieceReader {
            piece,
            supply,
            records: Vec::new().into_iter(),
            is_resuming,
            is_pipe: self.is_pipe(),
        }))
    }

    /// Describes a read position for `panewise inspect`. `start` is the start of the current block,
    /// and `given` counts the records of that block that have been emitted.
    fn summary(&self, piece: &Piece) -> Option<String> {
        let Progress { start, given, .. } = piece.progress.as_ref()?;
        Some(format!(
            "{}, {given} records after line {}",
            piece.name(),
            start.lines
        ))
    }

    /// Checks that the files still hold what a checkpoint has read, and moves the checkpoint's read
    /// positions to the current files. A `Position`'s `rest` is the piece that the checkpoint
    /// stored.
    fn resume(&self, splits: &mut Vec<Position<Piece>>, request: SplitRequest) -> Result<()> {
        let listed = splits.iter().map(|split| split.rest.path.as_path());
        let pieces = self.divide(self.selection.files_resuming(listed)?, request)?;
        if pieces.len() != splits.len() {
            let cause = format!(
                "the number of files that match {} has changed from {} to {}",
                self.path.display(),
                splits.len(),
                pieces.len(),
            );
            return Err(Error::refused("input_changed", cause)
                .help("put the input back as it was, or start again with a new --checkpoint-dir"));
        }
        for (mut piece, Position { rest, is_done }) in pieces.into_iter().zip(splits) {
            piece
                .resume(rest, *is_done, &self.format, self.max_record_bytes)
                .map_err(|error| error.context(piece.name()))?;
            *rest = piece;
        }
        Ok(())
    }
}

/// The reader of one piece.
struct PieceReader<T, D> {
    piece: Piece,
    /// The piece's decoded blocks, in order.
    supply: Supply<T, D>,
    /// The records of the current block that have not been emitted.
    records: std::vec::IntoIter<T>,
    /// Whether the restored checkpoint was taken within the next block, so that some of the block's
    /// records have already been emitted.
    is_resuming: bool,
    /// Whether the input is a pipe. If so, waiting for bytes means that the reader has caught up
    /// with its input.
    is_pipe: bool,
}

impl<T: Element, D: Decoder<T>> Reader<T, Piece> for PieceReader<T, D> {
    /// Emits the next records into `chunk`, the runner's buffer, which takes `room()` more of them.
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        // Without checkpoints the piece has no position, so updates go to a throwaway value.
        // `given` counts the emitted records of the block from `start` to `end`.
        let mut unused = Progress::default();
        let progress = self.piece.progress.as_mut().unwrap_or(&mut unused);
        if self.records.len() == 0 {
            let Parsed {
                records,
                rejects,
                start,
                end,
            } = match self
                .supply
                .poll_next(&mut Context::from_waker(chunk.waker()))
            {
                Poll::Ready(Some(parsed)) => parsed?,
                Poll::Ready(None) => return Ok(Read::Done),
                // `Read::Pending` says that the reader has caught up, so it may count as an idle
                // source, which does not hold back the watermark. `Read::Fetching` says that input
                // exists but is not ready yet.
                Poll::Pending if self.is_pipe && !self.supply.is_decoding() => {
                    return Ok(Read::Pending);
                }
                Poll::Pending => return Ok(Read::Fetching(None)),
            };
            self.records = records.into_iter();
            if self.is_resuming {
                self.is_resuming = false;
                // Skip the records that were emitted before the checkpoint.
                if progress.given > 0 {
                    self.records.nth(progress.given - 1);
                }
            } else {
                for reject in rejects {
                    chunk.reject(reject)?;
                }
                progress.start = start;
                progress.end = end;
                progress.given = 0;
            }
        }
        let count = chunk.room().min(self.records.len());
        chunk.extend(self.records.by_ref().take(count));
        progress.given += count;
        if self.records.len() == 0 {
            progress.start = progress.end;
            progress.given = 0;
        }
        Ok(Read::More)
    }

    /// Returns the piece with its current position, for a checkpoint.
    fn rest(&self) -> Piece {
        self.piece.clone()
    }

    /// Stops reading a pipe when the job stops or drains. Returns true if blocks that were read
    /// ahead must still be emitted, since a pipe cannot give them again.
    fn drain(&mut self) -> bool {
        self.is_pipe && self.supply.close()
    }
}
