//! An object store as a [`Disk`], so that files are read, staged and committed there as they are on this machine.
//!
//! An object cannot be appended to or renamed. So a file that is being written is a folder of numbered *chunks*, and renaming it joins
//! those into one object and then removes them. The object appears whole, and a second try finds it there.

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

use super::{PART, run, upload};
use crate::files::stored::{Remote, Stamp, Stored};
use crate::service::lock;

/// The bytes that a reader first fetches. It takes twice as many each time that it reads on.
const FIRST_FETCH: u64 = 64 << 10;

/// The bytes that the files being written share in memory.
const HELD: usize = 64 << 20;

/// How many chunks a file has, and what follows those.
type Unsent = (u64, Vec<u8>);

struct Bucket {
    store: Box<dyn ObjectStore>,
    /// Its URL, without a path.
    root: String,
    /// The files that are being written.
    open: Mutex<HashMap<PathBuf, Arc<Mutex<Unsent>>>>,
}

/// The bucket of a path that is a URL. The process has one client for each.
pub(crate) fn of(path: &Path) -> Result<Arc<dyn Remote>> {
    static BUCKETS: LazyLock<Mutex<HashMap<String, Arc<Bucket>>>> = LazyLock::new(Mutex::default);
    let text = path.to_string_lossy();
    let root = Vec::from_iter(text.splitn(4, '/').take(3)).join("/");
    let is_signed = text.split('?').skip(1).any(|rest| {
        rest.split('/')
            .next()
            .is_some_and(|rest| rest.contains('='))
    });
    let url = url::Url::parse(&root)
        .ok()
        .filter(|url| url.password().is_none() && url.query().is_none() && !is_signed);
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
        store: super::connect(&url)?.0,
        root: root.clone(),
        open: Mutex::default(),
    };
    Ok(buckets.entry(root).or_insert(bucket.into()).clone())
}

fn name(chunk: u64) -> String {
    format!("{chunk:010}")
}

impl Bucket {
    fn key(&self, path: &Path) -> io::Result<Key> {
        let within = path.to_str().and_then(|path| path.strip_prefix(&self.root));
        Key::parse(within.ok_or_else(|| io::Error::other("it is in another bucket"))?)
            .map_err(io::Error::other)
    }

    /// The objects under a path, in order.
    fn under(&self, path: &Path) -> io::Result<Vec<ObjectMeta>> {
        let key = self.key(path)?;
        let mut objects: Vec<_> = run(async || self.store.list(Some(&key)).try_collect().await)?;
        objects.sort_by(|a: &ObjectMeta, b| a.location.cmp(&b.location));
        Ok(objects)
    }

    /// Whether an empty object of a listing is a marker such as `data/2026/`, which consoles make for a folder. The listing
    /// has dropped its slash, so there is no object of the name that is left.
    fn is_folder_marker(&self, key: &Key) -> io::Result<bool> {
        match run(async || self.store.head(key).await) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(true),
            found => found.map(|_| false),
        }
    }

    /// A file's chunks. One that has lost its first has been renamed, and was being removed.
    fn chunks(&self, file: &Path) -> io::Result<Vec<ObjectMeta>> {
        self.sync(file)?;
        Some(self.under(file)?)
            .filter(|chunks| {
                chunks
                    .first()
                    .is_some_and(|first| first.location.filename() == Some(&name(0)))
            })
            .ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    fn join(&self, chunks: Vec<ObjectMeta>, from: &Path, to: &Path) -> io::Result<()> {
        let size = chunks.iter().map(|chunk| chunk.size).sum();
        let (mut chunks, to) = (chunks.into_iter(), self.key(to)?);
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
        let unsent = lock(&self.open)
            .get(file)
            .cloned()
            .ok_or(io::ErrorKind::NotFound)?;
        let share = (HELD / lock(&self.open).len().max(1)).min(PART / 2);
        for piece in bytes.chunks(PART / 2) {
            lock(&unsent).1.extend_from_slice(piece);
            if lock(&unsent).1.len() >= share {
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
        Ok(Box::new(Chunks {
            rest: chunks.collect(),
            current: Box::new(io::empty()),
        }))
    }

    /// The lock is held throughout, so that a chunk which a worker has begun to send is there when the coordinator's call returns.
    fn sync(&self, file: &Path) -> io::Result<()> {
        let Some(unsent) = lock(&self.open).get(file).cloned() else {
            return Ok(());
        };
        let (count, held) = &mut *lock(&unsent);
        if *count > 0 && held.is_empty() {
            return Ok(());
        }
        let (key, bytes) = (self.key(file)?.join(name(*count)), held.clone());
        run(async || self.store.put(&key, bytes.into()).await)?;
        (*count, *held) = (*count + 1, Vec::new());
        Ok(())
    }

    fn sync_folder(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    /// Chunks are removed only once their object exists. So if it does not after they have been listed, that list is whole.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let (chunks, key) = (self.chunks(from)?, self.key(to)?);
        match run(async || self.store.head(&key).await) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => self.join(chunks, from, to),
            found => found.and(Err(io::ErrorKind::AlreadyExists.into())),
        }
    }

    fn replace(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.join(self.chunks(from)?, from, to)
    }

    fn remove(&self, file: &Path) -> io::Result<()> {
        lock(&self.open).remove(file);
        self.under(file)?.iter().try_for_each(|chunk| {
            match run(async || self.store.delete(&chunk.location).await) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                removed => removed,
            }
        })
    }
}

impl Remote for Bucket {
    fn find(self: Arc<Self>, file: &Path) -> io::Result<Stored> {
        let key = self.key(file)?;
        let object = run(async || self.store.head(&key).await)?;
        let stamp = Some(Stamp::new(object.size, Some(object.last_modified.into())));
        let open = move || Object {
            bucket: Arc::clone(&self),
            object: object.clone(),
            position: 0,
            fetched: Bytes::new(),
            fetch: FIRST_FETCH,
        };
        Ok(Stored {
            stamp,
            open: Box::new(move || Ok(Box::new(open()))),
        })
    }

    fn files_under(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for object in self.under(folder)? {
            if object.size > 0 || !self.is_folder_marker(&object.location)? {
                files.push(format!("{}/{}", self.root, object.location).into());
            }
        }
        Ok(files)
    }
}

/// Reads one version of an object, and fails if that is replaced.
struct Object {
    bucket: Arc<Bucket>,
    object: ObjectMeta,
    position: u64,
    /// What follows the position.
    fetched: Bytes,
    fetch: u64,
}

impl Read for Object {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.fetched.is_empty() && self.position < self.object.size {
            let length = self.fetch.max(buffer.len() as u64).min(PART as u64);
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
            self.fetch = length * 2;
        }
        let count = (&mut self.fetched).reader().read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Object {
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
            None => (self.fetched, self.fetch) = (Bytes::new(), FIRST_FETCH),
        }
        self.position = position;
        Ok(self.position)
    }
}

struct Chunks {
    rest: std::collections::VecDeque<PathBuf>,
    current: Box<dyn Read + Send>,
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.current.read(buffer)?;
            let Some(next) = self
                .rest
                .front()
                .filter(|_| count == 0 && !buffer.is_empty())
            else {
                return Ok(count);
            };
            self.current = crate::files::stored::open(next)?;
            self.rest.pop_front();
        }
    }
}
