//! Benchmarks of asynchronous calls and of file sinks.
//!
//! Each inner module is one benchmark case. Its `panewise` function builds the pipeline, and its
//! `plain` function is the baseline: the same computation by hand, without Panewise. Both process
//! `count` generated events. The two are compared by a checksum (`Digest`) of the hashes of their
//! output rows. A case that writes a file returns no hashes, because its checksum is computed from
//! the file.
//!
//! `row` hashes the fields of a row, and `text` converts a key to such a field. `KEYS` is a
//! Zipf-like distribution of 131,071 keys, and `KEYS.event` generates the event that has a given
//! index.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use panewise::prelude::*;

use crate::digest::{Digest, row, text};
use crate::events::{Event, KEYS};
use crate::source;

/// Returns the path of the file that a case writes.
pub(crate) fn output_path() -> PathBuf {
    std::env::temp_dir().join(format!("panewise-features-{}.txt", std::process::id()))
}

fn create_output() -> BufWriter<File> {
    BufWriter::new(File::create(output_path()).expect("the temporary folder is writable"))
}

/// Makes an asynchronous call for each event, with up to 100 calls in flight. A call does no I/O,
/// and only yields to the Tokio runtime once.
pub(crate) mod async_calls {
    use panewise::futures::{StreamExt, stream};

    use super::*;

    const AT_ONCE: usize = 100;

    async fn call(event: Event) -> u64 {
        tokio::task::yield_now().await;
        row([text(&event.key), event.id])
    }

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        source::all(pipeline, count, KEYS).map_async(Calls::at_once(AT_ONCE), |event| async {
            Ok::<_, BoxError>(call(event).await)
        })
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .expect("a runtime starts");
        let mut hashes = stream::iter(0..count)
            .map(|index| call(KEYS.event(index)))
            .buffered(AT_ONCE);
        runtime.block_on(async {
            while let Some(hash) = hashes.next().await {
                digest.add(hash);
            }
        });
    }
}

/// Writes every event as a row of CSV.
pub(crate) mod csv_sink {
    use super::*;

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        source::all(pipeline, count, KEYS).write(Csv::new(output_path()));
        pipeline.create([])
    }

    pub(crate) fn plain(count: u64, _: &mut Digest) {
        let mut writer = csv::Writer::from_writer(create_output());
        for index in 0..count {
            writer
                .serialize(KEYS.event(index))
                .expect("the disk has room");
        }
    }
}

/// Writes every event as a line of JSON.
pub(crate) mod jsonl_sink {
    use super::*;

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        source::all(pipeline, count, KEYS).write(Jsonl::new(output_path()));
        pipeline.create([])
    }

    pub(crate) fn plain(count: u64, _: &mut Digest) {
        let mut file = create_output();
        for index in 0..count {
            serde_json::to_writer(&mut file, &KEYS.event(index)).expect("the disk has room");
            writeln!(file).expect("the disk has room");
        }
    }
}

/// Writes every event's key as a line of text.
pub(crate) mod text_sink {
    use super::*;

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        source::all(pipeline, count, KEYS)
            .map(|event| event.key)
            .write(Text::new(output_path()));
        pipeline.create([])
    }

    pub(crate) fn plain(count: u64, _: &mut Digest) {
        let mut file = create_output();
        for index in 0..count {
            writeln!(file, "{}", KEYS.event(index).key).expect("the disk has room");
        }
    }
}
