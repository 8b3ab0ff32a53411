//! The format of the Kafka sink's blocks of records, which checkpoints store.
//!
//! A *block* is a buffer of encoded records that wait to be sent. A record is a sequence of fields:
//! its topic, its key, its value, a name and a value for each header, and a null field that ends
//! the headers. Each field is a 32-bit little-endian length followed by that many bytes. Any
//! sequence of whole records is a valid block.

use panewise_sdk::{Error, Result};

use crate::rejects::{Rejects, message_text};

/// The length that marks a null field, as opposed to an empty one.
const NULL_LENGTH: u32 = u32::MAX;

/// Appends one field of a record.
pub(super) fn write_field(block: &mut Vec<u8>, field: Option<&[u8]>) {
    let length = field.map_or(NULL_LENGTH, |field| field.len() as u32);
    block.extend(length.to_le_bytes());
    block.extend_from_slice(field.unwrap_or_default());
}

/// Removes one field from the front of `block`. Returns `None` for a null field, and at the end of
/// the block.
fn read_field<'a>(block: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = u32::from_le_bytes(*block.split_off(..4)?.first_chunk()?);
    if length == NULL_LENGTH {
        return None;
    }
    block.split_off(..length as usize)
}

/// A record that borrows its fields from a block.
#[derive(Clone)]
pub(super) struct Record<'a> {
    /// The whole record, as the block stores it.
    pub(super) bytes: &'a [u8],
    pub(super) topic: &'a str,
    pub(super) key: Option<&'a [u8]>,
    pub(super) value: Option<&'a [u8]>,
    pub(super) headers: Vec<rdkafka::message::Header<'a, &'a [u8]>>,
}

/// Returns the records of a block, in order.
pub(super) fn parse_records(mut block: &[u8]) -> impl Iterator<Item = Record<'_>> {
    std::iter::from_fn(move || {
        let start = block;
        let topic = str::from_utf8(read_field(&mut block)?).unwrap_or_default();
        let key = read_field(&mut block);
        let value = read_field(&mut block);
        let mut headers = Vec::new();
        while let Some(name) = read_field(&mut block) {
            headers.push(rdkafka::message::Header {
                key: str::from_utf8(name).unwrap_or_default(),
                value: read_field(&mut block),
            });
        }
        let bytes = &start[..start.len() - block.len()];
        Some(Record {
            bytes,
            topic,
            key,
            value,
            headers,
        })
    })
}

/// Splits a block into two with half of the records each. Returns `None` for a single record.
pub(super) fn split_in_half(block: &[u8]) -> Option<(&[u8], &[u8])> {
    let half = parse_records(block).count() / 2;
    let middle = parse_records(block)
        .take(half)
        .map(|record| record.bytes.len())
        .sum();
    (half > 0).then(|| block.split_at(middle))
}

impl Record<'_> {
    /// Returns the record's address in memory, which identifies it for as long as its block lives.
    pub(super) fn id(&self) -> usize {
        self.bytes.as_ptr().addr()
    }

    /// Adds the record's value to the sink's rejects (dead letters), labelled with its topic, key
    /// and headers.
    pub(super) fn reject(&self, error: &Error, rejects: &mut Rejects) -> Result<()> {
        let mut label = format!("topic `{}`", self.topic);
        if let Some(key) = self.key {
            label += &format!(", key `{}`", message_text(key));
        }
        for header in &self.headers {
            let value = message_text(header.value.unwrap_or_default());
            label += &format!(", header `{}: {value}`", header.key);
        }
        rejects.add(label, message_text(self.value.unwrap_or_default()), error)
    }
}
