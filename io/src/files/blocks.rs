//! Cuts a stream of bytes into blocks of whole records, without decoding them.
//!
//! One `Blocks` reads one *piece*, which is a whole file or a range of one. A `FilePosition` is a
//! position between two records: a byte offset, a line count and a CRC of the text before it.
#![allow(unreachable_pub)]

use std::io::{self, Read};
use std::ops::Range;

use memchr::{memchr, memchr_iter, memrchr, memrchr2};
use panewise_sdk::{Error, ErrorKind, Result};

use super::json_items::{Fault, JsonLayout, JsonScan};
use super::progress::{FilePosition, changed};
use super::special_bytes::SpecialBytes;

/// How many bytes are read at a time. A block and its records should fit in a core's cache.
const BLOCK_BYTES: usize = 128 << 10;

/// A run of whole records that have not been decoded.
pub struct Block {
    pub(crate) bytes: Vec<u8>,
    /// The block's start within its piece.
    pub(crate) start: FilePosition,
    /// The block's end within its piece.
    pub(crate) end: FilePosition,
}

impl Block {
    /// Returns the text of the records.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Returns the number of line feeds in the block.
    pub fn line_breaks(&self) -> usize {
        (self.end.lines - self.start.lines) as usize
    }

    /// Returns the range of each line, without its LF or CRLF.
    pub fn lines(&self) -> impl Iterator<Item = Range<usize>> {
        let unterminated = (!self.bytes.ends_with(b"\n")).then_some(self.bytes.len());
        let mut start = 0;
        memchr_iter(b'\n', &self.bytes)
            .chain(unterminated)
            .map(move |end| {
                let mut line = start..end;
                start = end + 1;
                if self.bytes[line.clone()].ends_with(b"\r") {
                    line.end -= 1;
                }
                line
            })
    }
}

/// Returns the number of line feeds.
pub(crate) fn count_lines(bytes: &[u8]) -> u64 {
    memchr_iter(b'\n', bytes).count() as u64
}

/// A reader that cuts a stream of bytes into [`Block`]s.
pub struct Blocks {
    source: Box<dyn Read + Send>,
    /// The bytes that have been read but not returned. They begin at the start of a record.
    buffer: Vec<u8>,
    /// The maximum size of a record, in bytes.
    limit: usize,
    /// Whether the source has reached its end.
    ended: bool,
    scan: Scan,
    /// The rules for quotes, if the records are rows of CSV.
    pub(crate) dialect: Option<Dialect>,
    /// The read position, which is after all the bytes that have been returned or skipped. Its CRC
    /// is maintained only if `is_durable` is set.
    pub(crate) place: FilePosition,
    /// Whether positions are stored in checkpoints.
    is_durable: bool,
    /// The position at which the next block must end, after a restore. The checkpoint says how many
    /// records of that block were emitted, so the block must be cut exactly as it was before.
    pub(super) forced_end: Option<FilePosition>,
    /// Whether the input may grow, so that the bytes after the last whole record are not returned.
    /// They are read again when the file has grown.
    pub(super) is_growing: bool,
    /// The layout of the file, if its records are JSON values that may span or share lines.
    pub(super) json_layout: Option<JsonLayout>,
    /// The state of the search for the ends of those JSON values.
    json_scan: Option<JsonScan>,
    /// The number of the piece's lines before the line that an error names. It is set after an
    /// error about a record that is too long, or about malformed JSON.
    pub(super) lines_before_error: Option<u64>,
}

/// The way in which a CSV file separates and quotes its fields.
#[derive(Clone, Copy)]
pub(crate) struct Dialect {
    pub(crate) separator: u8,
    /// Whether a field can be within quotes.
    pub(crate) has_quotes: bool,
    /// Whether spaces around a field are padding, which may also come before an opening quote.
    pub(crate) is_padded: bool,
}

impl Dialect {
    /// Returns whether a quote that follows `before` is at the start of a field. `before` is the
    /// text of the row up to the quote.
    #[inline]
    pub(crate) fn is_at_field_start(self, mut before: &[u8]) -> bool {
        while self.is_padded
            && let [rest @ .., last @ (b' ' | b'\t')] = before
            && *last != self.separator
        {
            before = rest;
        }
        before.last().is_none_or(|&byte| byte == self.separator)
    }
}

/// The state of the search for the last end of a record in the buffer.
#[derive(Default)]
struct Scan {
    /// How far the buffer has been searched.
    position: usize,
    /// The position after the last line break that was outside quotes.
    boundary: usize,
    /// Whether `position` is inside a quoted field.
    quoted: bool,
    /// The position after the quote that last closed a field. If another quote is at that position,
    /// the two quotes are an escaped quote.
    after_closing_quote: usize,
}

impl Scan {
    /// Searches the rest of the buffer. In CSV, for which `dialect` is set, a quote opens a quoted
    /// field only at the field's start, and a lone CR also ends a record.
    fn advance(&mut self, buffer: &[u8], dialect: Option<Dialect>) {
        let start = self.position;
        let rest = &buffer[start..];
        match dialect {
            Some(dialect)
                if dialect.has_quotes && (self.quoted || memchr(b'"', rest).is_some()) =>
            {
                // This visits each quote and each line break, and then the end of the buffer.
                for position in SpecialBytes::new(rest, b'"', b'"').map(|offset| start + offset) {
                    match buffer.get(position) {
                        Some(b'"') if self.quoted => {
                            self.quoted = false;
                            self.after_closing_quote = position + 1;
                        }
                        Some(b'"') => {
                            self.quoted = position == self.after_closing_quote
                                || dialect.is_at_field_start(&buffer[self.boundary..position]);
                        }
                        Some(_) if !self.quoted => self.boundary = position + 1,
                        _ => {}
                    }
                }
            }
            _ => {
                let line_break = if dialect.is_some() {
                    memrchr2(b'\n', b'\r', rest)
                } else {
                    memrchr(b'\n', rest)
                };
                if let Some(offset) = line_break {
                    self.boundary = start + offset + 1;
                }
            }
        }
        self.position = buffer.len();
    }
}

impl Blocks {
    pub(crate) fn new(source: Box<dyn Read + Send>, limit: usize, is_durable: bool) -> Self {
        Self {
            source,
            buffer: Vec::new(),
            limit,
            ended: false,
            scan: Scan::default(),
            dialect: None,
            place: FilePosition::default(),
            is_durable,
            forced_end: None,
            is_growing: false,
            json_layout: None,
            json_scan: None,
            lines_before_error: None,
        }
    }

    /// Reads from the source once, which on a pipe gives whatever has arrived. Returns false at the
    /// end of the input.
    pub(crate) fn read_more(&mut self) -> Result<bool> {
        // The buffer never holds more than one record of the greatest size and its CRLF.
        let filled = self.buffer.len();
        let room = self.limit.saturating_add(2) - filled;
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

    /// Sets `lines_before_error` for an error at an offset in the buffer.
    fn note_error_at(&mut self, offset: usize) {
        self.lines_before_error = Some(self.place.lines + count_lines(&self.buffer[..offset]));
    }

    /// Returns the error for a record that exceeds the size limit, and sets `lines_before_error`.
    fn overflow(&mut self) -> Error {
        self.note_error_at(self.json_scan.as_ref().map_or(0, JsonScan::item_start));
        let help = if self.json_layout == Some(JsonLayout::Objects) {
            "if the rows are a list inside one object, make that list the whole file, as `jq \
             .FIELD` does"
        } else if self.scan.quoted || self.json_layout.is_some() {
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

    /// Returns the whole lines in the buffer, in which a format can look for its header.
    pub(crate) fn head(&self) -> &[u8] {
        let whole = memrchr2(b'\n', b'\r', &self.buffer).map_or(0, |at| at + 1);
        &self.buffer[..if self.ended { self.buffer.len() } else { whole }]
    }

    /// Removes the first `count` bytes of the buffer and returns them as a block. They must end at
    /// the end of a record.
    pub(crate) fn take(&mut self, count: usize) -> Block {
        let rest = self.buffer.split_off(count);
        let bytes = std::mem::replace(&mut self.buffer, rest);
        let start = self.place;
        self.scan = Scan::default();
        self.json_scan = None;
        self.place.offset += count as u64;
        self.place.lines += count_lines(&bytes);
        if self.is_durable {
            let mut crc = crc32fast::Hasher::new_with_initial(start.crc);
            crc.update(&bytes);
            self.place.crc = crc.finalize();
        }
        Block {
            bytes,
            start,
            end: self.place,
        }
    }

    /// Skips the zero bytes at the start of the input.
    pub(super) fn skip_zeros(&mut self) -> Result<()> {
        while self.buffer.is_empty() && self.read_more()? {
            let zeros = self.buffer.iter().take_while(|&&byte| byte == 0).count();
            self.take(zeros);
        }
        Ok(())
    }

    /// Reads up to a position that a checkpoint has stored, and passes the bytes to `take`. Fails
    /// unless the input is unchanged up to that position.
    pub(super) fn read_until(
        &mut self,
        place: FilePosition,
        mut take: impl FnMut(Vec<u8>),
    ) -> Result<()> {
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

    /// Returns the next block, or `None` at the end of the input.
    pub(crate) fn next(&mut self) -> Result<Option<Block>> {
        if let Some(end) = self.forced_end.take() {
            let mut block = Block {
                bytes: Vec::new(),
                start: self.place,
                end,
            };
            self.read_until(end, |bytes| block.bytes.extend(bytes))?;
            return Ok(Some(block));
        }
        if let Some(layout) = self.json_layout {
            return self.next_json(layout);
        }
        loop {
            self.scan.advance(&self.buffer, self.dialect);
            if self.scan.boundary > 0 {
                return Ok(Some(self.take(self.scan.boundary)));
            }
            if !self.read_more()? {
                if self.buffer.is_empty() || self.is_growing {
                    return Ok(None);
                }
                return Ok(Some(self.take(self.buffer.len())));
            }
        }
    }

    /// Makes the blocks end between the items of a JSON array, or between JSON objects, instead of
    /// at line breaks. [`json_items`](super::json_items::json_items) finds the items of a block.
    pub(crate) fn cut_between_json_items(&mut self) -> Result<()> {
        while self.buffer.trim_ascii_start().is_empty() && self.read_more()? {}
        self.json_layout = Some(JsonLayout::of(&self.buffer));
        Ok(())
    }

    /// Returns the next block of a JSON file, or `None` at the end of the input.
    fn next_json(&mut self, layout: JsonLayout) -> Result<Option<Block>> {
        loop {
            let is_file_start = self.place.offset == 0;
            let scan = self
                .json_scan
                .get_or_insert_with(|| JsonScan::new(layout, is_file_start));
            // The items before a fault (a syntax error that hides where items end) are returned
            // first, and the next call finds the fault again.
            let scanned = scan.advance(&self.buffer);
            let boundary = scan.boundary();
            if boundary > 0 {
                return Ok(Some(self.take(boundary)));
            }
            // `is_blank` says that the buffer has only white space. `ending` is an error unless the
            // file may end here.
            let is_blank = scan.is_blank();
            let ending = scan.check_ended();
            scanned.map_err(|fault| self.json_error(fault))?;
            if self.read_more()? {
                continue;
            }
            if self.buffer.is_empty() || (self.is_growing && (is_blank || ending.is_err())) {
                return Ok(None);
            }
            ending.map_err(|fault| self.json_error(fault))?;
            return Ok(Some(self.take(self.buffer.len())));
        }
    }

    /// Returns the error for a fault in a JSON file, and sets `lines_before_error`.
    fn json_error(&mut self, fault: Fault) -> Error {
        self.note_error_at(fault.offset);
        Error::new(ErrorKind::BadRecord, fault.cause).help(fault.help)
    }
}

/// Converts a read error to an error with advice. The caller adds the file's name as context.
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
