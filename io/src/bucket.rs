//! The client for object stores (Amazon S3 and compatible stores, Google Cloud Storage and Azure
//! Blob Storage). File connectors and checkpoint storage both use it.
//!
//! An *object* is one stored file. A large object is transferred in *parts*, one request for each
//! (a multipart upload, or ranged downloads). These parts are unrelated to a sink's part files.

use std::io;
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, ObjectStoreScheme, RetryConfig, WriteMultipart};
use panewise_sdk::{Error, Result};
use url::Url;

/// How long a request is retried. After that the job fails, and restarts if the command-line option
/// `--restarts` allows that.
const RETRY_TIMEOUT: Duration = Duration::from_secs(15);
/// The bytes in one part of a large upload or download. One request for a whole large object could
/// exceed the HTTP client's timeout, which is 30 seconds by default.
pub const PART_BYTES: usize = 16 << 20;

/// Returns the store that a URL names, and the path within the store. Credentials, region and
/// endpoint come from the environment variables that each service's own tools use.
pub fn connect(url: &Url) -> Result<(Box<dyn ObjectStore>, Path)> {
    // `Error::refused` creates a validation error with a code. The store is not contacted here.
    let invalid = |cause: &dyn std::fmt::Display| {
        Error::refused("invalid_option", format_args!("cannot use {url}: {cause}")).help(
            "give a path, or an s3://, gs:// or az:// URL with its settings in the environment",
        )
    };
    let (scheme, prefix) = ObjectStoreScheme::parse(url).map_err(|error| invalid(&error))?;
    let retry = RetryConfig {
        retry_timeout: RETRY_TIMEOUT,
        ..RetryConfig::default()
    };
    macro_rules! build {
        ($builder:ty) => {
            Box::new(
                <$builder>::from_env()
                    .with_url(url.as_str())
                    .with_retry(retry)
                    .build()
                    .map_err(|error| invalid(&error))?,
            )
        };
    }
    let store: Box<dyn ObjectStore> = match scheme {
        ObjectStoreScheme::AmazonS3 => build!(AmazonS3Builder),
        ObjectStoreScheme::GoogleCloudStorage => build!(GoogleCloudStorageBuilder),
        ObjectStoreScheme::MicrosoftAzure => build!(MicrosoftAzureBuilder),
        // The remaining schemes, such as `memory://` and `http://`, are not supported. Checkpoints
        // need a store that is durable and has an atomic create-if-absent.
        _ => {
            return Err(invalid(
                &"it is not a store that outlives the job and can create a file if it is absent",
            ));
        }
    };
    Ok((store, prefix))
}

/// Blocks the calling thread until the asynchronous `requests` have finished, and converts their
/// error to an I/O error.
pub fn run<T: Send>(
    requests: impl AsyncFnOnce() -> object_store::Result<T> + Send,
) -> io::Result<T> {
    // The outer error is a failure to run the requests at all. The inner error is the store's.
    crate::service::block_on(async || Ok(requests().await))
        .map_err(io::Error::other)?
        .map_err(|error| match error {
            object_store::Error::NotFound { .. } => io::Error::new(io::ErrorKind::NotFound, error),
            object_store::Error::AlreadyExists { .. } => {
                io::Error::new(io::ErrorKind::AlreadyExists, error)
            }
            _ => io::Error::other(error),
        })
}

/// Returns the size of the parts in which an object is uploaded. S3 takes at most 10,000 parts, so
/// a huge object has larger parts.
fn part_size(object_size: u64) -> usize {
    PART_BYTES.max(usize::try_from(object_size.div_ceil(10_000)).unwrap_or(usize::MAX))
}

/// Writes one object from the byte buffers that `next` returns, until it returns `None`. The
/// buffers may have any length. `size` is their total length, and is used only to choose the part
/// size. A failed upload is aborted, because the store would otherwise keep its parts.
pub async fn upload(
    store: &dyn ObjectStore,
    path: &Path,
    size: u64,
    mut next: impl AsyncFnMut() -> object_store::Result<Option<Vec<u8>>>,
) -> object_store::Result<()> {
    // An object that fits in one part is sent in a single request.
    let mut start = Vec::new();
    while start.len() <= PART_BYTES {
        let Some(piece) = next().await? else {
            return store.put(path, start.into()).await.map(drop);
        };
        start = if start.is_empty() {
            piece
        } else {
            [start, piece].concat()
        };
    }
    let mut upload =
        WriteMultipart::new_with_chunk_size(store.put_multipart(path).await?, part_size(size));
    let sent = async {
        let mut piece = Some(start);
        while let Some(bytes) = piece {
            for part in bytes.chunks(PART_BYTES) {
                // Limit the parts that are being uploaded at once, and so the memory that they use.
                upload.wait_for_capacity(2).await?;
                upload.write(part);
            }
            piece = next().await?;
        }
        Ok(())
    };
    match sent.await {
        Ok(()) => upload.finish().await.map(drop),
        Err(error) => {
            _ = upload.abort().await;
            Err(error)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_of_any_size_has_at_most_ten_thousand_parts() {
        assert_eq!(part_size(1 << 30), PART_BYTES);
        for size in [156 << 30, (157 << 30) + 1, 5 << 40] {
            assert!(u64::div_ceil(size, part_size(size) as u64) <= 10_000);
        }
    }
}
