//! Resuming each kind of input, and noticing when it has changed.

use std::fs;
use std::io::Write;

use panewise::prelude::*;
use panewise::runner::Report;

use crate::support::{RUNNERS, Site, code, eventually};

#[derive(serde::Deserialize)]
struct Row {
    id: u32,
    note: String,
}

/// Rows that span several blocks, of which every thousandth is bad.
fn table(rows: u32) -> String {
    let rows = (0..rows).map(|id| {
        format!(
            "{};\"line\r\nbreak é\"\r\n",
            if id % 1000 == 999 {
                "x".into()
            } else {
                id.to_string()
            }
        )
    });
    "A title\r\nId;Note\r\n".to_owned() + &String::from_iter(rows)
}

#[test]
fn every_sort_of_file_resumes_in_the_middle_of_a_block_with_each_row_and_reject_once() {
    let text = table(14_000);
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(text.as_bytes()).unwrap();
    let utf16 = "\u{feff}"
        .encode_utf16()
        .chain(text.encode_utf16())
        .flat_map(u16::to_le_bytes)
        .collect();
    let files = [
        ("in.csv", format!("\u{feff}{text}").into_bytes()),
        ("in.csv.gz", gzip.finish().unwrap()),
        ("in.csv", utf16),
    ];
    for (turn, (name, bytes)) in files.into_iter().enumerate() {
        let (mut site, mut ids, mut lines) = (Site::new(), Vec::new(), Vec::new());
        fs::write(site.path(name), bytes).unwrap();
        site.options.batch_size = 100;
        for (run, stop_at) in [Some(1), Some(7000), None].into_iter().enumerate() {
            let pipeline = Pipeline::new();
            let source = Csv::new(site.path(name))
                .event_time(|_: &Row| Timestamp::EPOCH)
                .rate(if stop_at.is_some() { 20_000.0 } else { 1e9 });
            let (rows, rejects) = pipeline.read_with_rejects(source);
            let (rows, rejects) = (
                rows.filter(|row| row.note == "line\r\nbreak é")
                    .map(|row| row.id)
                    .collect(),
                rejects.collect(),
            );
            let job = pipeline
                .spawn(&site.on(RUNNERS[(run + turn) % 3], 1 + run).options)
                .unwrap();
            if let Some(read) = stop_at {
                eventually(|| job.report().read >= read);
                job.stop();
            }
            job.wait().unwrap();
            ids.extend(rows.take());
            lines.extend(
                rejects
                    .take()
                    .into_iter()
                    .map(|reject| reject.line.unwrap()),
            );
        }
        ids.sort();
        assert_eq!(
            ids,
            Vec::from_iter((0..14_000).filter(|id| id % 1000 != 999))
        );
        assert_eq!(
            lines,
            Vec::from_iter((1..=14).map(|thousands| thousands * 2000 + 1))
        );
    }
}

fn count(site: &Site) -> panewise::Result<(Report, Vec<u64>)> {
    let run = site.run(|pipeline| {
        pipeline
            .read(Text::new(site.path("*.txt")))
            .count_globally()
            .collect()
    });
    run.map(|(report, counts)| (report, counts.take()))
}

#[test]
fn a_finished_job_repeats_nothing_and_notices_a_changed_input() {
    let site = Site::new();
    let write = |name, text| fs::write(site.path(name), text).unwrap();
    write("a.txt", "one\ntwo\n");
    write("b.txt", "three\n");
    assert_eq!(count(&site).unwrap().1, [3]);
    let is_finished = || {
        count(&site).is_ok_and(|(report, counts)| {
            report.ending == Ending::AlreadyFinished && counts.is_empty()
        })
    };
    assert!(is_finished());

    for changed in ["one\ntwo\nmore\n", "one\n", "one\nTWO\n"] {
        write("a.txt", changed);
        fs::File::open(site.path("a.txt"))
            .unwrap()
            .set_modified(std::time::UNIX_EPOCH)
            .unwrap();
        assert!(
            site.message(&count(&site).unwrap_err())
                .starts_with("step `read` (HERE): DIR/a.txt: it has changed")
        );
    }
    // A copy with another date is the same input.
    write("a.txt", "one\ntwo\n");
    assert!(is_finished());
    write("c.txt", "");
    assert_eq!(code(count(&site)), "input_changed");
}

#[test]
fn a_bad_record_can_be_corrected_and_the_job_resumed() {
    let mut site = Site::new();
    site.options = site.options.with_checkpoint_interval(millis(1));
    let text = String::from_iter((0..60_000).map(|number| format!("{number}\n")));
    let run = |last: &str| {
        fs::write(site.path("in.jsonl"), format!("{text}{last}\n")).unwrap();
        let source = Jsonl::<u64>::new(site.path("in.jsonl"))
            .event_time(|_| Timestamp::EPOCH)
            .rate(400_000.0);
        site.run(|pipeline| pipeline.read(source).sum_globally().collect())
    };
    assert_eq!(
        run("oops").unwrap_err().kind(),
        panewise::ErrorKind::BadRecord
    );
    assert_eq!(run("60000").unwrap().1.take(), [1_800_030_000]);
}

#[test]
fn an_iterator_must_give_the_same_items_again() {
    let site = Site::new();
    let run = |items: u32| {
        site.run(|pipeline| pipeline.create(0..items).discard())
            .map(|(report, ())| report.ending)
    };
    assert_eq!(
        (run(5).unwrap(), run(5).unwrap()),
        (Ending::Completed, Ending::AlreadyFinished)
    );
    assert_eq!([code(run(4)), code(run(6))], ["input_changed"; 2]);
}

#[test]
fn a_stop_loses_nothing_that_a_live_input_has_handed_over() {
    for runner in RUNNERS {
        let mut site = Site::new();
        let mut run = |items: std::ops::Range<u64>, ends: bool| {
            let (pipeline, (sender, receiver)) = (
                Pipeline::new(),
                panewise::futures::channel::mpsc::unbounded(),
            );
            let total = pipeline
                .read(FromStream::new(receiver))
                .window_into(Window::global().trigger(Never))
                .sum_globally()
                .collect();
            items.for_each(|item| sender.unbounded_send(item).unwrap());
            let job = pipeline.spawn(&site.on(runner, 2).options).unwrap();
            if ends {
                drop(sender)
            } else {
                job.stop()
            }
            job.wait().unwrap();
            total.take()
        };
        assert_eq!(
            (run(0..20_000, false), run(20_000..20_001, true)),
            (vec![], vec![200_010_000])
        );
    }
}

#[test]
fn a_live_input_that_never_pauses_does_not_keep_a_stop_from_its_checkpoint() {
    let (site, pipeline) = (Site::new(), Pipeline::new());
    pipeline
        .read(FromStream::new(panewise::futures::stream::repeat(millis(
            1,
        ))))
        .for_each(std::thread::sleep);
    let job = pipeline
        .spawn(&site.options.clone().with_batch_size(1))
        .unwrap();
    job.stop();
    assert_eq!(job.wait().unwrap().checkpoints.count, 1);
}

#[test]
fn a_file_with_only_a_header_is_the_same_when_it_is_saved_again() {
    let site = Site::new();
    let run = |text, seconds| {
        fs::write(site.path("in.csv"), text).unwrap();
        fs::File::open(site.path("in.csv"))
            .unwrap()
            .set_modified(std::time::UNIX_EPOCH + secs(seconds))
            .unwrap();
        site.run(|pipeline| {
            pipeline
                .read(Csv::<Row>::new(site.path("in.csv")))
                .discard()
        })
        .map(|(report, ())| report.ending)
    };
    assert_eq!(
        (run("id,note\n", 1).unwrap(), run("id,note\n", 2).unwrap()),
        (Ending::Completed, Ending::AlreadyFinished)
    );
    assert_eq!(code(run("id,note\n1,x\n", 3)), "input_changed");
}
