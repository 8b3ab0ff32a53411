//! Broken jobs, and what is said of each.

use std::ops::Range;

use panewise::prelude::*;
use panewise::runner::{Explain, Finding, Job, Symptom};
use panewise::source::{Chunk, Read, Reader, Source, SourceInfo, SplitRequest, Watermark};

use crate::support::{RUNNERS, message};

/// Partitions that each give a number for every second of a range, a thousand a second, and then
/// fall silent.
pub(crate) struct Partitions(pub(crate) Vec<Range<i64>>);
struct Giving(Range<i64>, Timestamp);

impl Source for Partitions {
    type Item = i64;
    type Split = Range<i64>;

    fn info(&self) -> SourceInfo {
        let mut info = SourceInfo::unbounded(Watermark::Exact);
        info.idle_after = None;
        info
    }

    fn splits(&self, _: SplitRequest) -> panewise::Result<Vec<Range<i64>>> {
        Ok(self.0.clone())
    }

    fn open(&self, split: Range<i64>) -> panewise::Result<Box<dyn Reader<i64, Range<i64>>>> {
        Ok(Box::new(Giving(split, Timestamp::MIN)))
    }
}

impl Reader<i64, Range<i64>> for Giving {
    fn read(&mut self, chunk: &mut Chunk<'_, i64>) -> panewise::Result<Read> {
        if chunk.now() >= self.1 {
            self.1 = chunk.now() + millis(20);
            for second in self.0.by_ref().take(chunk.room().min(20)) {
                chunk.watermark(Timestamp::from_secs(second));
                chunk.push_at(second, Timestamp::from_secs(second));
            }
        }
        Ok(if self.0.is_empty() {
            Read::Pending
        } else {
            Read::PendingUntil(self.1)
        })
    }

    fn rest(&self) -> Range<i64> {
        self.0.clone()
    }
}

pub(crate) const ENDLESS: Range<i64> = 0..1 << 40;

fn seconds(pipeline: &Pipeline) -> PCollection<i64> {
    pipeline.read(Partitions(vec![ENDLESS]))
}

/// The findings of a job on each runner, once one has this symptom and says this. It must then be
/// the job's only problem, apart from the bottleneck that a hot key makes.
fn diagnose(
    symptom: Symptom,
    step: &str,
    text: &str,
    build: impl Fn(&Pipeline),
) -> Vec<Vec<Finding>> {
    let jobs: [Job; 3] = RUNNERS.map(|runner| {
        let pipeline = Pipeline::new();
        build(&pipeline);
        pipeline
            .spawn(
                &RunOptions::default()
                    .with_runner(runner)
                    .with_parallelism(2)
                    .with_batch_size(20)
                    .with_buffer(2),
            )
            .unwrap()
    });
    let is_it = |findings: &[Finding]| {
        let is_effect = |finding: &Finding| {
            (symptom, finding.symptom) == (Symptom::HotKey, Symptom::Bottleneck)
        };
        let problems = Vec::from_iter(
            findings
                .iter()
                .filter(|finding| finding.is_problem && !is_effect(finding)),
        );
        matches!(problems[..], [only] if (only.symptom, &*only.step.name) == (symptom, step) && only.text.contains(text))
    };
    Vec::from_iter(jobs.iter().map(|job| {
        let mut seen =
            std::iter::repeat_with(|| (std::thread::sleep(millis(50)), job.report().findings).1)
                .take(1200);
        seen.find(|findings| is_it(findings))
            .unwrap_or_else(|| panic!("{:#?}", job.report().findings))
    }))
}

#[test]
fn a_silent_partition_holds_the_watermark() {
    let holds = "and holds the watermark at 1970-01-01T00:00:29Z while others have reached";
    let all = diagnose(Symptom::SilentSplit, "read", holds, |pipeline| {
        let windowed = pipeline
            .read(Partitions(vec![ENDLESS, 0..30]))
            .window_into(Window::fixed(mins(1)));
        windowed.key_by(|n| n % 10).sum_per_key().discard();
    });
    for findings in all {
        assert!(
            findings[0].text.starts_with("split 1 has been silent for "),
            "{findings:#?}"
        );
        let next = findings
            .iter()
            .find(|finding| finding.symptom == Symptom::NextWindow)
            .unwrap();
        assert_eq!(
            next.text,
            "its next window waits for the watermark to reach 1970-01-01T00:01:00Z, which is 31s away"
        );
    }
}

#[test]
fn a_slow_sink_is_the_bottleneck() {
    diagnose(
        Symptom::SlowSink,
        "store",
        "of its time writing",
        |pipeline| {
            let sums = seconds(pipeline)
                .window_into(Window::fixed(secs(2)))
                .key_by(|_| 0)
                .sum_per_key();
            sums.for_each(|_| std::thread::sleep(millis(20)))
                .named("store");
        },
    );
}

#[test]
fn a_hot_key_is_found_and_not_named() {
    let all = diagnose(
        Symptom::HotKey,
        "visits",
        "one worker must take all that",
        |pipeline| {
            let users = seconds(pipeline).key_by(|n| {
                if n % 2 == 0 {
                    "robot".into()
                } else {
                    format!("user {}", n % 97)
                }
            });
            let slowly = |(): &mut (), _, _: &mut StateContext<_, ()>| {
                std::thread::sleep(millis(2));
                Ok(())
            };
            users.stateful(slowly).outputs().named("visits").discard();
        },
    );
    for findings in all {
        let hot = findings
            .iter()
            .find(|finding| finding.symptom == Symptom::HotKey)
            .unwrap();
        let share: u32 = hot.text.split([' ', '%']).nth(3).unwrap().parse().unwrap();
        assert!(
            (30..70).contains(&share) && !format!("{findings:?}").contains("robot"),
            "{findings:#?}"
        );
    }
}

#[test]
fn a_session_keeps_growing() {
    let text =
        "since 1970-01-01T00:00:00Z, and cannot close, since its key is never silent for 10s";
    diagnose(Symptom::OpenSession, "visits", text, |pipeline| {
        let users = seconds(pipeline).key_by(|n| if n % 9 == 0 { -1 } else { n / 5 });
        users
            .window_into(Window::sessions(secs(10)))
            .count_per_key()
            .named("visits")
            .discard();
    });
}

#[test]
fn a_timer_holds_the_watermark() {
    diagnose(
        Symptom::HeldWatermark,
        "stateful",
        "a timer has held its watermark at 1970-01-01T00:00:00Z",
        |pipeline| {
            let waits = seconds(pipeline).key_by(|n| n % 10).stateful(
                |is_set: &mut bool, _, cx: &mut StateContext<_, ()>| {
                    if std::mem::replace(is_set, true) {
                        Ok(())
                    } else {
                        cx.set_clock_timer("tomorrow", cx.clock() + days(1))
                    }
                },
            );
            waits
                .on_timer(|_, _, _| Ok(()))
                .outputs()
                .window_into(Window::fixed(mins(1)))
                .count_globally()
                .discard();
        },
    );
}

#[test]
fn a_checkpoint_that_is_stuck_is_found() {
    let (pipeline, folder, (release, released)) = (
        Pipeline::new(),
        tempfile::tempdir().unwrap(),
        std::sync::mpsc::channel::<()>(),
    );
    let released = std::sync::Mutex::new(released);
    seconds(&pipeline).for_each(move |_| _ = released.lock().unwrap().recv());
    let job = pipeline
        .spawn(&RunOptions::default().with_checkpoint_dir(folder.path()))
        .unwrap();
    let mut seen =
        std::iter::repeat_with(|| (std::thread::sleep(millis(50)), job.report().findings).1)
            .take(1200)
            .flatten();
    let found =
        seen.any(|finding| finding.symptom == Symptom::SlowCheckpoint && finding.is_problem);
    drop(release);
    assert!(found);
}

#[test]
fn the_lateness_that_is_advised_keeps_what_it_says() {
    // Every 50th is set back, by up to 200 s.
    let run = |runner: &str, lateness: Duration| {
        let (pipeline, time) = (Pipeline::new(), |&n: &i64| {
            Timestamp::from_secs(n - if n % 50 == 0 { n / 50 } else { 0 })
        });
        let window = Window::fixed(secs(10))
            .allowed_lateness(lateness)
            .too_late(TooLate::Drop)
            .discarding();
        pipeline
            .read(FromIter::new(0..10_000).event_time(time).replay(secs(0)))
            .window_into(window)
            .key_by(|n| n % 7)
            .count_per_key()
            .discard();
        pipeline
            .run(&RunOptions::default().with_runner(runner))
            .unwrap()
    };
    for runner in RUNNERS {
        let report = run(runner, secs(0));
        assert_eq!(
            (report.findings[0].symptom, report.late()),
            (Symptom::LateData, report.dropped())
        );
        assert_eq!(
            report.findings[0].text,
            "189 of 10,000 elements (1.89%) came late, with 189 dropped under an allowed lateness of 0s; an allowed lateness of 1m 31s would have kept 99% of all elements, and 3m 1s would have kept 99.9%"
        );
        let dropped = [85, 91, 175, 181].map(|seconds| run(runner, secs(seconds)).dropped());
        assert!(
            dropped[0] > 100 && dropped[1] <= 100 && dropped[2] > 10 && dropped[3] <= 10,
            "{dropped:?}"
        );
    }
}

#[test]
fn a_plan_is_explained_and_not_run() {
    let pipeline = Pipeline::new();
    let points = seconds(&pipeline).key_by(|n| n % 3);
    let eager = Window::sessions(mins(5))
        .trigger(AtWatermark.early(AtPeriod(mins(1))).late(AtCount(1)))
        .allowed_lateness(hours(1))
        .retracting();
    points
        .clone()
        .window_into(Window::sliding(hours(1), mins(10)))
        .sum_per_key()
        .named("rolling <\"sum\">")
        .for_each(|_| panic!());
    points.window_into(eager).count_per_key().discard();
    let mut options = RunOptions::default().with_parallelism(2);
    let plan = pipeline.plan(&options).unwrap();
    let [text, dot, svg] =
        [Explain::Text, Explain::Dot, Explain::Svg].map(|format| plan.explain(format).unwrap());
    insta::assert_snapshot!(message(&text));
    assert!(
        dot.contains(r#"[label="rolling <\"sum\">\nwindow sliding"#)
            && dot.contains("s2 -> s3 [style=dashed];"),
        "{dot}"
    );
    assert!(
        svg.contains("rolling &lt;") && svg.matches("<path").count() == 7,
        "{svg}"
    );
    assert!(
        !pipeline
            .plan(&options.clone().with_runner("direct"))
            .unwrap()
            .explain(Explain::Text)
            .unwrap()
            .contains("pre-combining")
    );
    options.explain = Some(Explain::Dot);
    assert_eq!(pipeline.run(&options).unwrap().ending, Ending::Explained);
}
