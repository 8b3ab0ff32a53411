//! The checksum of a result: the wrapping sum of its rows' hashes, less those of its retractions.

/// The first output of SplitMix64 from the seed `x`.
#[inline]
pub(crate) fn mix(x: u64) -> u64 {
    let z = x.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

/// A key as a field of a row. Its last eight bytes tell it from every other.
#[inline]
pub(crate) fn text(key: &str) -> u64 {
    key.as_bytes()
        .last_chunk()
        .map_or(0, |&last| u64::from_le_bytes(last))
}

/// The hash of one row of a result.
#[inline]
pub(crate) fn row<const N: usize>(fields: [u64; N]) -> u64 {
    fields.into_iter().fold(0, |hash, field| mix(hash ^ field))
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Digest {
    /// Every row that came out, retractions too. So it may differ where the checksums agree.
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

    /// Prints the line of JSON that the script `run` reads.
    pub(crate) fn print(self, elapsed: std::time::Duration) {
        let Self { rows, checksum } = self;
        let seconds = elapsed.as_secs_f64();
        let peak_kib = peak_kib().unwrap_or(0);
        println!(
            r#"{{"seconds":{seconds:.6},"peak_kib":{peak_kib},"rows":{rows},"checksum":"{checksum:016x}"}}"#
        );
    }
}

/// Returns the process's peak resident memory, on Linux. The figure that a parent process can ask for
/// is never below the parent's own.
fn peak_kib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let (_, rest) = status.split_once("VmHWM:")?;
    rest.split_whitespace().next()?.parse().ok()
}
