//! Finds the bytes that give CSV its structure. Fields are too short for `memchr` to be fast, so
//! this compares 64 bytes at a time and keeps a bit mask of the matches.

use wide::u8x16;

const CHUNK_BYTES: usize = 64;

/// An iterator over the offsets of all line feeds, carriage returns and occurrences of two bytes
/// that the caller chooses, such as the separator and the quote. The last item is the length of the
/// text.
pub(crate) struct SpecialBytes<'a> {
    bytes: &'a [u8],
    first: u8x16,
    second: u8x16,
    /// The offset of the chunk that `mask` is for.
    chunk_start: usize,
    /// A bit for each match in that chunk that has not been returned.
    mask: u64,
}

impl<'a> SpecialBytes<'a> {
    #[inline(always)]
    pub(crate) fn new(bytes: &'a [u8], first: u8, second: u8) -> Self {
        let mut specials = Self {
            bytes,
            first: u8x16::splat(first),
            second: u8x16::splat(second),
            chunk_start: 0,
            mask: 0,
        };
        specials.mask = specials.mask_at(0);
        specials
    }

    #[inline(always)]
    fn mask_of(&self, chunk: &[u8; CHUNK_BYTES]) -> u64 {
        let mut mask = 0;
        for (index, part) in chunk.as_chunks::<16>().0.iter().enumerate() {
            let part = u8x16::new(*part);
            let line_breaks = part.cmp_eq(u8x16::splat(b'\n')) | part.cmp_eq(u8x16::splat(b'\r'));
            let matches = line_breaks | part.cmp_eq(self.first) | part.cmp_eq(self.second);
            mask |= u64::from(matches.move_mask() as u16) << (16 * index);
        }
        mask
    }

    /// Returns the mask of the chunk at `start`. The last chunk is padded, and its mask has one more
    /// bit for the end of the text.
    #[inline(always)]
    fn mask_at(&self, start: usize) -> u64 {
        let rest = &self.bytes[start..];
        if let Some(chunk) = rest.first_chunk() {
            return self.mask_of(chunk);
        }
        let mut last = [0; CHUNK_BYTES];
        last[..rest.len()].copy_from_slice(rest);
        (self.mask_of(&last) & !(u64::MAX << rest.len())) | 1 << rest.len()
    }
}

impl Iterator for SpecialBytes<'_> {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        while self.mask == 0 {
            if self.chunk_start + CHUNK_BYTES > self.bytes.len() {
                return None;
            }
            self.chunk_start += CHUNK_BYTES;
            self.mask = self.mask_at(self.chunk_start);
        }
        let offset = self.chunk_start + self.mask.trailing_zeros() as usize;
        self.mask &= self.mask - 1;
        Some(offset)
    }
}
