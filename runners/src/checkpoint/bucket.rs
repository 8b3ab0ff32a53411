//! A prefix in Amazon S3, Google Cloud Storage or Azure Blob Storage, as a store.

use std::io;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, ObjectStoreScheme, PutMode, RetryConfig, WriteMultipart};
use panewise_sdk::{Error, Result};
use tokio::runtime::{Builder, Runtime};
use url::Url;

use super::store::Store;

/// A request is retried for this long. After that `--restarts` decides.
const PATIENCE: Duration = Duration::from_secs(15);
/// A request has 30 seconds by default, so a large file travels in parts of this size.
const PART: usize = 16 << 20;
const AT_ONCE: usize = 8;

pub(super) struct Bucket {
    store: Box<dyn ObjectStore>,
    prefix: Path,
    runtime: Runtime,
}

impl Bucket {
    /// Credentials, region and endpoint come from the environment, as each service's own tools take them.
    pub(super) fn new(url: &Url) -> Result<Self> {
        let invalid = |cause: &dyn std::fmt::Display| {
            Error::refused("invalid_option", format_args!("cannot use {url}: {cause}"))
                .help("give a path, or an s3://, gs:// or az:// URL with its settings in the environment")
        };
        let (scheme, prefix) = ObjectStoreScheme::parse(url).map_err(|error| invalid(&error))?;
        let retry = RetryConfig { retry_timeout: PATIENCE, ..RetryConfig::default() };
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
            _ => {
                return Err(invalid(
                    &"it is not a store that outlives the job and can create a file if it is absent",
                ));
            }
        };
        let runtime =
            Builder::new_multi_thread().worker_threads(1).thread_name("panewise-store").enable_all().build();
        Ok(Self { store, prefix, runtime: runtime.map_err(Error::failed)? })
    }

    fn path(&self, shelf: &str, name: &str) -> Path {
        self.prefix.clone().join(shelf).join(name)
    }

    fn run<T>(&self, request: impl Future<Output = object_store::Result<T>>) -> io::Result<T> {
        self.runtime.block_on(request).map_err(|error| match error {
            object_store::Error::NotFound { .. } => io::Error::new(io::ErrorKind::NotFound, error),
            object_store::Error::AlreadyExists { .. } => io::Error::new(io::ErrorKind::AlreadyExists, error),
            _ => io::Error::other(error),
        })
    }

    async fn upload(&self, path: Path, bytes: Vec<u8>) -> object_store::Result<()> {
        if bytes.len() <= PART {
            return self.store.put(&path, bytes.into()).await.map(drop);
        }
        let mut upload = WriteMultipart::new_with_chunk_size(self.store.put_multipart(&path).await?, PART);
        for part in bytes.chunks(PART) {
            if let Err(error) = upload.wait_for_capacity(2).await {
                _ = upload.abort().await;
                return Err(error);
            }
            upload.write(part);
        }
        upload.finish().await.map(drop)
    }

    async fn download(&self, path: &Path) -> object_store::Result<Vec<u8>> {
        let size = self.store.head(path).await?.size;
        let ranges = (0..size)
            .step_by(PART)
            .map(|start| self.store.get_range(path, start..size.min(start + PART as u64)));
        let parts = stream::iter(ranges).buffered(AT_ONCE);
        parts
            .try_fold(Vec::new(), async |mut bytes, part| {
                bytes.extend_from_slice(&part);
                Ok(bytes)
            })
            .await
    }
}

impl Store for Bucket {
    fn list(&self, shelf: &str) -> io::Result<Vec<String>> {
        let objects = self.store.list(Some(&self.prefix.clone().join(shelf)));
        self.run(objects.map_ok(|object| object.location.filename().unwrap_or_default().into()).try_collect())
    }

    fn get(&self, shelf: &str, name: &str) -> io::Result<Vec<u8>> {
        self.run(self.download(&self.path(shelf, name)))
    }

    fn put(&self, shelf: &str, files: Vec<(String, Vec<u8>)>) -> io::Result<()> {
        let uploads = files.into_iter().map(|(name, bytes)| self.upload(self.path(shelf, &name), bytes));
        self.run(stream::iter(uploads).buffer_unordered(AT_ONCE).try_collect())
    }

    fn create(&self, shelf: &str, name: &str, _: &str, bytes: Vec<u8>) -> io::Result<()> {
        self.run(self.store.put_opts(&self.path(shelf, name), bytes.into(), PutMode::Create.into())).map(drop)
    }

    fn remove(&self, shelf: &str, name: &str) -> io::Result<()> {
        match self.run(self.store.delete(&self.path(shelf, name))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }
}
