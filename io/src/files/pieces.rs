//! Divides the files of a pattern into pieces that can be read side by side.
#![allow(unreachable_pub)]

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::thread;

use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use memchr::memchr;
use panewise_sdk::Result;
use serde::{Deserialize, Serialize};

use super::blocks::{Blocks, count_lines, unreadable};
use super::compression::Compression;
use super::format::Decode;
use super::handle::Handle;
use super::is_standard;
use super::progress::{Progress, changed};
use super::stored::{self, Seekable, Stamp, Stored, expand};

/// Below this many bytes, a second worker costs more than it saves.
pub(super) const SMALLEST_PIECE: u64 = 256 << 10;

/// A range of one file that starts and ends between records.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Piece {
    pub(super) path: PathBuf,
    start: u64,
    /// `None` is the end of the file.
    end: Option<u64>,
    /// How many threads read and decode ahead of the stage. With none, the stage does that itself.
    pub(super) threads: usize,
    /// How far it has been read, if that is stored. The piece is then a whole file.
    pub(super) progress: Option<Progress>,
    /// Whether its last line may yet get longer.
    #[serde(skip)]
    is_growing: bool,
    /// The file itself, if it is held open and so need no longer be at its path.
    #[serde(skip)]
    pub(super) handle: Option<Handle>,
}

/// How the pieces of an input are wanted.
pub(super) struct Division {
    pub(super) workers: usize,
    /// Whether they are read one after another, so that cutting files gains nothing.
    pub(super) ordered: bool,
    /// Whether positions in them are stored. Files are then not cut, since a cut depends on the parallelism,
    /// and would move if an unread record were corrected.
    pub(super) is_durable: bool,
    pub(super) smallest: u64,
    pub(super) max_record_bytes: usize,
}

pub(super) fn divide<T, F: Decode<T>>(
    path: &Path,
    format: &F,
    division: &Division,
) -> Result<Vec<Piece>> {
    // Pipes and devices have no size, and can be opened only once.
    let stamped = |path: PathBuf| {
        Ok((
            Stored::at(&path)
                .map_err(|error| unreadable(error).context(path.display()))?
                .stamp,
            path,
        ))
    };
    let files = expand(path)?
        .into_iter()
        .map(stamped)
        .collect::<Result<Vec<_>>>()?;
    let total: u64 = files
        .iter()
        .filter_map(|(stamp, _)| Some(stamp.as_ref()?.bytes))
        .sum();
    let share = total
        .div_ceil(division.workers as u64)
        .max(division.smallest);
    let spare = if division.ordered {
        division.workers
    } else {
        division.workers / files.len()
    };

    let mut pieces = Vec::new();
    for (stamp, path) in files {
        let size = stamp.as_ref().map(|stamp| stamp.bytes);
        let progress = division.is_durable.then(|| Progress {
            stamp,
            ..Progress::default()
        });
        let mut whole = Piece {
            progress,
            ..Piece::whole(path)
        };
        let cuts = match size {
            Some(size) if size > share && !division.ordered && !division.is_durable => {
                let parts = size.div_ceil(share);
                let targets = Vec::from_iter((1..parts).map(|part| size / parts * part));
                whole
                    .cuts(format, &targets, division.max_record_bytes)
                    .map_err(|error| error.context(whole.name()))?
            }
            _ => Vec::new(),
        };
        whole.threads = match size {
            None => spare.max(1),
            Some(size) if cuts.is_empty() && spare > 1 && size > division.smallest => spare,
            Some(_) => 0,
        };
        let (starts, ends) = (
            [0].into_iter().chain(cuts.clone()),
            cuts.into_iter().map(Some).chain([None]),
        );
        pieces.extend(starts.zip(ends).map(|(start, end)| Piece {
            start,
            end,
            ..whole.clone()
        }));
    }
    Ok(pieces)
}

impl Piece {
    pub(super) fn whole(path: PathBuf) -> Self {
        Self {
            path,
            start: 0,
            end: None,
            threads: 0,
            progress: None,
            is_growing: false,
            handle: None,
        }
    }

    /// What is left of a file that may grow, within its first `size` bytes.
    pub(super) fn up_to(&self, size: u64, is_complete: bool) -> Self {
        let progress = Some(Progress {
            stamp: Some(Stamp::new(size, None)),
            ..self.progress.clone().unwrap_or_default()
        });
        Self {
            end: Some(size),
            progress,
            is_growing: !is_complete,
            ..self.clone()
        }
    }

    /// The file, as it is stored.
    pub(super) fn file(&self) -> io::Result<Box<dyn Seekable>> {
        match &self.handle {
            Some(handle) => Ok(Box::new(handle.clone())),
            None => stored::open(&self.path),
        }
    }

    pub(super) fn name(&self) -> String {
        if is_standard(&self.path) {
            "standard input".into()
        } else {
            self.path.display().to_string()
        }
    }

    /// The bytes from `start` to the end of the piece. From the start of a file they are made UTF-8.
    fn bytes(
        &self,
        start: u64,
        encoding: Option<&'static Encoding>,
    ) -> io::Result<Box<dyn Read + Send>> {
        let raw: Box<dyn Read + Send> = if is_standard(&self.path) {
            Box::new(io::stdin())
        } else {
            let mut file = self.file()?;
            if start > 0 {
                file.seek(SeekFrom::Start(start))?;
            }
            Compression::of(&self.path)
                .reader(file.take(self.end.map_or(u64::MAX, |end| end - start)))?
        };
        Ok(if start > 0 {
            raw
        } else {
            Box::new(
                DecodeReaderBytesBuilder::new()
                    .encoding(encoding)
                    .bom_override(true)
                    .utf8_passthru(true)
                    .strip_bom(true)
                    .build(raw),
            )
        })
    }

    /// The blocks of the piece, and the decoder that its file's header calls for.
    pub(super) fn open<T, F: Decode<T>>(
        &self,
        format: &F,
        limit: usize,
    ) -> Result<(Blocks, F::Decoder)> {
        let mut blocks = self.blocks(format, 0, limit)?;
        let decoder = format.begin(&mut blocks)?;
        let separator = blocks.separator;
        if self.start > 0 {
            blocks = self.blocks(format, self.start, limit)?;
        } else if let Some(Progress {
            start, end, stamp, ..
        }) = self
            .progress
            .as_ref()
            .filter(|progress| progress.end.offset > 0)
        {
            match stamp
                .as_ref()
                .map(|_| self.text_start(format))
                .transpose()?
                .flatten()
            {
                Some(text_start) => {
                    (blocks, blocks.place) = (
                        self.blocks(format, text_start + start.offset, limit)?,
                        *start,
                    )
                }
                None => blocks.read_until(*start, drop)?,
            }
            blocks.forced_end = (end != start).then_some(*end);
        }
        (blocks.separator, blocks.is_growing) = (separator, self.is_growing);
        Ok((blocks, decoder))
    }

    fn blocks<T>(&self, format: &impl Decode<T>, start: u64, limit: usize) -> Result<Blocks> {
        Ok(Blocks::new(
            self.bytes(start, format.encoding()?).map_err(unreadable)?,
            limit,
            self.progress.is_some(),
        ))
    }

    /// Where a file's text starts, if offsets in that are offsets in the file. In UTF-16 or a legacy encoding they are not.
    fn text_start<T>(&self, format: &impl Decode<T>) -> Result<Option<u64>> {
        let mut file = BufReader::new(self.file().map_err(unreadable)?);
        Ok(match file.fill_buf().map_err(unreadable)? {
            _ if Compression::of(&self.path) != Compression::None
                || format.encoding()?.is_some() =>
            {
                None
            }
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => None,
            [0xef, 0xbb, 0xbf, ..] => Some(3),
            _ => Some(0),
        })
    }

    /// Carries on from a checkpoint's piece, if what that had read is the same here. The file may have moved.
    pub(super) fn resume<T>(
        &mut self,
        earlier: &Self,
        is_done: bool,
        format: &impl Decode<T>,
        limit: usize,
    ) -> Result<()> {
        let (Some(fresh), Some(progress)) = (self.progress.clone(), &earlier.progress) else {
            return Ok(());
        };
        // A pipe can be read only once, so its reader checks it, if it is to have one.
        let is_checked = if fresh.stamp.is_none() {
            !is_done
        } else {
            (&self.path, &fresh.stamp) == (&earlier.path, &progress.stamp)
        };
        if !is_checked {
            // A file that had no record has no position either, although it may have a header.
            let mut blocks = if is_done && progress.end.offset == 0 {
                self.open(format, limit)?.0
            } else {
                self.blocks(format, 0, limit)?
            };
            if progress.end.offset > 0 {
                blocks.read_until(progress.end, drop)?;
            }
            if is_done && blocks.next()?.is_some() {
                return Err(changed());
            }
        }
        self.progress = Some(Progress {
            stamp: fresh.stamp,
            ..progress.clone()
        });
        Ok(())
    }

    /// How many lines of the file precede the piece. It reads them, so ask only to report a fault.
    pub(super) fn lines_before(&self) -> io::Result<u64> {
        let mut lines = 0;
        if self.start > 0 {
            let mut file = BufReader::with_capacity(1 << 16, self.file()?.take(self.start));
            while let bytes @ [_, ..] = file.fill_buf()? {
                lines += count_lines(bytes);
                let count = bytes.len();
                file.consume(count);
            }
        }
        Ok(lines)
    }

    /// For each target, a place soon after it at which a record starts.
    fn cuts<T, F: Decode<T>>(&self, format: &F, targets: &[u64], limit: usize) -> Result<Vec<u64>> {
        let Some(mark) = self.text_start(format)? else {
            return Ok(Vec::new());
        };
        if !F::MULTILINE {
            return self.line_starts(targets, 0).map_err(unreadable);
        }
        let (mut blocks, _) = self.open(format, limit)?;
        let header_end = blocks.place.offset + mark;
        let mut cuts = self.line_starts(targets, header_end).map_err(unreadable)?;
        if cuts
            .last()
            .is_some_and(|&last| self.has_no_quote(header_end..last, targets.len() as u64 + 1))
        {
            return Ok(cuts);
        }
        // Only a scan from the start can tell which line breaks are inside quotes. A fault that stops it
        // is met again, and reported with its line, by the reader of the last piece.
        cuts.clear();
        for &target in targets {
            while blocks.place.offset + mark < target {
                let Ok(Some(_)) = blocks.next() else {
                    return Ok(cuts);
                };
            }
            cuts.push(blocks.place.offset + mark);
        }
        cuts.dedup();
        Ok(cuts)
    }

    /// For each target, where the next line starts, from `least` on.
    fn line_starts(&self, targets: &[u64], least: u64) -> io::Result<Vec<u64>> {
        let (mut file, mut cuts) = (BufReader::new(self.file()?), Vec::new());
        for &target in targets {
            let target = file.seek(SeekFrom::Start(target.max(least)))?;
            cuts.push(target + file.skip_until(b'\n')? as u64);
        }
        cuts.dedup();
        Ok(cuts)
    }

    /// Searches a range of the file on several threads. It says no if anything fails.
    fn has_no_quote(&self, range: Range<u64>, threads: u64) -> bool {
        let share = (range.end - range.start).div_ceil(threads);
        let search = |start: u64| -> io::Result<bool> {
            let mut file = self.file()?;
            file.seek(SeekFrom::Start(start))?;
            let mut file = BufReader::with_capacity(
                1 << 17,
                file.take(share.min(range.end.saturating_sub(start))),
            );
            while memchr(b'"', file.fill_buf()?).is_none() && !file.buffer().is_empty() {
                file.consume(file.buffer().len());
            }
            Ok(file.buffer().is_empty())
        };
        thread::scope(|scope| {
            let start = |part| {
                thread::Builder::new()
                    .spawn_scoped(scope, move || search(range.start + part * share))
            };
            let searches = Vec::from_iter((0..threads).map(start));
            searches
                .into_iter()
                .all(|search| search.is_ok_and(|search| matches!(search.join(), Ok(Ok(true)))))
        })
    }
}
