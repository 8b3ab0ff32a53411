//! The kit for connectors: the files pass it, and connectors with the usual faults do not.

use std::sync::{Arc, Mutex};

use panewise::batch::Batch;
use panewise::checkpoint::{Attempt, Encoded, Snapshot};
use panewise::prelude::*;
use panewise::sink::{Delivery, Epoch, Publish, Sink, SinkInfo, Writer};
use panewise::source::{Chunk, Read, Reader, Source, SourceInfo, SplitRequest};
use panewise::testing::{check_sink, check_source};
use tempfile::TempDir;

#[test]
fn files_pass_it() {
    let (folder, numbers) = (TempDir::new().unwrap(), Vec::from_iter(0..200_u32));
    let (parts, pattern) = (folder.path().join("parts"), folder.path().join("parts/**"));
    let read_back = || {
        let pipeline = Pipeline::new();
        let numbers = pipeline.read(Jsonl::<u32>::new(&pattern)).collect();
        pipeline
            .run(&RunOptions::default())
            .map(|_| numbers.take())
            .unwrap()
    };
    check_sink(
        numbers.clone(),
        || {
            Jsonl::new(&parts)
                .parts()
                .folder_by("rest", |number: &u32| number % 3)
                .max_bytes(40)
        },
        read_back,
    );
    check_source(|| Jsonl::<u32>::new(&pattern), &numbers);
    check_source(|| Jsonl::<u32>::new(&pattern).watch(), &numbers);
    let log = folder.path().join("log");
    std::fs::write(
        &log,
        String::from_iter(numbers.iter().map(|number| format!("{number}\n"))),
    )
    .unwrap();
    check_source(|| Jsonl::<u32>::new(&log).follow(), &numbers);
}

/// Its position is always where it began.
struct Forgetful(u32);

impl Source for Forgetful {
    type Item = u32;
    type Split = u32;

    fn info(&self) -> SourceInfo {
        SourceInfo::bounded()
    }

    fn splits(&self, _: SplitRequest) -> panewise::Result<Vec<u32>> {
        Ok(vec![0])
    }

    fn open(&self, next: u32) -> panewise::Result<Box<dyn Reader<u32, u32>>> {
        Ok(Box::new(Self(next)))
    }
}

impl Reader<u32, u32> for Forgetful {
    fn read(&mut self, chunk: &mut Chunk<'_, u32>) -> panewise::Result<Read> {
        chunk.push(self.0);
        self.0 += 1;
        Ok(if self.0 == 200 {
            Read::Done
        } else {
            Read::More
        })
    }

    fn rest(&self) -> u32 {
        0
    }
}

#[test]
#[should_panic = "and should be 1 times"]
fn a_source_without_a_position_fails_it() {
    check_source(|| Forgetful(0), 0..200);
}

/// It commits a receipt as often as it is asked to.
#[derive(Clone, Default)]
struct Obliging(Arc<Mutex<Vec<u32>>>, Vec<u32>);

impl Sink<u32> for Obliging {
    fn info(&self) -> SinkInfo {
        let mut info = SinkInfo::default();
        info.delivery = Delivery::Staged;
        info
    }

    fn writer(&self, _: &Attempt) -> panewise::Result<Box<dyn Writer<u32>>> {
        Ok(Box::new(self.clone()))
    }
}

impl Writer<u32> for Obliging {
    fn write(&mut self, batch: Batch<u32>) -> panewise::Result<()> {
        self.1.extend(batch.values);
        Ok(())
    }

    fn stage(&mut self, snapshot: &mut Snapshot) -> panewise::Result<()> {
        snapshot.commit(&std::mem::take(&mut self.1))
    }
}

impl Publish for Obliging {
    fn commit(&self, epoch: &Epoch<'_>) -> panewise::Result<()> {
        Encoded::decode_all::<Vec<u32>>(epoch.receipts)
            .map(|rows| self.0.lock().unwrap().extend(rows.concat()))
    }
}

#[test]
#[should_panic = "and should be 1 times"]
fn a_sink_that_commits_twice_fails_it() {
    let sink = Obliging::default();
    check_sink(
        Vec::from_iter(0..200),
        || sink.clone(),
        || sink.0.lock().unwrap().clone(),
    );
}
