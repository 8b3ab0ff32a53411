//! Finds the items of a JSON file without decoding them, by following its brackets and quotes. An
//! *item* is an element of the top-level array or, in a file of objects, one top-level object.
//!
//! A file is read in *blocks*, which are runs of whole items. An array is cut before the commas
//! between its items, so each block starts with `[` or `,`, and only the last block has the `]`. A
//! file of objects is cut after each object. A checkpoint therefore needs only a block's offset.

use std::ops::Range;

use memchr::memchr3;

use super::blocks::Block;

/// The way in which a file holds its items.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum JsonLayout {
    /// The file is one array.
    Array,
    /// The file is one object, or several that follow each other, as in JSON Lines.
    Objects,
}

impl JsonLayout {
    /// Returns the layout of a file, or of a block, that starts with these bytes.
    pub(super) fn of(start: &[u8]) -> Self {
        if start.trim_ascii_start().starts_with(b"{") {
            Self::Objects
        } else {
            Self::Array
        }
    }
}

/// A syntax error after which the items of a file cannot be told apart.
#[derive(Clone, Copy)]
pub(super) struct Fault {
    /// An offset in the scanned bytes. The error message gives the line of this offset.
    pub(super) offset: usize,
    pub(super) cause: &'static str,
    pub(super) help: &'static str,
}

/// The part of a file that a scan has reached.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The `[` that opens the array comes next.
    BeforeArray,
    /// The `,` at which the previous block was cut comes next, unless the array has been closed.
    BeforeComma,
    /// The scan is in an item of the array, or in the white space around the item.
    InItem,
    AfterArray,
    BetweenObjects,
    /// The scan is in an object that is not part of an array.
    InObject,
}

/// A search for the ends of items, in bytes that may grow between calls.
pub(super) struct JsonScan {
    phase: Phase,
    /// How far the bytes have been searched.
    position: usize,
    /// How many brackets are open within the current item.
    depth: usize,
    is_in_string: bool,
    /// The offset of the current item's first byte, once the scan has reached that byte.
    item_start: Option<usize>,
    /// The offset after the `[` or `,` that precedes the current item.
    after_separator: usize,
    /// Whether the current item is the array's first.
    is_first: bool,
    /// The last offset at which the bytes can be cut, or 0.
    boundary: usize,
}

impl JsonScan {
    pub(super) fn new(layout: JsonLayout, is_file_start: bool) -> Self {
        let phase = match layout {
            JsonLayout::Array if is_file_start => Phase::BeforeArray,
            JsonLayout::Array => Phase::BeforeComma,
            JsonLayout::Objects => Phase::BetweenObjects,
        };
        Self {
            phase,
            position: 0,
            depth: 0,
            is_in_string: false,
            item_start: None,
            after_separator: 0,
            is_first: is_file_start,
            boundary: 0,
        }
    }

    /// Returns the last offset at which the bytes can be cut, or 0 if there is none.
    pub(super) fn boundary(&self) -> usize {
        self.boundary
    }

    /// Returns the offset at which the current item starts.
    pub(super) fn item_start(&self) -> usize {
        self.item_start.unwrap_or(self.after_separator)
    }

    /// Returns whether the scan has found only white space since the last boundary.
    pub(super) fn is_blank(&self) -> bool {
        matches!(
            self.phase,
            Phase::BeforeArray | Phase::BeforeComma | Phase::BetweenObjects
        )
    }

    /// Fails unless a file may end where the scan is.
    pub(super) fn check_ended(&self) -> Result<(), Fault> {
        if self.is_blank() || self.phase == Phase::AfterArray {
            return Ok(());
        }
        Err(Fault {
            offset: self.item_start(),
            cause: "the file ends before its JSON is complete",
            help: "check that the file is not cut short, and that the item on this line closes its \
                   brackets and quotes",
        })
    }

    /// Searches the rest of the bytes.
    pub(super) fn advance(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        while self.next_item(bytes)?.is_some() {}
        Ok(())
    }

    /// Returns the range of the next whole item, or `None` at the end of the bytes.
    fn next_item(&mut self, bytes: &[u8]) -> Result<Option<Range<usize>>, Fault> {
        while let Some(&byte) = bytes.get(self.position) {
            if self.is_in_string {
                self.skip_text(bytes)?;
                continue;
            }
            let offset = self.position;
            self.position += 1;
            if byte.is_ascii_whitespace() {
                continue;
            }
            match (self.phase, byte) {
                (Phase::InItem, b',') if self.depth == 0 => {
                    self.boundary = offset;
                    return Ok(Some(self.end_item(bytes, offset)));
                }
                (Phase::InItem, b']') if self.depth == 0 => {
                    self.phase = Phase::AfterArray;
                    let is_empty_array = self.is_first && self.item_start.is_none();
                    if !is_empty_array {
                        return Ok(Some(self.end_item(bytes, offset)));
                    }
                }
                (Phase::InObject, b'}' | b']') if self.depth == 1 => {
                    self.phase = Phase::BetweenObjects;
                    self.depth = 0;
                    self.boundary = self.position;
                    return Ok(Some(self.end_item(bytes, self.position)));
                }
                (Phase::InItem, b'}') if self.depth == 0 => return Err(self.unexpected(offset)),
                (Phase::InItem | Phase::InObject, _) => {
                    self.item_start.get_or_insert(offset);
                    match byte {
                        b'"' => self.is_in_string = true,
                        b'{' | b'[' => self.depth += 1,
                        b'}' | b']' => self.depth -= 1,
                        _ => {}
                    }
                }
                (Phase::BeforeArray, b'[') | (Phase::BeforeComma, b',') => {
                    self.phase = Phase::InItem;
                    self.after_separator = self.position;
                }
                (Phase::BetweenObjects, b'{') => {
                    self.phase = Phase::InObject;
                    self.item_start = Some(offset);
                    self.depth = 1;
                }
                _ => return Err(self.unexpected(offset)),
            }
        }
        Ok(None)
    }

    /// Moves past the next quote or escape of a string, or to the end of the bytes.
    fn skip_text(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        let Some(distance) = memchr3(b'"', b'\\', b'\n', &bytes[self.position..]) else {
            self.position = bytes.len();
            return Ok(());
        };
        let offset = self.position + distance;
        self.position = offset + 1;
        match bytes[offset] {
            b'"' => self.is_in_string = false,
            // The escaped byte may not have been read yet, so the position may pass the end.
            b'\\' => self.position += 1,
            _ => {
                return Err(Fault {
                    offset,
                    cause: "a string is not closed at the end of its line",
                    help: "correct the quoting, and write a line break in a string as \\n; until \
                           then the items that follow cannot be told apart",
                });
            }
        }
        Ok(())
    }

    /// Ends the current item at an offset, and returns its range without white space. The range is
    /// empty if the item is missing.
    fn end_item(&mut self, bytes: &[u8], end: usize) -> Range<usize> {
        let start = self.item_start.take().unwrap_or(end);
        self.after_separator = self.position;
        self.is_first = false;
        start..start + bytes[start..end].trim_ascii_end().len()
    }

    /// Returns the fault for a byte that cannot be where it is.
    fn unexpected(&self, offset: usize) -> Fault {
        let (cause, help) = match self.phase {
            Phase::BeforeArray => (
                "the file does not start with a JSON array or object",
                "check the file's format; read a value on each line with `Jsonl`, or `type: jsonl` \
                 in a job file",
            ),
            Phase::BeforeComma | Phase::AfterArray => (
                "more text follows the end of the JSON array",
                "keep one array in each file; read a value on each line with `Jsonl`, or `type: \
                 jsonl` in a job file",
            ),
            Phase::BetweenObjects => (
                "a JSON object is followed by text that is no object",
                "put objects that have commas between them within `[` and `]`",
            ),
            Phase::InItem | Phase::InObject => (
                "a `}` closes no object",
                "correct the brackets; until then the items that follow cannot be told apart",
            ),
        };
        Fault {
            offset,
            cause,
            help,
        }
    }
}

/// Returns the range of each item in a block that
/// [`cut_between_json_items`](super::blocks::Blocks::cut_between_json_items) has cut, without the
/// white space around the item.
///
/// An item's brackets and quotes are balanced, but it need not be valid JSON. The range is empty
/// where an item is missing, as after the comma of `[1,]`.
pub(crate) fn json_items(block: &Block) -> impl Iterator<Item = Range<usize>> {
    let bytes = &block.bytes;
    let mut scan = JsonScan::new(JsonLayout::of(bytes), block.start.offset == 0);
    std::iter::from_fn(move || {
        // The block has been scanned once already, so it has no fault.
        let item = scan.next_item(bytes).ok()?;
        if item.is_none() && scan.phase == Phase::InItem {
            // The comma after the last item belongs to the next block.
            scan.phase = Phase::AfterArray;
            return Some(scan.end_item(bytes, bytes.len()));
        }
        item
    })
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use super::*;
    use crate::files::blocks::Blocks;

    /// Returns the items of a file that is read in blocks of at most about `limit` bytes, or the
    /// line and the text of the error.
    fn items(file: &str, limit: usize) -> Result<Vec<String>, (u64, String)> {
        let mut blocks = Blocks::new(Box::new(Cursor::new(file.to_owned())), limit, false);
        blocks.cut_between_json_items().unwrap();
        let mut items = Vec::new();
        loop {
            match blocks.next() {
                Ok(Some(block)) => items.extend(
                    json_items(&block)
                        .map(|item| str::from_utf8(&block.bytes[item]).unwrap().to_owned()),
                ),
                Ok(None) => return Ok(items),
                Err(error) => {
                    return Err((blocks.lines_before_error.unwrap() + 1, error.to_string()));
                }
            }
        }
    }

    #[test]
    fn items_are_the_same_wherever_the_file_is_cut() {
        let all = [r#"{"a":"],\"}"}"#, r#""\\""#, "[1,\n[]]", "-1.5", "{}"].repeat(4);
        let objects = [r#"{"a":"}\\"}"#, "{\"b\":\n[{}]}", "{}"].repeat(4);
        for limit in 20..80 {
            for separator in [",", " ,\r\n "] {
                let file = format!(" [ {}\n]\n", all.join(separator));
                assert_eq!(items(&file, limit).unwrap(), all);
            }
            for separator in ["", "\n"] {
                let file = objects.join(separator) + "\n";
                assert_eq!(items(&file, limit).unwrap(), objects);
            }
        }
        for file in ["", " \n", "[]", "[ ]\n"] {
            assert!(items(file, 20).unwrap().is_empty());
        }
        assert_eq!(items("[,1,,]", 20).unwrap(), ["", "1", "", ""]);
    }

    #[test]
    fn a_file_that_is_cut_short_anywhere_is_an_error() {
        let file = r#"[{"a":"b\""}, 12, [3]]"#;
        for length in 1..file.len() {
            let (_, error) = items(&file[..length], 16).unwrap_err();
            assert!(error.contains("ends before"), "{length}: {error}");
        }
    }

    #[test]
    fn a_fault_names_its_line() {
        for (file, line, cause) in [
            ("\nid,name\n", 2, "does not start with"),
            ("[1]\n[2]\n", 2, "type: jsonl"),
            ("{}\n,{}", 2, "within `[` and `]`"),
            ("[1,\n\"a,\n2]", 2, "string is not closed"),
            ("[1,\n2,\n3}]", 3, "closes no object"),
            ("[1,\n\n{\"a\":\n2]", 3, "ends before"),
            ("[1,\n\"a very long string, above the limit\"]", 2, "limit"),
        ] {
            let (found_line, error) = items(file, 20).unwrap_err();
            assert!(
                found_line == line && error.contains(cause),
                "{file}: {found_line} {error}"
            );
        }
    }
}
