//! The checksum of a benchmark's output: the wrapping sum of the hashes of its rows, minus the
//! hashes of the rows that have been retracted.

/// Hashes a number. The hash is the first output of the generator SplitMix64 with the seed `x`.
#[inline]
pub(crate) fn mix(x: u64) -> u64 {
    let z = x.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

/// Converts a key to a number, as a field for `row`. The number is the key's last eight bytes,
/// which differ between any two generated keys.
#[inline]
pub(crate) fn text(key: &str) -> u64 {
    key.as_bytes()
        .last_chunk()
        .map_or(0, |&last| u64::from_le_bytes(last))
}

/// Returns the hash of one row of a result.
#[inline]
pub(crate) fn row<const N: usize>(fields: [u64; N]) -> u64 {
    fields.into_iter().fold(0, |hash, field| mix(hash ^ field))
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Digest {
    /// The number of output rows, including retractions. Two implementations can have the same
    /// checksum and different counts, because one may retract more rows on the way.
    pub(crate) rows: u64,
    pub(crate) checksum: u64,
}

impl Digest {
    #[inline]
    pub(crate) fn add(&mut self, hash: u64) {
        self.rows += 1;
        self.checksum = self.checksum.wrapping_add(hash);
    }

    #[inline]
    pub(crate) fn retract(&mut self, hash: u64) {
        self.add(hash.wrapping_neg());
    }

    /// Prints the line of JSON that the script bench/features/ratios reads.
    pub(crate) fn print(self, elapsed: std::time::Duration) {
        let Self { rows, checksum } = self;
        let seconds = elapsed.as_secs_f64();
        let peak_kib = peak_kib().unwrap_or(0);
        println!(
            r#"{{"seconds":{seconds:.6},"peak_kib":{peak_kib},"rows":{rows},"checksum":"{checksum:016x}"}}"#
        );
    }
}

/// Returns the process's peak resident memory, on Linux. The process measures itself, because the
/// peak that its parent could get from the operating system is never below the parent's own memory
/// use.
fn peak_kib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let (_, rest) = status.split_once("VmHWM:")?;
    rest.split_whitespace().next()?.parse().ok()
}
