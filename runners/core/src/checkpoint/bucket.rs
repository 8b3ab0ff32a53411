//! Checkpoint storage under a prefix in Amazon S3, Google Cloud Storage or Azure Blob Storage.

use std::io;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use panewise_io::bucket::{PART_BYTES, connect, run, upload};
use panewise_sdk::Result;
use url::Url;

use super::storage::Storage;
use super::store::NewFile;

/// How many files are uploaded, or ranges of one file downloaded, at a time.
const MAX_CONCURRENT_REQUESTS: usize = 8;

/// The objects under one prefix of a bucket.
pub(super) struct Bucket {
    storage: Box<dyn ObjectStore>,
    prefix: Path,
}

impl Bucket {
    pub(super) fn new(url: &Url) -> Result<Self> {
        connect(url).map(|(storage, prefix)| Self { storage, prefix })
    }

    fn path(&self, folder_name: &str, name: &str) -> Path {
        self.prefix.clone().join(folder_name).join(name)
    }

    /// Writes one object.
    async fn upload(&self, path: Path, bytes: Vec<u8>) -> object_store::Result<()> {
        let size = bytes.len() as u64;
        // The imported function `upload` calls the closure for each piece of the object. Here the
        // first piece is the whole object.
        let mut whole = Some(bytes);
        upload(&*self.storage, &path, size, async || Ok(whole.take())).await
    }

    /// Reads one object, as several ranges at a time.
    async fn download(&self, path: &Path) -> object_store::Result<Vec<u8>> {
        let size = self.storage.head(path).await?.size;
        let ranges = (0..size).step_by(PART_BYTES).map(|start| {
            self.storage
                .get_range(path, start..size.min(start + PART_BYTES as u64))
        });
        let chunks = stream::iter(ranges).buffered(MAX_CONCURRENT_REQUESTS);
        chunks
            .try_fold(Vec::new(), async |mut bytes, chunk| {
                bytes.extend_from_slice(&chunk);
                Ok(bytes)
            })
            .await
    }
}

impl Storage for Bucket {
    fn list(&self, folder_name: &str) -> io::Result<Vec<String>> {
        let objects = self
            .storage
            .list(Some(&self.prefix.clone().join(folder_name)));
        run(async || {
            objects
                .map_ok(|object| object.location.filename().unwrap_or_default().into())
                .try_collect()
                .await
        })
    }

    fn get(&self, folder_name: &str, name: &str) -> io::Result<Vec<u8>> {
        // `run` blocks this thread until the future has completed.
        run(async || self.download(&self.path(folder_name, name)).await)
    }

    fn put(&self, folder_name: &str, files: Vec<NewFile>) -> io::Result<()> {
        let uploads = files
            .into_iter()
            .map(|NewFile { name, bytes }| self.upload(self.path(folder_name, &name), bytes));
        run(async || {
            stream::iter(uploads)
                .buffer_unordered(MAX_CONCURRENT_REQUESTS)
                .try_collect()
                .await
        })
    }

    fn create(&self, folder_name: &str, name: &str, _: &str, bytes: Vec<u8>) -> io::Result<()> {
        run(async || {
            self.storage
                .put_opts(
                    &self.path(folder_name, name),
                    bytes.into(),
                    PutMode::Create.into(),
                )
                .await
        })
        .map(drop)
    }

    fn remove(&self, folder_name: &str, name: &str) -> io::Result<()> {
        match run(async || self.storage.delete(&self.path(folder_name, name)).await) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }
}
