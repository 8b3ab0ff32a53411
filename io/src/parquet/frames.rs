//! The form in which rows wait to become a Parquet file.
//!
//! A Parquet file cannot be appended to, so its rows are first *staged*: appended to a hidden file
//! as *frames*. A frame is its content's length, as a little-endian `u64`, followed by the content:
//! an Arrow IPC stream of one record batch.

use std::io;

use arrow_array::RecordBatch;
use arrow_ipc::MetadataVersion;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::{IpcWriteOptions, StreamWriter};
use arrow_schema::ArrowError;
use panewise_sdk::{Error, Result};

/// The bit of a frame's length that marks an Arrow stream. Panewise 0.1.0 wrote frames in another
/// format, and did not set this bit.
const IS_ARROW: u64 = 1 << 63;

/// Appends a batch as one frame.
pub(super) fn append(batch: &RecordBatch, bytes: &mut Vec<u8>) -> Result<()> {
    let start = bytes.len();
    bytes.extend(0_u64.to_le_bytes());
    let content_start = bytes.len();
    let mut write = || -> Result<(), ArrowError> {
        let options = IpcWriteOptions::try_new(8, false, MetadataVersion::V5)?;
        let mut writer =
            StreamWriter::try_new_with_options(&mut *bytes, batch.schema_ref(), options)?;
        writer.write(batch)?;
        writer.finish()
    };
    write().map_err(Error::failed)?;
    let length = (bytes.len() - content_start) as u64;
    bytes[start..content_start].copy_from_slice(&(length | IS_ARROW).to_le_bytes());
    Ok(())
}

/// The content of a frame.
pub(super) enum Frame<'a> {
    Arrow(Box<StreamReader<&'a [u8]>>),
    /// A frame in the format of Panewise 0.1.0, which `old_frames` reads.
    Old(&'a [u8]),
}

/// Divides staged bytes, which arrive in pieces that are cut anywhere, into frames.
#[derive(Default)]
pub(super) struct FrameSplitter {
    /// The bytes of an incomplete frame.
    unread: Vec<u8>,
}

impl FrameSplitter {
    /// Calls `take` with each frame that these bytes complete.
    pub(super) fn push(
        &mut self,
        staged: &[u8],
        mut take: impl FnMut(Frame<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        self.unread.extend_from_slice(staged);
        let mut rest = &self.unread[..];
        while let Some((header, after_header)) = rest.split_first_chunk() {
            let header = u64::from_le_bytes(*header);
            let length = (header & !IS_ARROW) as usize;
            let Some((content, after)) = after_header.split_at_checked(length) else {
                break;
            };
            if header & IS_ARROW == 0 {
                take(Frame::Old(content))?;
            } else {
                let stream = StreamReader::try_new(content, None).map_err(io::Error::other)?;
                take(Frame::Arrow(Box::new(stream)))?;
            }
            rest = after;
        }
        let consumed = self.unread.len() - rest.len();
        self.unread.drain(..consumed);
        Ok(())
    }

    /// Fails if the bytes have ended within a frame.
    pub(super) fn finish(&self) -> io::Result<()> {
        if self.unread.is_empty() {
            Ok(())
        } else {
            Err(io::Error::other("the rows that are staged are cut short"))
        }
    }
}
