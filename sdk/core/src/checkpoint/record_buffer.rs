//! Holds the keyed-state records of a checkpoint until they are stored.
//!
//! A *record* is an encoded change to one key's state. Together, the records can be as large as the
//! state. They are therefore cut into *chunks* of whole records, which move to a temporary *spill
//! file* when memory is short. The checkpoint stores the records one *segment* at a time. A segment
//! is a sequence of consecutive chunks, joined into one array of bytes.

use std::sync::Arc;

use crate::error::Result;
use crate::spill::{MemoryBudget, SpillFile};

/// The size at which a segment is full. Storing or restoring a checkpoint needs about this much
/// memory.
pub const SEGMENT_BYTES: usize = 8 << 20;
/// The size at which a chunk is spilled, if memory is short.
const SPILLED_CHUNK_BYTES: usize = 128 << 10;

/// A sequence of whole records, in memory or in a spill file.
enum Chunk {
    InMemory(Vec<u8>),
    Spilled {
        file: Arc<dyn SpillFile>,
        offset: u64,
        length: usize,
    },
}

impl Chunk {
    fn len(&self) -> usize {
        match self {
            Self::InMemory(bytes) => bytes.len(),
            Self::Spilled { length, .. } => *length,
        }
    }

    fn append_to(self, segment: &mut Vec<u8>) -> Result<()> {
        match self {
            Self::InMemory(bytes) if segment.is_empty() => *segment = bytes,
            Self::InMemory(bytes) => segment.extend_from_slice(&bytes),
            Self::Spilled {
                file,
                offset,
                length,
            } => {
                let start = segment.len();
                segment.resize(start + length, 0);
                file.read(offset, &mut segment[start..])?;
            }
        }
        Ok(())
    }
}

/// A sequence of encoded [`Record`](super::Record)s.
#[derive(Default)]
pub struct RecordBuffer {
    chunks: Vec<Chunk>,
    /// The total size of `chunks`.
    chunk_bytes: usize,
    /// The newest records, which follow `chunks` and are not a chunk yet.
    pub(super) tail: Vec<u8>,
    /// The budget that says when memory is short. Without it, nothing is spilled.
    budget: Option<Arc<MemoryBudget>>,
    /// The spill file to append to, and its length.
    file: Option<(Arc<dyn SpillFile>, u64)>,
}

impl RecordBuffer {
    /// Makes the buffer spill later records whenever `budget` is short of memory.
    pub(crate) fn spill_under(&mut self, budget: &Arc<MemoryBudget>) {
        self.budget = Some(Arc::clone(budget));
    }

    /// Returns the size of the records in bytes.
    pub(crate) fn len(&self) -> usize {
        self.chunk_bytes + self.tail.len()
    }

    /// Removes all records, and keeps the memory of `tail` for later records.
    pub(crate) fn clear(&mut self) {
        self.chunks.clear();
        self.chunk_bytes = 0;
        self.tail.clear();
    }

    /// Returns the latest records, which always include the last one that was written.
    pub(crate) fn tail(&self) -> &[u8] {
        &self.tail
    }

    /// Turns the tail into a chunk if it is large enough. Call this before a record is written.
    #[inline]
    pub(super) fn make_room(&mut self) -> Result<()> {
        if self.tail.len() < SPILLED_CHUNK_BYTES {
            return Ok(());
        }
        if let Some(budget) = &self.budget
            && budget.must_spill_copy(self.len())
        {
            let (file, offset) = match self.file.take() {
                Some(current) => current,
                None => (budget.file()?, 0),
            };
            let length = self.tail.len();
            file.write(offset, &self.tail)?;
            self.tail.clear();
            self.file = Some((Arc::clone(&file), offset + length as u64));
            self.chunks.push(Chunk::Spilled {
                file,
                offset,
                length,
            });
            self.chunk_bytes += length;
        } else if self.tail.len() >= SEGMENT_BYTES - SPILLED_CHUNK_BYTES {
            self.end_chunk();
        }
        Ok(())
    }

    /// Turns the tail into a chunk in memory, unless it is empty.
    fn end_chunk(&mut self) {
        if !self.tail.is_empty() {
            self.chunk_bytes += self.tail.len();
            self.chunks
                .push(Chunk::InMemory(std::mem::take(&mut self.tail)));
        }
    }

    /// Appends the records of another buffer.
    pub(super) fn append(&mut self, mut later: Self) {
        if later.len() > 0 {
            self.end_chunk();
            self.chunks.append(&mut later.chunks);
            self.chunk_bytes += later.chunk_bytes;
            self.tail = later.tail;
        }
    }

    /// Returns the records in order, in segments that each hold some whole records.
    pub fn into_segments(mut self) -> impl Iterator<Item = Result<Vec<u8>>> {
        self.end_chunk();
        let mut chunks = self.chunks.into_iter().peekable();
        std::iter::from_fn(move || {
            let mut segment = Vec::new();
            while let Some(chunk) = chunks
                .next_if(|chunk| segment.is_empty() || segment.len() + chunk.len() <= SEGMENT_BYTES)
            {
                if let Err(error) = chunk.append_to(&mut segment) {
                    return Some(Err(error));
                }
            }
            (!segment.is_empty()).then_some(Ok(segment))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::{KeyGroups, Record, RecordWriter};
    use crate::model::window::Interval;
    use crate::spill::MemoryMeter;

    #[test]
    fn segments_hold_whole_records_in_order_and_memory_stays_small() {
        let content = "x".repeat(10_000);
        for is_short in [false, true] {
            let budget = MemoryBudget::in_memory(3000);
            let mut meter = MemoryMeter::new(&budget);
            meter.set(if is_short { 2000 } else { 0 });
            let mut buffer = RecordBuffer::default();
            for keys in [0..1000, 1000..2000_u32] {
                let mut part = RecordBuffer::default();
                part.spill_under(&budget);
                let mut writer = RecordWriter::new(&mut part, 0, false);
                for key in keys {
                    let windows = [(Interval::GLOBAL, &content)].into_iter();
                    writer
                        .write::<u32, String, String>(&key, None, windows)
                        .unwrap();
                }
                buffer.append(part);
            }
            let in_memory = buffer
                .chunks
                .iter()
                .filter(|chunk| matches!(chunk, Chunk::InMemory(_)));
            assert_eq!(in_memory.map(Chunk::len).sum::<usize>() < 1 << 20, is_short);

            let mut keys = Vec::new();
            for segment in buffer.into_segments() {
                let segment = segment.unwrap();
                assert!(segment.len() <= SEGMENT_BYTES);
                Record::each(&segment, KeyGroups::ALL, |mut record| {
                    keys.push(record.key::<u32>()?.0);
                    Ok(())
                })
                .unwrap();
            }
            assert!(keys.into_iter().eq(0..2000));
        }
    }

    #[test]
    fn few_changes_to_a_state_near_the_limit_are_not_spilled() {
        let budget = MemoryBudget::in_memory(30 << 20);
        let mut meter = MemoryMeter::new(&budget);
        meter.set(15 << 20);
        assert!(!budget.must_spill_copy(1 << 20));
        assert!(budget.must_spill_copy(6 << 20));
    }
}
