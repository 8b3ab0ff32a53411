//! Entries in a temporary file, in order of a number, which are written once and can be read from any number on.

use std::sync::Arc;

use super::SpillFile;
use crate::error::Result;

/// A search reads one block of about this size. A scan reads several at a time, and they are written many at a time.
const BLOCK: u64 = 4 << 10;
const SCANNED_AT_ONCE: usize = 8;
const WRITTEN_AT_ONCE: usize = 256 << 10;

/// Stored as its two numbers and the length of its bytes, and then those.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub(crate) order: u64,
    pub(crate) serial: u64,
    pub(crate) bytes: &'a [u8],
}

/// Takes `N` numbers from the front of some bytes.
pub(crate) fn words<const N: usize>(mut bytes: &[u8]) -> Option<([u64; N], &[u8])> {
    let mut words = [0; N];
    for word in &mut words {
        let (first, rest) = bytes.split_first_chunk()?;
        (*word, bytes) = (u64::from_le_bytes(*first), rest);
    }
    Some((words, bytes))
}

pub(crate) struct Sorted {
    file: Arc<dyn SpillFile>,
    start: u64,
    /// For each block, the order of its last entry and where it ends.
    blocks: Vec<(u64, u64)>,
}

impl Sorted {
    fn start_of(&self, block: usize) -> u64 {
        block
            .checked_sub(1)
            .map_or(self.start, |previous| self.blocks[previous].1)
    }

    pub(crate) fn end(&self) -> u64 {
        self.start_of(self.blocks.len())
    }

    /// For reading many entries, from the first that is not below `order`.
    pub(crate) fn scan(self: &Arc<Self>, order: u64) -> Result<Scan> {
        self.open(order, SCANNED_AT_ONCE)
    }

    /// The same for reading one or two.
    pub(crate) fn search(self: &Arc<Self>, order: u64) -> Result<Scan> {
        self.open(order, 1)
    }

    fn open(self: &Arc<Self>, order: u64, at_once: usize) -> Result<Scan> {
        let next_block = self.blocks.partition_point(|&(last, _)| last < order);
        let mut scan = Scan {
            sorted: Arc::clone(self),
            next_block,
            at_once,
            buffer: Vec::new(),
            at: 0,
        };
        scan.advance()?;
        while scan.entry().is_some_and(|entry| entry.order < order) {
            scan.advance()?;
        }
        Ok(scan)
    }
}

pub(crate) struct SortedWriter {
    sorted: Sorted,
    unwritten: Vec<u8>,
}

impl SortedWriter {
    pub(crate) fn new(file: &Arc<dyn SpillFile>, start: u64) -> Self {
        Self {
            sorted: Sorted {
                file: Arc::clone(file),
                start,
                blocks: Vec::new(),
            },
            unwritten: Vec::new(),
        }
    }

    /// Adds an entry whose order is not below the last one's. A large one has a block to itself.
    pub(crate) fn push(
        &mut self,
        Entry {
            order,
            serial,
            bytes,
        }: Entry<'_>,
    ) -> Result<()> {
        let (sorted, before) = (&mut self.sorted, self.unwritten.len());
        self.unwritten.extend(
            [order, serial, bytes.len() as u64]
                .map(u64::to_le_bytes)
                .as_flattened(),
        );
        self.unwritten.extend_from_slice(bytes);
        let end = sorted.end() + (self.unwritten.len() - before) as u64;
        if sorted
            .blocks
            .len()
            .checked_sub(1)
            .is_some_and(|last| end - sorted.start_of(last) <= BLOCK)
        {
            sorted.blocks.pop();
        }
        sorted.blocks.push((order, end));
        if self.unwritten.len() >= WRITTEN_AT_ONCE {
            self.write()
        } else {
            Ok(())
        }
    }

    fn write(&mut self) -> Result<()> {
        self.sorted.file.write(
            self.sorted.end() - self.unwritten.len() as u64,
            &self.unwritten,
        )?;
        self.unwritten.clear();
        Ok(())
    }

    pub(crate) fn finish(mut self) -> Result<Arc<Sorted>> {
        self.write()?;
        self.sorted.blocks.shrink_to_fit();
        Ok(Arc::new(self.sorted))
    }
}

pub(crate) struct Scan {
    sorted: Arc<Sorted>,
    next_block: usize,
    at_once: usize,
    buffer: Vec<u8>,
    at: usize,
}

impl Scan {
    /// The current entry, unless it has passed the last.
    #[inline]
    pub(crate) fn entry(&self) -> Option<Entry<'_>> {
        let ([order, serial, length], rest) = words(self.buffer.get(self.at..)?)?;
        Some(Entry {
            order,
            serial,
            bytes: rest.get(..length as usize)?,
        })
    }

    pub(crate) fn advance(&mut self) -> Result<()> {
        self.at += self
            .entry()
            .map_or(0, |entry| size_of::<[u64; 3]>() + entry.bytes.len());
        if self.at >= self.buffer.len() {
            let start = self.sorted.start_of(self.next_block);
            self.next_block = self.sorted.blocks.len().min(self.next_block + self.at_once);
            (self.buffer, self.at) = (
                vec![0; (self.sorted.start_of(self.next_block) - start) as usize],
                0,
            );
            self.sorted.file.read(start, &mut self.buffer)?;
        }
        Ok(())
    }
}

/// Visits the entries of several scans in order, until `visit` returns false.
pub(crate) fn merge(
    mut scans: Vec<Scan>,
    mut visit: impl FnMut(Entry<'_>) -> Result<bool>,
) -> Result<()> {
    loop {
        let heads = scans
            .iter()
            .enumerate()
            .filter_map(|(index, scan)| Some((index, scan.entry()?)));
        match heads.min_by_key(|(_, entry)| entry.order) {
            Some((index, entry)) if visit(entry)? => scans[index].advance()?,
            _ => return Ok(()),
        }
    }
}
