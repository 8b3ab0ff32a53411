//! Sorted, immutable sections of a spill file, which is a temporary file for state that does not
//! fit in memory.
//!
//! A section holds entries in the order of a numeric sort key. It is written once, and can then be
//! read from any sort key on. A sort key is any number that the writer chooses, such as a hash or a
//! time. The entries are grouped into *blocks*, which an in-memory index locates.

use std::sync::Arc;

use super::SpillFile;
use crate::error::Result;

/// The approximate size of a block. A point lookup reads one block.
const BLOCK_BYTES: u64 = 4 << 10;
/// The number of blocks that a scan reads at a time.
const BLOCKS_PER_SCAN_READ: usize = 8;
/// The number of bytes that the writer buffers before it writes them to the file.
const WRITE_BUFFER_BYTES: usize = 256 << 10;
/// The size of the three numbers that precede an entry's payload.
const ENTRY_HEADER_BYTES: usize = size_of::<[u64; 3]>();

/// An entry of a section. The file holds the sort key, the serial number and the length of the
/// payload as little-endian `u64`s, followed by the payload.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    /// The key by which the section is sorted.
    pub(crate) sort_key: u64,
    /// A number that identifies the entry to the code that wrote the section. This module only
    /// stores the number.
    pub(crate) serial: u64,
    /// The payload.
    pub(crate) bytes: &'a [u8],
}

/// Reads `N` little-endian numbers from the front of `bytes`, and returns them with the remaining
/// bytes.
pub(crate) fn split_words<const N: usize>(mut bytes: &[u8]) -> Option<([u64; N], &[u8])> {
    let mut words = [0; N];
    for word in &mut words {
        let (first, rest) = bytes.split_first_chunk()?;
        *word = u64::from_le_bytes(*first);
        bytes = rest;
    }
    Some((words, bytes))
}

/// The index entry of one block.
struct Block {
    /// The sort key of the block's last entry.
    last_sort_key: u64,
    /// The file offset at which the block ends.
    end: u64,
}

/// A section that has been written completely.
pub(crate) struct SortedSection {
    file: Arc<dyn SpillFile>,
    /// The file offset at which the section starts.
    start: u64,
    blocks: Vec<Block>,
}

impl SortedSection {
    /// Returns the file offset at which a block starts.
    fn start_of(&self, block: usize) -> u64 {
        match block.checked_sub(1) {
            Some(previous) => self.blocks[previous].end,
            None => self.start,
        }
    }

    /// Returns the file offset at which the section ends.
    pub(crate) fn end(&self) -> u64 {
        self.start_of(self.blocks.len())
    }

    /// Opens a scan for reading many entries, from the first entry at or after `sort_key`.
    pub(crate) fn scan(self: &Arc<Self>, sort_key: u64) -> Result<Scan> {
        self.open(sort_key, BLOCKS_PER_SCAN_READ)
    }

    /// Opens a scan for reading one or two entries, from the first entry at or after `sort_key`.
    pub(crate) fn search(self: &Arc<Self>, sort_key: u64) -> Result<Scan> {
        self.open(sort_key, 1)
    }

    fn open(self: &Arc<Self>, sort_key: u64, blocks_per_read: usize) -> Result<Scan> {
        let next_block = self
            .blocks
            .partition_point(|block| block.last_sort_key < sort_key);
        let mut scan = Scan {
            section: Arc::clone(self),
            next_block,
            blocks_per_read,
            buffer: Vec::new(),
            position: 0,
        };
        scan.advance()?;
        while scan.entry().is_some_and(|entry| entry.sort_key < sort_key) {
            scan.advance()?;
        }
        Ok(scan)
    }
}

/// The writer of one section.
pub(crate) struct SortedWriter {
    section: SortedSection,
    /// The encoded entries that have not been written to the file yet.
    unwritten: Vec<u8>,
}

impl SortedWriter {
    /// Creates a writer for a section that starts at the offset `start` of `file`.
    pub(crate) fn new(file: &Arc<dyn SpillFile>, start: u64) -> Self {
        Self {
            section: SortedSection {
                file: Arc::clone(file),
                start,
                blocks: Vec::new(),
            },
            unwritten: Vec::new(),
        }
    }

    /// Adds an entry, whose sort key must not be below the previous entry's. An entry that is
    /// larger than a block gets a block of its own.
    pub(crate) fn push(&mut self, entry: Entry<'_>) -> Result<()> {
        let header = [entry.sort_key, entry.serial, entry.bytes.len() as u64].map(u64::to_le_bytes);
        self.unwritten.extend_from_slice(header.as_flattened());
        self.unwritten.extend_from_slice(entry.bytes);

        let section = &mut self.section;
        let end = section.end() + (ENTRY_HEADER_BYTES + entry.bytes.len()) as u64;
        // If the entry fits in the last block, that block's index entry is replaced.
        if let Some(last) = section.blocks.len().checked_sub(1)
            && end - section.start_of(last) <= BLOCK_BYTES
        {
            section.blocks.pop();
        }
        section.blocks.push(Block {
            last_sort_key: entry.sort_key,
            end,
        });
        if self.unwritten.len() >= WRITE_BUFFER_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    /// Writes the buffered entries to the file.
    fn flush(&mut self) -> Result<()> {
        let offset = self.section.end() - self.unwritten.len() as u64;
        self.section.file.write(offset, &self.unwritten)?;
        self.unwritten.clear();
        Ok(())
    }

    /// Writes the remaining entries, and returns the completed section.
    pub(crate) fn finish(mut self) -> Result<Arc<SortedSection>> {
        self.flush()?;
        self.section.blocks.shrink_to_fit();
        Ok(Arc::new(self.section))
    }
}

/// A cursor that reads the entries of a section in order.
pub(crate) struct Scan {
    section: Arc<SortedSection>,
    /// The first block that has not been read from the file.
    next_block: usize,
    blocks_per_read: usize,
    /// The blocks that were read last.
    buffer: Vec<u8>,
    /// The offset of the current entry in `buffer`.
    position: usize,
}

impl Scan {
    /// Returns the current entry, or `None` at the end of the section.
    #[inline]
    pub(crate) fn entry(&self) -> Option<Entry<'_>> {
        let ([sort_key, serial, length], rest) = split_words(self.buffer.get(self.position..)?)?;
        Some(Entry {
            sort_key,
            serial,
            bytes: rest.get(..length as usize)?,
        })
    }

    /// Moves to the next entry, and reads more blocks if the buffer is used up.
    pub(crate) fn advance(&mut self) -> Result<()> {
        if let Some(entry) = self.entry() {
            self.position += ENTRY_HEADER_BYTES + entry.bytes.len();
        }
        if self.position >= self.buffer.len() {
            let start = self.section.start_of(self.next_block);
            self.next_block = self
                .section
                .blocks
                .len()
                .min(self.next_block + self.blocks_per_read);
            let end = self.section.start_of(self.next_block);
            self.buffer = vec![0; (end - start) as usize];
            self.position = 0;
            self.section.file.read(start, &mut self.buffer)?;
        }
        Ok(())
    }
}

/// Calls `visit` with the entries of several scans, in the order of their sort keys, until `visit`
/// returns false.
pub(crate) fn merge(
    mut scans: Vec<Scan>,
    mut visit: impl FnMut(Entry<'_>) -> Result<bool>,
) -> Result<()> {
    loop {
        let heads = scans
            .iter()
            .enumerate()
            .filter_map(|(index, scan)| Some((index, scan.entry()?)));
        let Some((index, entry)) = heads.min_by_key(|(_, entry)| entry.sort_key) else {
            return Ok(());
        };
        if !visit(entry)? {
            return Ok(());
        }
        scans[index].advance()?;
    }
}
