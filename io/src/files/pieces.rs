//! Divides the files that match a glob pattern into pieces that can be read in parallel. A *piece*
//! is a range of one file, and is a file source's split: the unit of input that one reader reads.
//!
//! A piece is read in *blocks*, which are runs of whole records. A file's *stamp* is its size and
//! modification time. A parameter named `limit` is the maximum size of a record, in bytes.
#![allow(unreachable_pub)]

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;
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
use super::stored::{self, FileVersion, Seekable, Stored};

/// The file size below which reading on a second thread costs more than it saves.
pub(super) const MIN_PIECE_BYTES: u64 = 256 << 10;

/// A range of one file that starts and ends between records.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Piece {
    pub(super) path: PathBuf,
    start: u64,
    /// The offset at which the piece ends, or `None` for the end of the file.
    end: Option<u64>,
    /// How many extra threads read and decode ahead of the worker thread that runs the source. With
    /// 0, that thread reads and decodes by itself.
    pub(super) threads: usize,
    /// The read position, if checkpoints store one. The piece is then a whole file. The position's
    /// `start` and `end` are the bounds of the block whose records are being emitted, and are equal
    /// between two blocks.
    pub(super) progress: Option<Progress>,
    /// Whether the piece's last line may still grow.
    #[serde(skip)]
    is_growing: bool,
    /// Whether the file is a followed log.
    #[serde(skip)]
    pub(super) is_log: bool,
    /// The open file, if it is held open so that it can still be read after it has been renamed or
    /// removed.
    #[serde(skip)]
    pub(super) handle: Option<Handle>,
}

/// The settings for dividing an input into pieces.
pub(super) struct Division {
    /// The number of worker threads that read the source.
    pub(super) workers: usize,
    /// Whether the pieces are read one after another, so that cutting files gains nothing.
    pub(super) ordered: bool,
    /// Whether checkpoints store positions in the pieces. Files are then not cut, because a resumed
    /// job must get the same pieces. A cut depends on the parallelism and on the file's size, which
    /// changes if the user corrects a bad record that has not been read yet.
    pub(super) is_durable: bool,
    pub(super) min_piece_bytes: u64,
    pub(super) max_record_bytes: usize,
}

/// Returns the pieces of all files at these paths.
pub(super) fn divide<T, F: Decode<T>>(
    paths: Vec<PathBuf>,
    format: &F,
    division: &Division,
) -> Result<Vec<Piece>> {
    // Pipes and devices have no stamp and so no size, and can be opened only once.
    let mut files = Vec::new();
    for path in paths {
        let file = Stored::at(&path).map_err(|error| unreadable(error).context(path.display()))?;
        files.push((file.stamp, path));
    }
    let total: u64 = files
        .iter()
        .filter_map(|(stamp, _)| Some(stamp.as_ref()?.bytes))
        .sum();
    let bytes_each = total
        .div_ceil(division.workers as u64)
        .max(division.min_piece_bytes);
    let threads_per_file = if division.ordered {
        division.workers
    } else {
        division.workers / files.len().max(1)
    };

    // `HAS_LINES` says that each record of the format ends with a line break.
    let may_cut = F::HAS_LINES && !division.ordered && !division.is_durable;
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
            Some(size) if size > bytes_each && may_cut => {
                let parts = size.div_ceil(bytes_each);
                let targets = (1..parts)
                    .map(|part| size / parts * part)
                    .collect::<Vec<_>>();
                whole
                    .cuts(format, &targets, division.max_record_bytes)
                    .map_err(|error| error.context(whole.name()))?
            }
            _ => Vec::new(),
        };
        whole.threads = match size {
            None => threads_per_file.max(1),
            Some(size)
                if cuts.is_empty() && threads_per_file > 1 && size > division.min_piece_bytes =>
            {
                threads_per_file
            }
            Some(_) => 0,
        };
        let starts = [0].into_iter().chain(cuts.clone());
        let ends = cuts.into_iter().map(Some).chain([None]);
        pieces.extend(starts.zip(ends).map(|(start, end)| Piece {
            start,
            end,
            ..whole.clone()
        }));
    }
    Ok(pieces)
}

impl Piece {
    /// Creates a piece that covers a whole file.
    pub(super) fn whole(path: PathBuf) -> Self {
        Self {
            path,
            start: 0,
            end: None,
            threads: 0,
            progress: None,
            is_growing: false,
            is_log: false,
            handle: None,
        }
    }

    /// Returns the unread part of the first `size` bytes of a file that may grow. Unless
    /// `is_complete` is set, a last line without a line break is left unread.
    pub(super) fn up_to(&self, size: u64, is_complete: bool) -> Self {
        let progress = Some(Progress {
            stamp: Some(FileVersion::new(size, None)),
            ..self.progress.clone().unwrap_or_default()
        });
        Self {
            end: Some(size),
            progress,
            is_growing: !is_complete,
            ..self.clone()
        }
    }

    /// Opens the file, without decompressing it.
    pub(super) fn file(&self) -> io::Result<Box<dyn Seekable>> {
        match &self.handle {
            Some(handle) => Ok(Box::new(handle.clone())),
            None => stored::open(&self.path),
        }
    }

    /// Returns the file's name for messages.
    pub(super) fn name(&self) -> String {
        if is_standard(&self.path) {
            "standard input".into()
        } else {
            self.path.display().to_string()
        }
    }

    /// Returns a reader from the offset `start` to the end of the piece. With a `start` of 0, the
    /// bytes are converted to UTF-8. Any other `start` is used only for files that are UTF-8
    /// already.
    pub(super) fn bytes(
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

    /// Opens the piece at its read position. Returns its blocks, and the decoder that the file's
    /// header calls for.
    pub(super) fn open<T, F: Decode<T>>(
        &self,
        format: &F,
        limit: usize,
    ) -> Result<(Blocks, F::Decoder)> {
        let mut blocks = self.blocks(format, 0, limit)?;
        if self.may_start_with_hole() {
            blocks.skip_zeros()?;
        }
        // `begin` consumes the header. It also tells `blocks` how to find the ends of records: by a
        // CSV `dialect`, or by a `json_layout`. Those settings are carried over if the file is
        // opened again below.
        let decoder = format.begin(&mut blocks)?;
        let dialect = blocks.dialect;
        let json_layout = blocks.json_layout;
        if self.start > 0 {
            blocks = self.blocks(format, self.start, limit)?;
        } else if let Some(progress) = &self.progress
            && progress.end.offset > 0
        {
            // A pipe has no stamp, and cannot seek.
            let text_start = match progress.stamp {
                Some(_) => self.text_start(format)?,
                None => None,
            };
            if let Some(text_start) = text_start {
                blocks = self.blocks(format, text_start + progress.start.offset, limit)?;
                // `place` is the reader's current position in the text.
                blocks.place = progress.start;
            } else {
                blocks.read_until(progress.start, drop)?;
            }
            // If the checkpoint was taken partway through a block, that block must end where it did
            // before.
            blocks.forced_end = (progress.end != progress.start).then_some(progress.end);
        }
        blocks.dialect = dialect;
        blocks.json_layout = json_layout;
        blocks.is_growing = self.is_growing;
        Ok((blocks, decoder))
    }

    /// Returns whether zero bytes at the start of the file are no part of its text. If a log is
    /// truncated while its writer keeps its offset, the next write leaves such a hole. That applies
    /// to followed logs, unless a stored position is within a block that starts at the hole.
    fn may_start_with_hole(&self) -> bool {
        let is_outside = |read: &Progress| read.start.offset > 0 || read.end.offset == 0;
        self.is_log && self.progress.as_ref().is_some_and(is_outside)
    }

    fn blocks<T>(&self, format: &impl Decode<T>, start: u64, limit: usize) -> Result<Blocks> {
        Ok(Blocks::new(
            self.bytes(start, format.encoding()?).map_err(unreadable)?,
            limit,
            self.progress.is_some(),
        ))
    }

    /// Returns the offset of the file's text, after any byte-order mark. Returns `None` if offsets
    /// in the text are not offsets in the file, as with compression, UTF-16 or a legacy encoding.
    fn text_start<T>(&self, format: &impl Decode<T>) -> Result<Option<u64>> {
        let mut file = BufReader::new(self.file().map_err(unreadable)?);
        let head = file.fill_buf().map_err(unreadable)?;
        if Compression::of(&self.path) != Compression::None || format.encoding()?.is_some() {
            return Ok(None);
        }
        Ok(match head {
            // These are the byte-order marks of UTF-16, and then that of UTF-8.
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => None,
            [0xef, 0xbb, 0xbf, ..] => Some(3),
            _ => Some(0),
        })
    }

    /// Takes over the read position of a checkpoint's piece. Fails with the error `input_changed`
    /// unless this piece starts with the text that the earlier piece had read. The file may have
    /// moved. `is_done` says that the earlier piece was read to its end, and the file must then
    /// have no further records.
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
        // The check reads the text again and compares its CRC. A file with the same path and stamp
        // needs no check. A pipe can be read only once, so its reader does the check. A finished
        // pipe gets no reader, and is checked here.
        let can_skip_check = if fresh.stamp.is_none() {
            !is_done
        } else {
            self.path == earlier.path && fresh.stamp == progress.stamp
        };
        if !can_skip_check {
            // A file that had no record has no position either, although it may have a header.
            let mut blocks = if is_done && progress.end.offset == 0 {
                let (blocks, _) = self.open(format, limit)?;
                blocks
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

    /// Returns how many lines of the file precede the piece. This reads those lines, so call it
    /// only to report an error.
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

    /// Returns, for each target offset, an offset soon after it at which a record starts.
    fn cuts<T, F: Decode<T>>(&self, format: &F, targets: &[u64], limit: usize) -> Result<Vec<u64>> {
        let Some(bom_bytes) = self.text_start(format)? else {
            return Ok(Vec::new());
        };
        // `MULTILINE` says that a record can contain a line break, as a quoted CSV field can.
        if !F::MULTILINE {
            return self.line_starts(targets, 0).map_err(unreadable);
        }
        let (mut blocks, _) = self.open(format, limit)?;
        let header_end = blocks.place.offset + bom_bytes;
        let mut cuts = self.line_starts(targets, header_end).map_err(unreadable)?;
        if cuts
            .last()
            .is_some_and(|&last| self.has_no_quote(header_end..last, targets.len() as u64 + 1))
        {
            return Ok(cuts);
        }
        // Only a scan from the start can tell which line breaks are inside quotes. If an error
        // stops the scan, the reader of the last piece meets the error again and reports it with
        // its line.
        cuts.clear();
        for &target in targets {
            while blocks.place.offset + bom_bytes < target {
                let Ok(Some(_)) = blocks.next() else {
                    return Ok(cuts);
                };
            }
            cuts.push(blocks.place.offset + bom_bytes);
        }
        cuts.dedup();
        Ok(cuts)
    }

    /// Returns, for each target offset, the start of the next line at or after `min_offset`.
    fn line_starts(&self, targets: &[u64], min_offset: u64) -> io::Result<Vec<u64>> {
        let mut file = BufReader::new(self.file()?);
        let mut cuts = Vec::new();
        for &target in targets {
            let target = file.seek(SeekFrom::Start(target.max(min_offset)))?;
            cuts.push(target + file.skip_until(b'\n')? as u64);
        }
        cuts.dedup();
        Ok(cuts)
    }

    /// Returns whether a range of the file has no quote, searching on several threads. Returns
    /// false on any error.
    fn has_no_quote(&self, range: Range<u64>, threads: u64) -> bool {
        let bytes_each = (range.end - range.start).div_ceil(threads);
        let search = |start: u64| -> io::Result<bool> {
            let mut file = self.file()?;
            file.seek(SeekFrom::Start(start))?;
            let mut file = BufReader::with_capacity(
                1 << 17,
                file.take(bytes_each.min(range.end.saturating_sub(start))),
            );
            while memchr(b'"', file.fill_buf()?).is_none() && !file.buffer().is_empty() {
                file.consume(file.buffer().len());
            }
            Ok(file.buffer().is_empty())
        };
        thread::scope(|scope| {
            let start = |part| {
                thread::Builder::new()
                    .spawn_scoped(scope, move || search(range.start + part * bytes_each))
            };
            let searches: Vec<_> = (0..threads).map(start).collect();
            searches
                .into_iter()
                .all(|search| search.is_ok_and(|search| matches!(search.join(), Ok(Ok(true)))))
        })
    }
}
