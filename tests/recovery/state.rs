//! What a checkpoint holds comes back, whatever its type and whoever restores it.

use std::collections::BTreeMap;

use panewise::checkpoint::Attempt;
use panewise::prelude::*;
use panewise::source::{Chunk, Read, Reader, Source, SourceInfo, SplitRequest, Watermark};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::support::{RUNNERS, Site, eventually, first, points, sums};

fn stored_bytes(site: &Site) -> u64 {
    site.inspector()
        .checkpoints()
        .unwrap()
        .last()
        .unwrap()
        .steps
        .iter()
        .map(|step| step.bytes)
        .sum()
}

#[test]
fn a_million_one_off_keys_leave_nothing_behind() {
    let (mut site, keys) = (Site::new(), 1_000_000);
    let script = TestStream::new()
        .element(0, at("12:00"))
        .element(keys, at("13:00"))
        .watermark(at("12:30"));
    let build = move |input: PCollection<u32>| {
        let keyed = input.flat_map(move |start| if start == 0 { 0..keys } else { 0..1 });
        keyed
            .window_into(Window::fixed(mins(5)))
            .count_per_element()
            .discard();
    };
    site.on("streaming", 2)
        .stop_after(&first(&script, 2), build)
        .unwrap();
    assert!(stored_bytes(&site) > 10_000_000);
    site.stop_after(&script, build).unwrap();
    assert!(stored_bytes(&site) < 500, "{}", stored_bytes(&site));

    // The older checkpoint goes with the next, and a restore reads only the one key that is left.
    site.stop_after(&script, build).unwrap();
    let files = std::fs::read_dir(site.path("state/state")).unwrap();
    assert!(
        files
            .map(|file| file.unwrap().metadata().unwrap().len())
            .sum::<u64>()
            < 500
    );
    assert_eq!(site.inspector().key_state("0").unwrap()[0].windows.len(), 1);
}

#[test]
fn a_checkpoint_writes_what_has_changed_and_the_log_stays_short() {
    // Fifty windows of each key stay open, and each later element changes one of them.
    let old = (0..50).fold(TestStream::new(), |script, hour| {
        script.element(0..1000, at("00:00") + hours(hour))
    });
    let build = |input: PCollection<std::ops::Range<u32>>| {
        input
            .flat_map(|keys| keys)
            .window_into(Window::fixed(hours(1)))
            .count_per_element()
            .map(|(_, count)| count)
            .collect()
    };
    let mut site = Site::new();
    site.options.batch_size = 64;
    let whole = site
        .on("streaming", 2)
        .stop_after(&old, build)
        .unwrap()
        .0
        .checkpoints
        .latest_bytes;
    let mut script = old;
    for round in 0..6 {
        script = script.element(0..500, at("00:00") + hours(49));
        let (report, _) = site
            .on(RUNNERS[round % 3], 1 + round % 3)
            .stop_after(&script, build)
            .unwrap();
        assert!(
            report.checkpoints.latest_bytes < whole / 20,
            "{} of {whole}",
            report.checkpoints.latest_bytes
        );
    }
    assert!(stored_bytes(&site) < whole * 2);
    let counts = site.finish(&script, build).unwrap().take();
    assert_eq!((counts.len(), counts.iter().sum::<u64>()), (50_000, 53_000));
}

#[test]
fn a_record_for_a_window_that_fired_before_the_restart_is_late_as_in_an_unbroken_run() {
    let script = points()
        .element(('a', 32), at("12:02"))
        .watermark(at("12:09"))
        .element(('b', 64), at("12:03"));
    let build = |points: PCollection<(char, i64)>| {
        let window = Window::fixed(mins(5))
            .allowed_lateness(mins(3))
            .too_late(TooLate::Drop)
            .retracting();
        points
            .window_into(window)
            .sum_per_key()
            .with_panes()
            .map(|pane| format!("{pane:?}"))
            .collect()
    };
    let unbroken = Site::new().finish(&script, build).unwrap().take_sorted();
    assert!(
        unbroken
            .iter()
            .any(|pane| pane.contains("('a', 33)") && pane.contains("Late"))
            && unbroken.len() == 6
    );
    for (runner, cut) in RUNNERS
        .into_iter()
        .flat_map(|runner| [(runner, 4), (runner, 8)])
    {
        let mut site = Site::new();
        let mut panes = site
            .on(runner, 2)
            .stop_after(&first(&script, cut), build)
            .unwrap()
            .1
            .take();
        let (report, rest) = site
            .run(|pipeline| build(pipeline.read(script.clone())))
            .unwrap();
        panes.extend(rest.take());
        panes.sort();
        assert_eq!(
            (panes, report.dropped(), report.read),
            (unbroken.clone(), 1, 7)
        );
    }
}

/// Seven splits, each of the numbers below 300 with one remainder. A run gives those below its
/// limit.
struct Sevenths(u64);
struct Counting(u64, u64);

impl Source for Sevenths {
    type Item = u64;
    type Split = u64;

    fn info(&self) -> SourceInfo {
        SourceInfo::unbounded(Watermark::Exact)
    }

    fn splits(&self, _: SplitRequest) -> panewise::Result<Vec<u64>> {
        Ok((0..7).collect())
    }

    fn open(&self, next: u64) -> panewise::Result<Box<dyn Reader<u64, u64>>> {
        Ok(Box::new(Counting(next, self.0)))
    }
}

impl Reader<u64, u64> for Counting {
    fn read(&mut self, chunk: &mut Chunk<'_, u64>) -> panewise::Result<Read> {
        if self.0 >= self.1 {
            return Ok(if self.1 == 300 {
                Read::Done
            } else {
                Read::Pending
            });
        }
        chunk.push_at(self.0, Timestamp::from_secs(self.0 as i64));
        chunk.watermark(Timestamp::from_secs(self.0 as i64));
        self.0 += 7;
        Ok(Read::More)
    }

    fn rest(&self) -> u64 {
        self.0
    }
}

#[test]
fn every_key_timer_and_split_has_one_owner_at_any_parallelism() {
    let build = |pipeline: &Pipeline, limit| {
        let numbers = pipeline
            .read(Sevenths(limit))
            .map(|number| (number % 37, number));
        let sliding = numbers
            .clone()
            .window_into(Window::sliding(secs(90), secs(30)))
            .sum_per_key();
        let sessions = numbers
            .map(|(key, number)| (key + number / 100 * 50, number))
            .window_into(Window::sessions(secs(40)))
            .sum_per_key();
        sliding
            .flatten_with(sessions)
            .map_with(|sum, info| (info.window, sum))
            .collect()
    };
    let unbroken = Site::new()
        .run(|pipeline| build(pipeline, 300))
        .unwrap()
        .1
        .take_sorted();
    for turn in 0..3 {
        let (mut site, mut results) = (Site::new(), Vec::new());
        for (run, (workers, limit)) in [(2, 70), (2, 130), (5, 220), (1, 300)]
            .into_iter()
            .enumerate()
        {
            let pipeline = Pipeline::new();
            let output = build(&pipeline, limit);
            let job = pipeline
                .spawn(&site.on(RUNNERS[(run + turn) % 3], workers).options)
                .unwrap();
            if limit < 300 {
                eventually(|| job.report().read == limit);
                job.stop();
            }
            assert_eq!(job.wait().unwrap().read, limit);
            results.extend(output.take());
        }
        results.sort();
        assert_eq!(results, unbroken);
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Loose {
    Address(std::net::Ipv4Addr),
    Pair { left: i8, right: Option<Option<u8>> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Awkward {
    any: Option<Value>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    loose: Vec<Loose>,
    #[serde(flatten)]
    rest: BTreeMap<String, Value>,
}

#[test]
fn awkward_types_come_back_from_a_checkpoint() {
    let values = [
        Awkward {
            any: Some(Value::Null),
            loose: Vec::new(),
            rest: [("x".into(), json!([1, -2.5, {"y": null}]))].into(),
        },
        Awkward {
            any: None,
            loose: vec![
                Loose::Address([10, 0, 0, 1].into()),
                Loose::Pair {
                    left: -1,
                    right: Some(None),
                },
            ],
            rest: [].into(),
        },
    ];
    let script = values.iter().fold(TestStream::new(), |script, value| {
        script.element((1, value.clone()), at("12:00"))
    });
    let build = |input: PCollection<(u8, Awkward)>| {
        input
            .window_into(Window::fixed(mins(1)))
            .group_by_key()
            .flat_map(|(_, group)| group)
            .collect()
    };
    let site = Site::new();
    _ = site.stop_after(&script, build).unwrap();
    assert_eq!(site.finish(&script, build).unwrap().take(), values);
}

#[derive(Clone, Serialize, Deserialize)]
struct OneWay {
    #[serde(rename(serialize = "sent", deserialize = "received"))]
    count: u8,
}

#[test]
fn state_that_cannot_be_decoded_fails_the_first_checkpoint() {
    let script = TestStream::new().element((1, OneWay { count: 1 }), at("12:00"));
    for runner in ["microbatch", "streaming"] {
        let mut site = Site::new();
        let stopped = site.on(runner, 2).stop_after(&script, |input| {
            input
                .window_into(Window::fixed(mins(1)))
                .group_by_key()
                .named("kept")
                .discard()
        });
        let message = site.message(&stopped.unwrap_err());
        assert!(
            message.starts_with("step `kept` (HERE)")
                && message.contains("OneWay")
                && message.contains("missing field `received`"),
            "{message}"
        );
    }
}

#[test]
fn a_view_is_restored_with_the_job() {
    let script = points().element(('a', 32), at("12:02"));
    let build = |points: PCollection<(char, i64)>| {
        points
            .window_into(Window::global().trigger(AtCount(1).repeat()).retracting())
            .sum_per_key()
            .view()
    };
    let mut site = Site::new();
    _ = site
        .on("streaming", 3)
        .stop_after(&first(&script, 2), build)
        .unwrap();
    let (_, view) = site
        .on("direct", 2)
        .stop_after(&first(&script, 3), build)
        .unwrap();
    assert_eq!((view.latest(&'a'), view.latest(&'b')), (Some(5), Some(2)));
    let view = site.on("microbatch", 5).finish(&script, build).unwrap();
    assert_eq!(
        (view.get(&'a'), view.latest(&'b')),
        (vec![(Interval::GLOBAL, 45)], Some(18))
    );
    assert_eq!(site.finish(&script, build).unwrap().latest(&'a'), Some(45));
}

/// A sink that never takes a second batch.
#[derive(Clone, Default)]
struct Stuck;

impl panewise::sink::Publish for Stuck {}

impl<T> panewise::sink::Sink<T> for Stuck {
    fn writer(&self, _: &Attempt) -> panewise::Result<Box<dyn panewise::sink::Writer<T>>> {
        Ok(Box::new(Self))
    }
}

impl<T> panewise::sink::Writer<T> for Stuck {
    fn write(&mut self, _: panewise::batch::Batch<T>) -> panewise::Result<()> {
        Ok(())
    }

    fn poll_ready(&mut self, _: &std::task::Waker) -> std::task::Poll<panewise::Result<()>> {
        std::task::Poll::Pending
    }
}

#[test]
fn a_stop_that_cannot_get_its_checkpoint_ends_by_its_deadline_and_says_so() {
    for runner in RUNNERS {
        let mut site = Site::new();
        site.options.checkpoints.stop_timeout = millis(50);
        let (job, _) = site
            .on(runner, 2)
            .start(&points(), |points| sums(points).write(Stuck))
            .unwrap();
        job.stop();
        assert!(
            job.wait()
                .unwrap_err()
                .to_string()
                .contains("before it could finish its last checkpoint")
        );
    }
}

#[test]
fn barriers_pass_queues_of_one_batch_and_an_input_that_is_silent() {
    for runner in RUNNERS {
        let (mut site, pipeline) = (Site::new(), Pipeline::new());
        site.options = site
            .on(runner, 3)
            .options
            .clone()
            .with_buffer(1)
            .with_batch_size(1)
            .with_checkpoint_interval(millis(1));
        let busy = pipeline.read(
            FromIter::new(0_u64..)
                .event_time(|_| Timestamp::EPOCH)
                .replay(secs(0)),
        );
        let silent = pipeline.read(FromStream::new(panewise::futures::stream::pending()));
        let running = Window::global()
            .trigger(AtCount(1).repeat())
            .discarding()
            .timing_dependent();
        let counts = busy
            .clone()
            .map(|number| number % 5)
            .window_into(running.clone())
            .count_per_element()
            .values();
        pipeline
            .flatten([counts, busy, silent])
            .window_into(running)
            .sum_globally()
            .write(Text::new(site.path("out")).parts());
        let job = pipeline.spawn(&site.options).unwrap();
        eventually(|| job.report().checkpoints.count >= 10 && job.report().written > 100);
        job.stop();
        assert_eq!(job.wait().unwrap().written, site.lines("out").len() as u64);
    }
}

#[test]
fn heavy_eviction_brings_a_checkpoint_forward_which_has_every_key() {
    let (mut site, script) = (Site::new(), TestStream::new().element((), at("12:00")));
    let text = |key: u32| format!("{key:>50}").repeat(1000);
    let build = |start: PCollection<()>| {
        let texts = start.flat_map(move |()| (0..800).map(move |key| (key, text(key))));
        let longest = texts.window_into(Window::sessions(mins(1))).max_per_key();
        longest
            .filter(move |(key, found)| *found == Some(text(*key)))
            .keys()
            .collect()
    };
    site.options = site.options.with_memory_limit(1 << 20).with_batch_size(10);
    let (job, _) = site.start(&script, build).unwrap();
    eventually(|| job.report().checkpoints.count > 0);
    job.stop();
    job.wait().unwrap();
    assert_eq!(
        site.finish(&script, build).unwrap().take_sorted(),
        Vec::from_iter(0..800)
    );
}
