//! A prefix in Amazon S3, Google Cloud Storage or Azure Blob Storage, as a store.

use std::io;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use panewise_io::bucket::{PART, connect, run, upload};
use panewise_sdk::Result;
use url::Url;

use super::store::Store;

const AT_ONCE: usize = 8;

pub(super) struct Bucket {
    store: Box<dyn ObjectStore>,
    prefix: Path,
}

impl Bucket {
    pub(super) fn new(url: &Url) -> Result<Self> {
        connect(url).map(|(store, prefix)| Self { store, prefix })
    }

    fn path(&self, shelf: &str, name: &str) -> Path {
        self.prefix.clone().join(shelf).join(name)
    }

    async fn upload(&self, path: Path, bytes: Vec<u8>) -> object_store::Result<()> {
        let size = bytes.len() as u64;
        let mut whole = Some(bytes);
        upload(&*self.store, &path, size, async || Ok(whole.take())).await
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
        run(async || {
            objects.map_ok(|object| object.location.filename().unwrap_or_default().into()).try_collect().await
        })
    }

    fn get(&self, shelf: &str, name: &str) -> io::Result<Vec<u8>> {
        run(async || self.download(&self.path(shelf, name)).await)
    }

    fn put(&self, shelf: &str, files: Vec<(String, Vec<u8>)>) -> io::Result<()> {
        let uploads = files.into_iter().map(|(name, bytes)| self.upload(self.path(shelf, &name), bytes));
        run(async || stream::iter(uploads).buffer_unordered(AT_ONCE).try_collect().await)
    }

    fn create(&self, shelf: &str, name: &str, _: &str, bytes: Vec<u8>) -> io::Result<()> {
        run(async || self.store.put_opts(&self.path(shelf, name), bytes.into(), PutMode::Create.into()).await)
            .map(drop)
    }

    fn remove(&self, shelf: &str, name: &str) -> io::Result<()> {
        match run(async || self.store.delete(&self.path(shelf, name)).await) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }
}
