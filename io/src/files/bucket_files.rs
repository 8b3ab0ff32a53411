//! Implements [`Disk`] for an object store, so that sources and sinks handle files there in the
//! same way as local files. `Disk` is the trait for the file operations that a sink needs. A sink
//! writes a hidden file, syncs the file, and renames it to publish it.
//!
//! An object cannot be appended to or renamed. So a file that is being written is a folder of
//! numbered objects, called *chunks*. Renaming the file joins the chunks into one object and then
//! removes them. The joined object appears atomically, and a retried rename finds that the object
//! already exists.

use std::collections::HashMap;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};

use bytes::{Buf, Bytes};
use futures::TryStreamExt;
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};
use panewise_sdk::checkpoint::Disk;
use panewise_sdk::{Error, Result};

use crate::bucket::{PART_BYTES, connect, run, upload};
use crate::files::stored::{FileVersion, Remote, Stored};
use crate::service::lock;

/// The size of a reader's first request. Each further sequential request is twice as large as the
/// one before, up to `PART_BYTES`, the size of one part of a large upload or download.
const FIRST_FETCH_BYTES: u64 = 64 << 10;

/// The memory budget that all files being written share.
const MAX_BUFFERED_BYTES: usize = 64 << 20;

/// A file that is being written.
#[derive(Default)]
struct OpenFile {
    /// How many chunks have been uploaded.
    chunk_count: u64,
    /// The bytes that follow those chunks.
    buffer: Vec<u8>,
}

/// The client for one bucket.
struct Bucket {
    store: Box<dyn ObjectStore>,
    /// The bucket's URL, without a path.
    root: String,
    /// The files that are being written.
    open: Mutex<HashMap<PathBuf, Arc<Mutex<OpenFile>>>>,
}

/// Returns the bucket of a path that is a URL. The result is a `Remote`, which adds the operations
/// that a source needs to those of `Disk`. The process keeps one client for each bucket.
pub(crate) fn of(path: &Path) -> Result<Arc<dyn Remote>> {
    static BUCKETS: LazyLock<Mutex<HashMap<String, Arc<Bucket>>>> = LazyLock::new(Mutex::default);
    let text = path.to_string_lossy();
    // The root is the text before the third slash, such as `s3://bucket`.
    let root = text.splitn(4, '/').take(3).collect::<Vec<_>>().join("/");
    // A question mark may be a wildcard, so only one with `name=value` after it starts a URL query
    // string.
    let has_query = text.split('?').skip(1).any(|rest| {
        rest.split('/')
            .next()
            .is_some_and(|rest| rest.contains('='))
    });
    let url = url::Url::parse(&root)
        .ok()
        .filter(|url| url.password().is_none() && url.query().is_none() && !has_query);
    let url = url.ok_or_else(|| {
        Error::refused(
            "invalid_url",
            "its URL is not valid, or has a password or options",
        )
        .help("write s3://BUCKET/PATH, with the credentials in the environment")
    })?;
    let mut buckets = lock(&BUCKETS);
    if let Some(bucket) = buckets.get(&root) {
        return Ok(bucket.clone());
    }
    let bucket = Bucket {
        store: connect(&url)?.0,
        root: root.clone(),
        open: Mutex::default(),
    };
    Ok(buckets.entry(root).or_insert(bucket.into()).clone())
}

/// Returns the name of a chunk's object. The names sort in the order of the chunks.
fn chunk_name(chunk: u64) -> String {
    format!("{chunk:010}")
}

impl Bucket {
    /// Converts a URL to the key of an object in this bucket.
    fn key(&self, path: &Path) -> io::Result<Key> {
        let within = path.to_str().and_then(|path| path.strip_prefix(&self.root));
        Key::parse(within.ok_or_else(|| io::Error::other("it is in another bucket"))?)
            .map_err(io::Error::other)
    }

    /// Returns the objects under a path, in order of their keys.
    fn objects_under(&self, path: &Path) -> io::Result<Vec<ObjectMeta>> {
        let key = self.key(path)?;
        // `run` blocks this thread until the asynchronous requests have finished.
        let mut objects: Vec<_> = run(async || self.store.list(Some(&key)).try_collect().await)?;
        objects.sort_by(|a: &ObjectMeta, b| a.location.cmp(&b.location));
        Ok(objects)
    }

    /// Returns whether an empty object in a listing is a folder marker: an object such as
    /// `data/2026/`, which web consoles create for a folder. The listing drops the marker's final
    /// slash, so no object has the listed key.
    fn is_folder_marker(&self, key: &Key) -> io::Result<bool> {
        match run(async || self.store.head(key).await) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(true),
            found => found.map(|_| false),
        }
    }

    /// Returns a file's chunks. A file without its first chunk counts as not found: it has been
    /// renamed, and the removal of its chunks was interrupted.
    fn chunks(&self, file: &Path) -> io::Result<Vec<ObjectMeta>> {
        self.sync(file)?;
        let chunks = self.objects_under(file)?;
        match chunks.first() {
            Some(first) if first.location.filename() == Some(&chunk_name(0)) => Ok(chunks),
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }

    /// Uploads the chunks of the file `from` as the object `to`, and then removes the chunks.
    fn join(&self, chunks: Vec<ObjectMeta>, from: &Path, to: &Path) -> io::Result<()> {
        let size = chunks.iter().map(|chunk| chunk.size).sum();
        let mut chunks = chunks.into_iter();
        let to = self.key(to)?;
        let next = async || match chunks.next() {
            Some(chunk) => Ok(Some(
                self.store.get(&chunk.location).await?.bytes().await?.into(),
            )),
            None => Ok(None),
        };
        run(async || upload(&*self.store, &to, size, next).await)?;
        self.remove(from)
    }
}

impl Disk for Bucket {
    fn create_folder(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        let key = self.key(folder)?;
        let listing = run(async || self.store.list_with_delimiter(Some(&key)).await)?;
        let keys = listing
            .objects
            .iter()
            .map(|object| &object.location)
            .chain(&listing.common_prefixes);
        Ok(keys
            .filter_map(|key| key.filename().map(String::from))
            .collect())
    }

    fn create(&self, file: &Path, bytes: &[u8]) -> io::Result<()> {
        lock(&self.open).insert(file.into(), Arc::default());
        self.append(file, bytes)
    }

    fn append(&self, file: &Path, bytes: &[u8]) -> io::Result<()> {
        let open_file = lock(&self.open)
            .get(file)
            .cloned()
            .ok_or(io::ErrorKind::NotFound)?;
        // Each open file may buffer an equal share of the memory budget.
        let share = (MAX_BUFFERED_BYTES / lock(&self.open).len().max(1)).min(PART_BYTES / 2);
        for piece in bytes.chunks(PART_BYTES / 2) {
            lock(&open_file).buffer.extend_from_slice(piece);
            if lock(&open_file).buffer.len() >= share {
                self.sync(file)?;
            }
        }
        Ok(())
    }

    fn open(&self, file: &Path) -> io::Result<Box<dyn Read + Send>> {
        let chunks = self
            .chunks(file)?
            .into_iter()
            .map(|chunk| PathBuf::from(format!("{}/{}", self.root, chunk.location)));
        Ok(Box::new(ChunksReader {
            rest: chunks.collect(),
            current: Box::new(io::empty()),
        }))
    }

    /// Uploads the buffered bytes as the next chunk. The file's lock is held throughout, because
    /// two threads may sync one file: the worker thread that writes it, and the thread that
    /// completes a checkpoint. When either call returns, any upload that the other had begun has
    /// finished.
    fn sync(&self, file: &Path) -> io::Result<()> {
        let Some(open_file) = lock(&self.open).get(file).cloned() else {
            return Ok(());
        };
        let OpenFile {
            chunk_count,
            buffer,
        } = &mut *lock(&open_file);
        if *chunk_count > 0 && buffer.is_empty() {
            return Ok(());
        }
        let key = self.key(file)?.join(chunk_name(*chunk_count));
        let bytes = buffer.clone();
        run(async || self.store.put(&key, bytes.into()).await)?;
        *chunk_count += 1;
        *buffer = Vec::new();
        Ok(())
    }

    fn sync_folder(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    /// Joins the chunks into the object `to`, unless that object exists. Chunks are removed only
    /// after their object exists. So if the object still does not exist after the chunks have been
    /// listed, no concurrent rename has removed a chunk from that list.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let chunks = self.chunks(from)?;
        let key = self.key(to)?;
        match run(async || self.store.head(&key).await) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => self.join(chunks, from, to),
            Err(error) => Err(error),
            Ok(_) => Err(io::ErrorKind::AlreadyExists.into()),
        }
    }

    fn replace(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.join(self.chunks(from)?, from, to)
    }

    fn remove(&self, file: &Path) -> io::Result<()> {
        lock(&self.open).remove(file);
        for chunk in self.objects_under(file)? {
            match run(async || self.store.delete(&chunk.location).await) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                removed => removed?,
            }
        }
        Ok(())
    }
}

impl Remote for Bucket {
    /// Looks up an object. Returns its size and modification time (its `stamp`), and a function
    /// that opens it.
    fn find(self: Arc<Self>, file: &Path) -> io::Result<Stored> {
        let key = self.key(file)?;
        let object = run(async || self.store.head(&key).await)?;
        let stamp = Some(FileVersion::new(
            object.size,
            Some(object.last_modified.into()),
        ));
        let open = move || ObjectReader {
            bucket: Arc::clone(&self),
            object: object.clone(),
            position: 0,
            fetched: Bytes::new(),
            next_fetch_bytes: FIRST_FETCH_BYTES,
        };
        Ok(Stored {
            stamp,
            open: Box::new(move || Ok(Box::new(open()))),
        })
    }

    fn files_under(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for object in self.objects_under(folder)? {
            if object.size > 0 || !self.is_folder_marker(&object.location)? {
                files.push(format!("{}/{}", self.root, object.location).into());
            }
        }
        Ok(files)
    }
}

/// A reader of one version of an object. Reading fails if the object is replaced.
struct ObjectReader {
    bucket: Arc<Bucket>,
    object: ObjectMeta,
    position: u64,
    /// The fetched bytes that follow the position.
    fetched: Bytes,
    next_fetch_bytes: u64,
}

impl Read for ObjectReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.fetched.is_empty() && self.position < self.object.size {
            let length = self
                .next_fetch_bytes
                .max(buffer.len() as u64)
                .min(PART_BYTES as u64);
            let range = Some((self.position..self.object.size.min(self.position + length)).into());
            let options = GetOptions {
                range,
                if_match: self.object.e_tag.clone(),
                ..GetOptions::default()
            };
            self.fetched = run(async || {
                self.bucket
                    .store
                    .get_opts(&self.object.location, options)
                    .await?
                    .bytes()
                    .await
            })?;
            self.next_fetch_bytes = length * 2;
        }
        let count = (&mut self.fetched).reader().read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for ObjectReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::End(offset) => self.object.size.saturating_add_signed(offset),
            SeekFrom::Current(offset) => self.position.saturating_add_signed(offset),
        };
        match position
            .checked_sub(self.position)
            .filter(|&ahead| ahead <= self.fetched.len() as u64)
        {
            Some(ahead) => self.fetched.advance(ahead as usize),
            None => {
                self.fetched = Bytes::new();
                self.next_fetch_bytes = FIRST_FETCH_BYTES;
            }
        }
        self.position = position;
        Ok(self.position)
    }
}

/// A reader of a file's chunks, one after another.
struct ChunksReader {
    /// The URLs of the chunks that have not been opened.
    rest: std::collections::VecDeque<PathBuf>,
    current: Box<dyn Read + Send>,
}

impl Read for ChunksReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.current.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            let Some(next) = self.rest.front() else {
                return Ok(0);
            };
            self.current = crate::files::stored::open(next)?;
            self.rest.pop_front();
        }
    }
}
