//! The totals of a job's report add up, over all of the job's runs.

use std::collections::BTreeSet;
use std::fs;
use std::sync::{Arc, Mutex};

use panewise::batch::Batch;
use panewise::checkpoint::{Attempt, Encoded, Snapshot};
use panewise::prelude::*;
use panewise::runner::Report;
use panewise::sink::{Delivery, Epoch, Publish, Sink, SinkInfo, Writer};
use panewise::source::Reject;

use crate::support::{RUNNERS, Site, first, names};

/// A stand-in for a database that rejects odd numbers when it commits. It holds the numbers that it
/// has been offered, so that a repeated commit has no effect.
#[derive(Clone, Default)]
struct EvenTable(Arc<Mutex<BTreeSet<u32>>>);

struct EvenWriter(Vec<u32>);

impl Sink<u32> for EvenTable {
    fn info(&self) -> SinkInfo {
        let mut info = SinkInfo::default();
        info.delivery = Delivery::Staged;
        info
    }

    fn writer(&self, _: &Attempt) -> panewise::Result<Box<dyn Writer<u32>>> {
        Ok(Box::new(EvenWriter(Vec::new())))
    }
}

impl Writer<u32> for EvenWriter {
    fn write(&mut self, batch: Batch<u32>) -> panewise::Result<()> {
        self.0.extend(batch.values);
        Ok(())
    }

    fn stage(&mut self, snapshot: &mut Snapshot) -> panewise::Result<()> {
        snapshot.commit(&std::mem::take(&mut self.0))
    }
}

impl Publish for EvenTable {
    fn commit(&self, epoch: &Epoch<'_>) -> panewise::Result<()> {
        let mut rejects = Vec::new();
        for number in Encoded::decode_all::<Vec<u32>>(epoch.receipts)?.concat() {
            let is_new = self.0.lock().unwrap().insert(number);
            if is_new && number % 2 == 1 {
                rejects.push(Reject {
                    input: "table".into(),
                    line: None,
                    column: None,
                    cause: "it is odd".into(),
                    record: number.to_string(),
                });
            }
        }
        epoch.attempt.reject(rejects)
    }
}

impl EvenTable {
    fn write(&self, numbers: PCollection<u32>) {
        numbers.write(self.clone()).rejects().for_each(drop);
    }
}

/// Returns a script of the numbers from 0 to 11.
fn numbers() -> TestStream<u32> {
    (0..12).fold(TestStream::new(), |script, number| {
        script.element(number, at("12:00"))
    })
}

fn totals(report: &Report) -> (u64, u64, u64) {
    (report.read, report.written, report.rejected())
}

#[test]
fn records_that_a_commit_rejects_stay_counted_in_later_runs() {
    for runner in RUNNERS {
        let (mut site, table) = (Site::new(), EvenTable::default());
        site.on(runner, 2);
        for (read, rejected) in [(4, 2), (4, 2), (8, 4)] {
            let script = first(&numbers(), read as usize);
            let (report, ()) = site
                .stop_after(&script, |input| table.write(input))
                .unwrap();
            assert_eq!(totals(&report), (read, read - rejected, rejected));
        }
        for ending in [Ending::Completed, Ending::AlreadyFinished] {
            let (report, ()) = site
                .run(|pipeline| table.write(pipeline.read(numbers())))
                .unwrap();
            assert_eq!((report.ending, totals(&report)), (ending, (12, 6, 6)));
        }
    }
}

#[test]
fn a_savepoint_counts_the_records_that_its_own_commit_has_rejected() {
    let (mut site, table) = (Site::new(), EvenTable::default());
    site.options.checkpoints.savepoint_dir = Some(site.text("saved"));
    site.stop_after(&first(&numbers(), 4), |input| table.write(input))
        .unwrap();
    let savepoint = format!("saved/{}", names(&site.path("saved"))[0]);

    let mut other = Site::new();
    other.options.checkpoints.from_savepoint = Some(site.text(&savepoint));
    let (report, ()) = other
        .run(|pipeline| table.write(pipeline.read(numbers())))
        .unwrap();
    assert_eq!(totals(&report), (12, 6, 6));
}

#[test]
fn a_commit_marker_that_a_crash_has_cut_short_does_not_stop_the_job() {
    let (site, table) = (Site::new(), EvenTable::default());
    site.stop_after(&first(&numbers(), 4), |input| table.write(input))
        .unwrap();
    let folder = site.path("state/checkpoints");
    for name in names(&folder) {
        if name.ends_with(".committed") {
            fs::write(folder.join(name), "").unwrap();
        }
    }
    let (report, ()) = site
        .run(|pipeline| table.write(pipeline.read(numbers())))
        .unwrap();
    assert_eq!(report.read, 12);
}

#[test]
fn a_record_that_a_source_rejects_is_read_and_rejected_but_not_written() {
    for runner in RUNNERS {
        let mut site = Site::new();
        site.on(runner, 2);
        fs::write(site.path("in.jsonl"), "1\nbad\n2\nworse\n3\n").unwrap();
        for ending in [Ending::Completed, Ending::AlreadyFinished] {
            let run = site.run(|pipeline| {
                let source = Jsonl::<u32>::new(site.path("in.jsonl"));
                let (numbers, rejects) = pipeline.read_with_rejects(source);
                numbers.write(Jsonl::new(site.path("out")).parts());
                let records = rejects.map(|reject| reject.record);
                records.write(Text::new(site.path("rejects")).parts());
            });
            let (report, ()) = run.unwrap();
            assert_eq!((report.ending, totals(&report)), (ending, (5, 3, 2)));
        }
    }
}
