//! The trailer of every checkpoint file: a magic word, the format's version, and a checksum of all
//! the bytes before the checksum.

use panewise_sdk::{Error, Result};
use xxhash_rust::xxh3::xxh3_64;

/// The version of the checkpoint format that this release writes. This release reads this version
/// and all earlier versions.
pub const FORMAT_VERSION: u32 = 1;

/// The bytes with which a trailer starts.
const MAGIC: &[u8; 8] = b"PANEWISE";

/// Appends the trailer, and returns the checksum.
pub fn seal(bytes: &mut Vec<u8>) -> u64 {
    bytes.extend(MAGIC.iter().chain(&FORMAT_VERSION.to_le_bytes()));
    let checksum = xxh3_64(bytes);
    bytes.extend(checksum.to_le_bytes());
    checksum
}

/// Verifies a file's trailer, and returns the file's content and checksum. `name` names the file in
/// errors.
pub fn open<'a>(bytes: &'a [u8], name: &str) -> Result<(&'a [u8], u64)> {
    let verified = || {
        let (checked, checksum) = bytes.split_last_chunk()?;
        let (rest, version) = checked.split_last_chunk()?;
        let content = rest.strip_suffix(MAGIC)?;
        let checksum = u64::from_le_bytes(*checksum);
        (xxh3_64(checked) == checksum).then_some((content, u32::from_le_bytes(*version), checksum))
    };
    let (content, version, checksum) =
        verified().ok_or_else(|| damaged(name, "does not match its checksum"))?;
    if version > FORMAT_VERSION {
        let cause = format!(
            "{name} is in format {version}, and this release reads up to format {FORMAT_VERSION}"
        );
        return Err(
            Error::refused("newer_checkpoint", cause).help("use a later release of Panewise")
        );
    }
    Ok((content, checksum))
}

/// Returns the error for a checkpoint file that is missing or corrupt. `problem` completes a
/// sentence about the file.
pub(crate) fn damaged(name: &str, problem: impl std::fmt::Display) -> Error {
    let cause = format!("the checkpoint file {name} {problem}");
    Error::refused("damaged_checkpoint", cause).help(
        "put back a good copy; or find a sound checkpoint with `panewise inspect`, and give its \
         manifest or a savepoint to --from-savepoint",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        let mut bytes = b"state".to_vec();
        let checksum = seal(&mut bytes);
        assert_eq!(open(&bytes, "f").unwrap(), (&b"state"[..], checksum));
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(open(&flipped, "f").is_err() && open(&bytes[..bit / 8], "f").is_err());
        }
    }

    #[test]
    fn a_later_format_is_not_taken_for_damage() {
        let mut bytes = [&MAGIC[..], &(FORMAT_VERSION + 1).to_le_bytes()].concat();
        bytes.extend(xxh3_64(&bytes).to_le_bytes());
        assert_eq!(
            open(&bytes, "f").unwrap_err().kind(),
            panewise_sdk::ErrorKind::Refused("newer_checkpoint")
        );
    }
}
