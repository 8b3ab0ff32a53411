//! Compares the text of log files, such as `app.log` and its rotated copies, whether they are
//! compressed or not.
//!
//! An *archive* is a compressed file, and its *text* is its decompressed content. The *sample* of a
//! text is a checksum of its first and last few kilobytes. A *poll* is one of the source's periodic
//! scans of the files, and a `FoundFile` is a file as the current poll has found it.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use panewise_sdk::time::Timestamp;

use super::SETTLE_TIME;
use super::seen::{FoundFile, Identity, SAMPLE_BYTES, checksum};
use crate::files::compression::Compression;
use crate::files::progress::FilePosition;

/// The length and the sample of a text, which identify it as the start of a file.
#[derive(Clone, Copy)]
pub(super) struct Prefix {
    pub(super) size: u64,
    pub(super) sample: Option<u32>,
}

/// Reads the text of files, and caches what it learns so that no poll decompresses an archive
/// again.
#[derive(Default)]
pub(super) struct ContentCache {
    archives: HashMap<Identity, Archive>,
    /// The processing time of the current poll.
    now: Option<Timestamp>,
}

/// What is known about the text of one archive.
struct Archive {
    compressed_size: u64,
    /// The length of the text, or `None` if the archive is incomplete or damaged.
    text_size: Option<u64>,
    /// The samples of the text, by the length of the prefix that each covers.
    samples: HashMap<u64, Option<u32>>,
    /// The time of the first poll that saw the archive at this compressed size.
    first_used: Option<Timestamp>,
    /// The time of the latest poll that asked about the archive.
    last_used: Option<Timestamp>,
}

impl ContentCache {
    /// Starts a poll, and forgets the archives that the previous poll did not ask about.
    pub(super) fn start_poll(&mut self, now: Timestamp) {
        self.archives
            .retain(|_, archive| archive.last_used == self.now);
        self.now = Some(now);
    }

    /// Returns the cached facts about an archive. The archive is decompressed again if its size has
    /// changed.
    fn archive(&mut self, file: &FoundFile) -> io::Result<&mut Archive> {
        let cached = self.archives.remove(&file.identity);
        let mut archive = match cached {
            Some(archive) if archive.compressed_size == file.size => archive,
            _ => Archive {
                compressed_size: file.size,
                text_size: io::copy(&mut open_text(file)?, &mut io::sink()).ok(),
                samples: HashMap::new(),
                first_used: self.now,
                last_used: self.now,
            },
        };
        archive.last_used = self.now;
        Ok(self.archives.entry(file.identity).or_insert(archive))
    }

    /// Returns whether a file is an archive that is still being written. An incomplete archive that
    /// has not grown for `SETTLE_TIME` is damaged instead, which its reader reports.
    pub(super) fn is_unfinished_archive(&mut self, file: &FoundFile) -> io::Result<bool> {
        if !file.is_compressed() {
            return Ok(false);
        }
        let now = self.now;
        let archive = self.archive(file)?;
        let settles_at = archive.first_used.map(|time| time + SETTLE_TIME);
        Ok(archive.text_size.is_none() && now < settles_at)
    }

    /// Returns the length of a file's text, or `None` for a damaged archive.
    pub(super) fn text_size(&mut self, file: &FoundFile) -> io::Result<Option<u64>> {
        if file.is_compressed() {
            Ok(self.archive(file)?.text_size)
        } else {
            Ok(Some(file.size))
        }
    }

    /// Returns the prefix that covers all of a file's text.
    pub(super) fn whole_text(&mut self, file: &FoundFile) -> io::Result<Prefix> {
        let size = self.text_size(file)?.unwrap_or(u64::MAX);
        let sample = self.sample(file, size)?;
        Ok(Prefix { size, sample })
    }

    pub(super) fn starts_with(&mut self, file: &FoundFile, prefix: Prefix) -> io::Result<bool> {
        Ok(prefix.sample.is_some() && self.sample(file, prefix.size)? == prefix.sample)
    }

    /// Returns whether `file` starts with all of the text of `copy`.
    pub(super) fn starts_with_file(
        &mut self,
        file: &FoundFile,
        copy: &FoundFile,
    ) -> io::Result<bool> {
        let prefix = self.whole_text(copy)?;
        self.starts_with(file, prefix)
    }

    /// Returns the sample of the first `size` bytes of a file's text, if the text is that long.
    fn sample(&mut self, file: &FoundFile, size: u64) -> io::Result<Option<u32>> {
        if !file.is_compressed() {
            return file.sample(size);
        }
        let archive = self.archive(file)?;
        if archive.text_size.is_none_or(|text_size| text_size < size) {
            return Ok(None);
        }
        if let Some(&sample) = archive.samples.get(&size) {
            return Ok(sample);
        }
        let mut ends = Vec::new();
        for offset in [0, size.saturating_sub(SAMPLE_BYTES)] {
            let mut text = open_text(file)?;
            io::copy(&mut text.by_ref().take(offset), &mut io::sink())?;
            text.take(size.min(SAMPLE_BYTES)).read_to_end(&mut ends)?;
        }
        let sample = checksum(&ends, size);
        archive.samples.insert(size, sample);
        Ok(sample)
    }
}

fn open_text(file: &FoundFile) -> io::Result<Box<dyn Read + Send>> {
    Compression::of(&file.path).reader(file.open()?)
}

/// Returns whether all of a file's text is the text that precedes a read position. Like a reader,
/// this function first converts text that has a byte-order mark to UTF-8.
pub(super) fn ends_at(file: &FoundFile, position: FilePosition) -> io::Result<bool> {
    let text = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(open_text(file)?);
    let mut text = flate2::CrcReader::new(text.take(position.offset + 1));
    // A damaged archive has no text to compare.
    let size = io::copy(&mut text, &mut io::sink()).ok();
    Ok(size == Some(position.offset) && text.crc().sum() == position.crc)
}

/// Returns the first few kilobytes of a file's text.
pub(super) fn head(file: &FoundFile) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    // An archive that is still being written ends with an error, after the text that it has so far.
    _ = open_text(file)?.take(SAMPLE_BYTES).read_to_end(&mut head);
    Ok(head)
}

/// Returns whether a file's text is at most one line.
pub(super) fn is_single_line(file: &FoundFile) -> io::Result<bool> {
    let mut text = BufReader::new(open_text(file)?);
    text.skip_until(b'\n')?;
    let mut rest = Vec::new();
    text.take(2).read_to_end(&mut rest)?;
    // A zero byte is the second half of a line break in UTF-16.
    Ok(matches!(rest[..], [] | [0]))
}

/// Returns whether a file starts with the same lines over and over, as a log of identical heartbeat
/// messages does.
pub(super) fn repeats_itself(file: &FoundFile) -> io::Result<bool> {
    Ok(is_repetitive(&head(file)?))
}

/// Returns whether a file repeats itself from its second line on, since the first may be a header.
pub(super) fn repeats_after_first_line(file: &FoundFile) -> io::Result<bool> {
    let head = head(file)?;
    let first_break = memchr::memchr(b'\n', &head);
    Ok(first_break.is_some_and(|end| is_repetitive(&head[end + 1..])))
}

fn is_repetitive(text: &[u8]) -> bool {
    let mut line_ends = memchr::memchr_iter(b'\n', &text[..text.len() / 2]);
    line_ends.any(|end| text.starts_with(&text[end + 1..]))
}
