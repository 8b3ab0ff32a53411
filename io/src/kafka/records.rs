//! The form of records in a block, which checkpoints hold.
//!
//! A record is its topic, key and value, a name and a value for each header, and a null for no more. Each of those fields has its
//! length in front. Any run of whole records is a block again.

use panewise_sdk::{Error, Result};

use crate::rejects::{Rejects, message_text};

/// The length that stands for no bytes at all.
const NULL: u32 = u32::MAX;

/// Appends a field of a record.
pub(super) fn put(block: &mut Vec<u8>, field: Option<&[u8]>) {
    block.extend(field.map_or(NULL, |field| field.len() as u32).to_le_bytes());
    block.extend_from_slice(field.unwrap_or_default());
}

fn take<'a>(block: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = u32::from_le_bytes(*block.split_off(..4)?.first_chunk()?);
    (length != NULL).then(|| block.split_off(..length as usize))?
}

#[derive(Clone)]
pub(super) struct Record<'a> {
    /// All of it, as the block has it.
    pub(super) bytes: &'a [u8],
    pub(super) topic: &'a str,
    pub(super) key: Option<&'a [u8]>,
    pub(super) value: Option<&'a [u8]>,
    pub(super) headers: Vec<(&'a str, Option<&'a [u8]>)>,
}

/// The records of a block, in order.
pub(super) fn records(mut block: &[u8]) -> impl Iterator<Item = Record<'_>> {
    std::iter::from_fn(move || {
        let start = block;
        let topic = str::from_utf8(take(&mut block)?).unwrap_or_default();
        let key = take(&mut block);
        let value = take(&mut block);
        let mut headers = Vec::new();
        while let Some(name) = take(&mut block) {
            headers.push((str::from_utf8(name).unwrap_or_default(), take(&mut block)));
        }
        Some(Record {
            bytes: &start[..start.len() - block.len()],
            topic,
            key,
            value,
            headers,
        })
    })
}

/// The two halves of a block, unless it has just one record.
pub(super) fn halves(block: &[u8]) -> Option<(&[u8], &[u8])> {
    let half = records(block).count() / 2;
    let middle = records(block)
        .take(half)
        .map(|record| record.bytes.len())
        .sum();
    (half > 0).then(|| block.split_at(middle))
}

impl Record<'_> {
    /// Tells it from every other record for as long as its block is in memory.
    pub(super) fn id(&self) -> usize {
        self.bytes.as_ptr().addr()
    }

    /// Adds it to the sink's rejects. Its key and its headers are named with the topic.
    pub(super) fn reject(&self, error: &Error, rejects: &mut Rejects) -> Result<()> {
        let mut output = format!("topic `{}`", self.topic);
        if let Some(key) = self.key {
            output += &format!(", key `{}`", message_text(key));
        }
        for (name, value) in &self.headers {
            output += &format!(
                ", header `{name}: {}`",
                message_text(value.unwrap_or_default())
            );
        }
        rejects.add(output, message_text(self.value.unwrap_or_default()), error)
    }
}
