//! Cuts a stream of bytes into blocks of whole records, without decoding them.
#![allow(unreachable_pub)]

use std::io::{self, Read};
use std::ops::Range;

use memchr::{memchr, memchr_iter, memrchr, memrchr2};
use panewise_sdk::{Error, ErrorKind, Result};

use super::progress::{Place, changed};

/// How much is read at a time. A block and its records should fit in a core's cache.
const BLOCK_BYTES: usize = 128 << 10;

/// Whole records.
pub struct Block {
    pub(crate) bytes: Vec<u8>,
    /// Where in its piece it starts and ends.
    pub(crate) span: [Place; 2],
}

impl Block {
    /// Where each line is, without its LF or CRLF.
    pub(crate) fn lines(&self) -> impl Iterator<Item = Range<usize>> {
        let unterminated = (!self.bytes.ends_with(b"\n")).then_some(self.bytes.len());
        let mut start = 0;
        memchr_iter(b'\n', &self.bytes)
            .chain(unterminated)
            .map(move |end| {
                let line = std::mem::replace(&mut start, end + 1)..end;
                line.start..end - usize::from(self.bytes[line].ends_with(b"\r"))
            })
    }
}

pub(crate) fn count_lines(bytes: &[u8]) -> u64 {
    memchr_iter(b'\n', bytes).count() as u64
}

pub struct Blocks {
    source: Box<dyn Read + Send>,
    /// What has been read and not handed out. It starts at the start of a record.
    buffer: Vec<u8>,
    limit: usize,
    ended: bool,
    scan: Scan,
    /// The field separator, if fields can be quoted and hold line breaks.
    pub(crate) separator: Option<u8>,
    /// What has been handed out or skipped. Its CRC is kept only if `is_durable`.
    pub(crate) place: Place,
    is_durable: bool,
    /// Where the next block must end, because a checkpoint counts its records.
    pub(super) forced_end: Option<Place>,
    /// Whether what follows the last whole record is left for later.
    pub(super) is_growing: bool,
    /// Whether a record has exceeded the limit.
    pub(crate) overflowed: bool,
}

/// How far the buffer has been searched for the end of a record.
#[derive(Default)]
struct Scan {
    position: usize,
    /// The position after the last line break that was outside quotes.
    boundary: usize,
    quoted: bool,
    /// The position after the quote that last closed a field. One there makes the two an escaped quote.
    closed: usize,
}

impl Scan {
    /// As in the `csv` crate, a quote opens a field only at its start, and CR alone ends a record.
    fn advance(&mut self, buffer: &[u8], separator: Option<u8>) {
        loop {
            let rest = &buffer[self.position..];
            let quote = separator.and_then(|_| memchr(b'"', rest));
            let plain = &rest[..if self.quoted {
                0
            } else {
                quote.unwrap_or(rest.len())
            }];
            let line_break = if separator.is_some() {
                memrchr2(b'\n', b'\r', plain)
            } else {
                memrchr(b'\n', plain)
            };
            self.boundary = line_break.map_or(self.boundary, |at| self.position + at + 1);
            let Some(quote) = quote.map(|at| self.position + at) else {
                break;
            };
            if self.quoted {
                (self.quoted, self.closed) = (false, quote + 1);
            } else {
                self.quoted = quote == self.closed
                    || quote == self.boundary
                    || Some(buffer[quote - 1]) == separator;
            }
            self.position = quote + 1;
        }
        self.position = buffer.len();
    }
}

impl Blocks {
    pub(crate) fn new(source: Box<dyn Read + Send>, limit: usize, is_durable: bool) -> Self {
        let scan = Scan::default();
        Self {
            source,
            buffer: Vec::new(),
            limit,
            ended: false,
            scan,
            separator: None,
            place: Place::default(),
            is_durable,
            forced_end: None,
            is_growing: false,
            overflowed: false,
        }
    }

    /// Reads once, which on a pipe gives whatever has arrived. Returns false at the end of the input.
    pub(crate) fn read_more(&mut self) -> Result<bool> {
        // The buffer never holds more than one record of the greatest size and its CRLF.
        let (filled, room) = (
            self.buffer.len(),
            self.limit.saturating_add(2) - self.buffer.len(),
        );
        if room == 0 {
            return Err(self.overflow());
        }
        if !self.ended {
            self.buffer.resize(filled + room.min(BLOCK_BYTES), 0);
            let count = loop {
                match self.source.read(&mut self.buffer[filled..]) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    count => break count.map_err(unreadable)?,
                }
            };
            self.buffer.truncate(filled + count);
            self.ended = count == 0;
        }
        Ok(!self.ended)
    }

    fn overflow(&mut self) -> Error {
        self.overflowed = true;
        let help = if self.scan.quoted {
            "look for a quote that is never closed"
        } else {
            "check the file's format and line endings"
        };
        Error::new(
            ErrorKind::BadRecord,
            format_args!("a record is longer than the limit of {} bytes", self.limit),
        )
        .help(format_args!(
            "{help}, or raise the limit with `max_record_bytes`"
        ))
    }

    /// The whole lines that have been read so far, to look for a header in.
    pub(crate) fn head(&self) -> &[u8] {
        let whole = memrchr2(b'\n', b'\r', &self.buffer).map_or(0, |at| at + 1);
        &self.buffer[..if self.ended { self.buffer.len() } else { whole }]
    }

    /// Takes bytes that end at the end of a record.
    pub(crate) fn take(&mut self, count: usize) -> Block {
        let rest = self.buffer.split_off(count);
        let (bytes, start) = (std::mem::replace(&mut self.buffer, rest), self.place);
        self.scan = Scan::default();
        self.place.offset += count as u64;
        self.place.lines += count_lines(&bytes);
        if self.is_durable {
            let mut crc = crc32fast::Hasher::new_with_initial(start.crc);
            crc.update(&bytes);
            self.place.crc = crc.finalize();
        }
        Block {
            bytes,
            span: [start, self.place],
        }
    }

    /// Reads up to a place that an earlier run reached, and fails unless the input is the same that far.
    pub(super) fn read_until(&mut self, place: Place, mut take: impl FnMut(Vec<u8>)) -> Result<()> {
        while self.place.offset < place.offset && (!self.buffer.is_empty() || self.read_more()?) {
            let left = usize::try_from(place.offset - self.place.offset).unwrap_or(usize::MAX);
            take(self.take(left.min(self.buffer.len())).bytes);
        }
        if self.place == place {
            Ok(())
        } else {
            Err(changed())
        }
    }

    pub(crate) fn next(&mut self) -> Result<Option<Block>> {
        if let Some(end) = self.forced_end.take() {
            let mut block = Block {
                bytes: Vec::new(),
                span: [self.place, end],
            };
            return self
                .read_until(end, |bytes| block.bytes.extend(bytes))
                .map(|()| Some(block));
        }
        loop {
            self.scan.advance(&self.buffer, self.separator);
            if self.scan.boundary > 0 {
                return Ok(Some(self.take(self.scan.boundary)));
            }
            if !self.read_more()? {
                return Ok((!self.buffer.is_empty() && !self.is_growing)
                    .then(|| self.take(self.buffer.len())));
            }
        }
    }
}

pub(crate) fn unreadable(error: io::Error) -> Error {
    let help = match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied => {
            "check the path and its permissions"
        }
        _ => "check that the file is complete, and compressed only if its name ends in .gz or .zst",
    };
    Error::failed(format_args!("cannot read it: {error}"))
        .help(panewise_sdk::checkpoint::help_for(&error, help))
}
