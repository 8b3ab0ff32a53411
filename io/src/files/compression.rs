//! Compresses and decompresses files. A file's extension determines its compression.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;

/// A compression format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// Returns the compression that a path's extension indicates.
    pub(super) fn of(path: &Path) -> Self {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        match extension.to_str() {
            Some("gz" | "gzip") => Self::Gzip,
            Some("zst" | "zstd") => Self::Zstd,
            _ => Self::None,
        }
    }

    /// Returns the full extension of a compressed file, such as `csv.gz` for the format `csv`.
    pub(super) fn extension(self, format: &str) -> String {
        match self {
            Self::None => format.into(),
            Self::Gzip => format!("{format}.gz"),
            Self::Zstd => format!("{format}.zst"),
        }
    }

    /// Compresses bytes into one complete archive: a gzip member or a zstd frame. The level 0 that
    /// is passed to zstd, here and in `writer`, selects its default level.
    pub(super) fn compress(self, bytes: Vec<u8>) -> io::Result<Vec<u8>> {
        match self {
            Self::None => Ok(bytes),
            Self::Gzip => {
                let mut archive = GzEncoder::new(Vec::new(), flate2::Compression::default());
                archive.write_all(&bytes)?;
                archive.finish()
            }
            Self::Zstd => zstd::encode_all(&*bytes, 0),
        }
    }

    /// Returns a decompressing reader. If the file is several concatenated archives, the reader
    /// reads them all.
    pub(super) fn reader(
        self,
        file: impl Read + Send + 'static,
    ) -> io::Result<Box<dyn Read + Send>> {
        Ok(match self {
            Self::None => Box::new(file),
            Self::Gzip => Box::new(MultiGzDecoder::new(file)),
            Self::Zstd => Box::new(zstd::Decoder::new(file)?),
        })
    }

    /// Returns a compressing writer.
    pub(super) fn writer(self, file: File) -> io::Result<Box<dyn Finish>> {
        Ok(match self {
            Self::None => Box::new(BufWriter::new(file)),
            Self::Gzip => Box::new(GzEncoder::new(file, flate2::Compression::default())),
            Self::Zstd => Box::new(zstd::Encoder::new(file, 0)?),
        })
    }
}

/// A writer whose last bytes are written by a call that can report failure, rather than on drop.
pub(super) trait Finish: Write + Send {
    fn finish(self: Box<Self>) -> io::Result<File>;
}

impl Finish for BufWriter<File> {
    fn finish(self: Box<Self>) -> io::Result<File> {
        self.into_inner().map_err(io::IntoInnerError::into_error)
    }
}

impl Finish for GzEncoder<File> {
    fn finish(self: Box<Self>) -> io::Result<File> {
        GzEncoder::finish(*self)
    }
}

impl Finish for zstd::Encoder<'static, File> {
    fn finish(self: Box<Self>) -> io::Result<File> {
        zstd::Encoder::finish(*self)
    }
}
