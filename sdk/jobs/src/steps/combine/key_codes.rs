//! Reduces the grouping key of each row to a *code* of 128 bits, which is quick to hash and to
//! compare.
//!
//! Two rows have the same code only if their keys are equal. Equal keys may have different codes,
//! as the texts `1.5` and `1.50` do. The code of *inline* text, which has at most 12 bytes, is its
//! Arrow string view, which holds the text itself. The code of an integer holds the integer. Any
//! other key is given a serial number, which its code holds.
//!
//! A *locale* is an input's conventions for numbers and times: its decimal separator, its order of
//! day and month, and its time zone. The same text has different codes in different locales.

use arrow_array::Array;
use foldhash::HashMap;
use panewise::io::Locale;

use crate::table::Column;
use crate::table::column::MAX_INLINE_BYTES;
use crate::value::Value;

// The lowest byte of a code is the length of inline text, or else one of these tags.
const NULL_CODE: u128 = 13;
const INTEGER_TAG: u128 = 14;
const NUMBERED_TAG: u128 = 15;

/// The estimated size of an entry in a hash map of keys or values.
pub(super) const VALUE_ENTRY_BYTES: usize = 64;

/// The serial numbers that stand for keys which do not fit in a code.
#[derive(Default)]
pub(super) struct KeyCodes {
    locales: Vec<Locale>,
    /// The serial numbers of the texts that are too long to be inline, in one map for each entry of
    /// `locales`.
    texts: Vec<HashMap<Box<str>, u64>>,
    /// The serial numbers of the values that are in no text column and are not integers.
    values: HashMap<Value, u64>,
    /// The serial numbers of keys that have several parts. Each entry is found by the code of the
    /// parts so far, and the code of the next part.
    pairs: HashMap<(u128, u128), u64>,
    /// The last serial number that has been given out.
    count: u64,
    /// The estimated size of the maps.
    pub(super) bytes: usize,
}

impl KeyCodes {
    /// Returns the code that holds the serial number `known`. If that is `None`, takes the next
    /// number from `count`, passes the number to `insert`, and returns its code.
    #[inline]
    fn numbered(known: Option<u64>, count: &mut u64, insert: impl FnOnce(u64)) -> u128 {
        let number = known.unwrap_or_else(|| {
            *count += 1;
            insert(*count);
            *count
        });
        u128::from(number) << 64 | NUMBERED_TAG
    }

    /// Returns the code of each of a column's `len` values.
    fn of_column(&mut self, column: &Column, len: usize) -> Vec<u128> {
        let count_before = self.count;
        let codes = match column {
            Column::Text(texts, locale) => {
                let position = self
                    .locales
                    .iter()
                    .position(|other| other == locale)
                    .unwrap_or_else(|| {
                        self.locales.push(*locale);
                        self.texts.push(HashMap::default());
                        self.locales.len() - 1
                    });
                let known = &mut self.texts[position];
                let code = |(row, &view): (usize, &u128)| {
                    if texts.is_null(row) {
                        return NULL_CODE;
                    }
                    // The lowest 32 bits of a view are the text's length. Inline text needs only
                    // the lowest byte for that, so the locale's position goes into the bytes above
                    // it.
                    if view as u32 as usize <= MAX_INLINE_BYTES {
                        return view | (position as u128) << 8;
                    }
                    let text = texts.value(row);
                    Self::numbered(known.get(text).copied(), &mut self.count, |number| {
                        self.bytes += text.len();
                        known.insert(text.into(), number);
                    })
                };
                texts.views().iter().enumerate().map(code).collect()
            }
            Column::Integers(integers) => integers
                .iter()
                .map(|integer| integer.map_or(NULL_CODE, integer_code))
                .collect(),
            _ => (0..len)
                .map(|row| self.of_value(column.value(row)))
                .collect(),
        };
        self.bytes += (self.count - count_before) as usize * VALUE_ENTRY_BYTES;
        codes
    }

    fn of_value(&mut self, value: Value) -> u128 {
        if let Value::Number(number) = &value
            && number.scale() == 0
            && let Ok(integer) = i64::try_from(number.mantissa())
        {
            return integer_code(integer);
        }
        Self::numbered(
            self.values.get(&value).copied(),
            &mut self.count,
            |number| _ = self.values.insert(value, number),
        )
    }

    /// Returns the code of each row's key, which has a column for each part.
    pub(super) fn of_keys(&mut self, parts: &[Column], len: usize) -> Vec<u128> {
        let Some((first, others)) = parts.split_first() else {
            return vec![NULL_CODE; len];
        };
        let mut codes = self.of_column(first, len);
        for part in others {
            for (code, next) in codes.iter_mut().zip(self.of_column(part, len)) {
                let pair = (*code, next);
                *code = Self::numbered(self.pairs.get(&pair).copied(), &mut self.count, |number| {
                    self.bytes += VALUE_ENTRY_BYTES;
                    self.pairs.insert(pair, number);
                });
            }
        }
        codes
    }
}

fn integer_code(integer: i64) -> u128 {
    u128::from(integer.cast_unsigned()) << 64 | INTEGER_TAG
}

/// Returns whether a code holds its key's text.
#[inline]
pub(super) fn is_inline_text(code: u128) -> bool {
    usize::from(code as u8) <= MAX_INLINE_BYTES
}

/// Returns the text of a code that [holds it](is_inline_text).
#[inline]
pub(super) fn inline_text(code: u128) -> Value {
    let bytes = code.to_le_bytes();
    let text = &bytes[bytes.len() - MAX_INLINE_BYTES..][..usize::from(code as u8)];
    str::from_utf8(text).unwrap_or_default().into()
}
