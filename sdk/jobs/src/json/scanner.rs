//! Validates JSON text and finds the bounds of its values, without decoding them.
//!
//! The scanner accepts the same text as `serde_json`, and also numbers of any size. Each method
//! returns `None` for invalid text, and the caller then parses that text with `serde_json` to get
//! an error message.

use std::ops::Range;

/// The deepest nesting of arrays and objects, which is the limit that `serde_json` has.
const MAX_DEPTH: usize = 127;

/// A position in JSON text.
pub(super) struct Scanner<'a> {
    bytes: &'a [u8],
    position: usize,
    /// The number of arrays and objects around the position.
    depth: usize,
}

/// The bounds of a value in the text.
#[derive(Clone, Default)]
pub(crate) struct Token {
    /// The range of the value, which includes the quotes of a string.
    pub(crate) range: Range<usize>,
    /// Whether the value is a string without escapes, whose content is the text between its quotes.
    pub(crate) is_simple_string: bool,
}

impl Token {
    /// Returns the range between the quotes of a string.
    #[inline]
    pub(crate) fn inside_quotes(&self) -> Range<usize> {
        self.range.start + 1..self.range.end - 1
    }
}

/// Searches the eight bytes of `word` for a quote, a backslash or a control character. The lowest
/// set bit of the result is in the first such byte, and the result is 0 if there is none.
#[inline(always)]
fn special_bytes(word: u64) -> u64 {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let below = |word: u64, limit: u8| word.wrapping_sub(ONES * u64::from(limit)) & !word;
    let equal = |byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
    (equal(b'"') | equal(b'\\') | below(word, 0x20)) & (ONES << 7)
}

impl<'a> Scanner<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self {
            bytes,
            position: 0,
            depth: 0,
        }
    }

    /// Skips whitespace, and returns the next byte without consuming it.
    #[inline(always)]
    pub(super) fn peek(&mut self) -> Option<u8> {
        loop {
            let byte = *self.bytes.get(self.position)?;
            if byte > b' ' || !matches!(byte, b' ' | b'\t' | b'\n' | b'\r') {
                return Some(byte);
            }
            self.position += 1;
        }
    }

    /// Skips whitespace, and consumes the next byte if it is `wanted`.
    #[inline(always)]
    fn take(&mut self, wanted: u8) -> bool {
        let is_next = self.peek() == Some(wanted);
        if is_next {
            self.position += 1;
        }
        is_next
    }

    /// Consumes a string, whose opening quote is the next byte.
    #[inline(always)]
    fn string(&mut self) -> Option<Token> {
        let start = self.position;
        let mut position = start + 1;
        let mut is_simple_string = true;
        loop {
            if let Some(word) = self.bytes.get(position..)?.first_chunk() {
                let mask = special_bytes(u64::from_le_bytes(*word));
                if mask == 0 {
                    position += 8;
                    continue;
                }
                position += mask.trailing_zeros() as usize / 8;
            }
            match *self.bytes.get(position)? {
                b'"' => break,
                b'\\' => {
                    is_simple_string = false;
                    position += escape_length(&self.bytes[position..])?;
                }
                ..0x20 => return None,
                _ => position += 1,
            }
        }
        self.position = position + 1;
        Some(Token {
            range: start..self.position,
            is_simple_string,
        })
    }

    /// Consumes one or more digits.
    #[inline(always)]
    fn digits(&mut self) -> Option<()> {
        let start = self.position;
        while self
            .bytes
            .get(self.position)
            .is_some_and(u8::is_ascii_digit)
        {
            self.position += 1;
        }
        (self.position > start).then_some(())
    }

    /// Consumes the next byte if it is one of `wanted`. Whitespace is not skipped.
    #[inline(always)]
    fn take_one_of<const N: usize>(&mut self, wanted: [u8; N]) -> bool {
        let is_next = self
            .bytes
            .get(self.position)
            .is_some_and(|byte| wanted.iter().any(|other| other == byte));
        if is_next {
            self.position += 1;
        }
        is_next
    }

    #[inline(always)]
    fn number(&mut self) -> Option<()> {
        self.take_one_of([b'-']);
        if !self.take_one_of([b'0']) {
            self.digits()?;
        }
        if self.take_one_of([b'.']) {
            self.digits()?;
        }
        if self.take_one_of([b'e', b'E']) {
            self.take_one_of([b'+', b'-']);
            self.digits()?;
        }
        Some(())
    }

    /// Consumes a value of any type.
    #[inline(always)]
    pub(super) fn value(&mut self) -> Option<Token> {
        let first = self.peek()?;
        let start = self.position;
        match first {
            b'"' => return self.string(),
            b'-' | b'0'..=b'9' => self.number()?,
            _ => self.other_value(first)?,
        }
        Some(Token {
            range: start..self.position,
            is_simple_string: false,
        })
    }

    /// Consumes an object, an array, a boolean or null.
    #[inline(never)]
    fn other_value(&mut self, first: u8) -> Option<()> {
        match first {
            b'{' => self.object(|scanner, _| scanner.value().map(drop)),
            b'[' => self.array(|scanner| scanner.value().map(drop)),
            _ => {
                let rest = &self.bytes[self.position..];
                let word = ["true", "false", "null"]
                    .into_iter()
                    .find(|word| rest.starts_with(word.as_bytes()))?;
                self.position += word.len();
                Some(())
            }
        }
    }

    /// Consumes a list of items between two brackets. `item` must consume one item.
    #[inline(always)]
    fn items(
        &mut self,
        [open, close]: [u8; 2],
        mut item: impl FnMut(&mut Self) -> Option<()>,
    ) -> Option<()> {
        if self.depth == MAX_DEPTH || !self.take(open) {
            return None;
        }
        if self.take(close) {
            return Some(());
        }
        self.depth += 1;
        loop {
            item(self)?;
            if !self.take(b',') {
                break;
            }
        }
        self.depth -= 1;
        self.take(close).then_some(())
    }

    /// Consumes an array. `item` must consume one item.
    pub(super) fn array(&mut self, item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.items(*b"[]", item)
    }

    /// Consumes an object. `field` is given each key, and must consume the key's value.
    #[inline(always)]
    pub(super) fn object(
        &mut self,
        mut field: impl FnMut(&mut Self, Token) -> Option<()>,
    ) -> Option<()> {
        self.items(
            *b"{}",
            #[inline(always)]
            |scanner| {
                if scanner.peek()? != b'"' {
                    return None;
                }
                let key = scanner.string()?;
                if !scanner.take(b':') {
                    return None;
                }
                field(scanner, key)
            },
        )
    }
}

/// Returns the length of the escape sequence at the start of `bytes`. Half of a surrogate pair must
/// be followed by the other half.
#[cold]
fn escape_length(bytes: &[u8]) -> Option<usize> {
    let code_unit = |at: usize| {
        let digits = bytes.get(at..at + 6)?.strip_prefix(b"\\u")?;
        digits.iter().try_fold(0, |unit, &digit| {
            Some(unit * 16 + char::from(digit).to_digit(16)?)
        })
    };
    if b"\"\\/bfnrt".contains(bytes.get(1)?) {
        return Some(2);
    }
    match code_unit(0)? {
        0xd800..0xdc00 => matches!(code_unit(6)?, 0xdc00..0xe000).then_some(12),
        0xdc00..0xe000 => None,
        _ => Some(6),
    }
}
