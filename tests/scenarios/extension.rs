//! A third party's runner and window, written with public items alone.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use clap::Parser;
use futures::executor::block_on;
use futures::future::join_all;
use panewise::Error;
use panewise::prelude::*;
use panewise::runner::{Execution, Plan, PlanDescription, Runner};
use panewise::window::{Sliding, WindowFn};
use serde::{Deserialize, Serialize};

use crate::support::{failure, failure_on, output};

static TASKS_RUN: AtomicUsize = AtomicUsize::new(0);

/// Runs every task as a future on one thread.
#[derive(Serialize, Deserialize)]
struct Juggler;

#[typetag::serde(name = "juggler")]
impl Runner for Juggler {
    fn run(&self, execution: Execution) -> panewise::Result<()> {
        let finished = block_on(join_all(execution.into_tasks()?.into_iter().flatten()));
        TASKS_RUN.fetch_add(finished.len(), SeqCst);
        Ok(())
    }

    fn check(&self, plan: &Plan) -> panewise::Result<()> {
        if plan.parallelism() > 3 {
            Err(Error::refused("too_many_balls", "it juggles three at most"))
        } else {
            Ok(())
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Shirker;

#[typetag::serde(name = "shirker")]
impl Runner for Shirker {
    fn run(&self, _: Execution) -> panewise::Result<()> {
        Ok(())
    }
}

/// Sessions that also merge when they merely touch.
#[derive(Debug, Serialize, Deserialize)]
struct Touching {
    gap_secs: u64,
}

#[typetag::serde(name = "touching")]
impl WindowFn for Touching {
    fn assign(&self, time: Timestamp, windows: &mut Vec<Interval>) {
        windows.push(Interval::new(time, time + secs(self.gap_secs)));
    }

    fn is_merging(&self) -> bool {
        true
    }

    fn should_merge(&self, a: Interval, b: Interval) -> bool {
        a.start <= b.end && b.start <= a.end
    }
}

fn touching_sessions(pipeline: &Pipeline) -> PCollection<String> {
    let script = [0, 20, 10, 31]
        .into_iter()
        .fold(TestStream::new(), |script, second| {
            script.element(1, Timestamp::from_secs(second))
        });
    let window = Window::new(Touching { gap_secs: 10 })
        .trigger(AtCount(1).repeat())
        .on_time_pane(Emit::IfNonempty)
        .retracting();
    pipeline
        .read(script)
        .window_into(window)
        .sum_globally()
        .with_panes()
        .map(|pane| {
            let [start, end] =
                [pane.window.start, pane.window.end].map(|time| time.as_millis() / 1000);
            format!(
                "{start}..{end} {}{}",
                if pane.retraction { '-' } else { '+' },
                pane.value
            )
        })
}

const PANES: [&str; 6] = [
    "0..10 +1",
    "0..10 -1",
    "0..30 +3",
    "20..30 +1",
    "20..30 -1",
    "31..41 +1",
];

#[test]
fn a_users_merging_window_retracts_what_it_merges_on_every_runner() {
    assert_eq!(output(touching_sessions), PANES);
}

#[test]
fn a_users_runner_is_chosen_by_the_flag() {
    #[derive(Parser)]
    struct Args {
        #[command(flatten)]
        run: RunOptions,
    }
    let options = Args::parse_from(["job", "--runner", "juggler", "--parallelism", "3"]).run;
    let pipeline = Pipeline::new();
    let panes = touching_sessions(&pipeline).collect();
    pipeline.run(&options).unwrap();
    assert_eq!(panes.take_sorted(), PANES);
    assert_eq!(TASKS_RUN.load(SeqCst), 4);

    assert_eq!(
        failure_on(&options.with_parallelism(4), |_| {}),
        "it juggles three at most"
    );
}

#[test]
fn a_runner_that_skips_its_work_does_not_pass_for_a_success() {
    let message = failure_on(&RunOptions::default().with_runner("shirker"), |pipeline| {
        pipeline.create([1]).discard()
    });
    assert_eq!(message, "the runner returned before every task was done");
}

#[test]
fn a_plans_description_survives_json() {
    let pipeline = Pipeline::new();
    touching_sessions(&pipeline).discard();
    let every_trigger = (AtCount(2).and(AfterDelay(secs(90))).or(Never))
        .then(
            AtPeriod(mins(5))
                .offset(secs(1))
                .repeat()
                .until(AtWatermark),
        )
        .then(AtWatermark.early(AtCount(9)).late(AtCount(1)))
        .then(Trigger::Default);
    let window = Window::new(Sliding {
        size: days(7),
        period: hours(36),
        offset: millis(1),
    })
    .trigger(every_trigger);
    let numbers = pipeline.read(TestStream::<u8>::new());
    numbers
        .window_into(
            window
                .allowed_lateness(hours(1))
                .too_late(TooLate::Drop)
                .accumulating(),
        )
        .count_globally()
        .discard();

    let description = pipeline
        .plan(&RunOptions::default().with_parallelism(2))
        .unwrap()
        .describe();
    let json = serde_json::to_string(&description).unwrap();
    let restored: PlanDescription = serde_json::from_str(&json).unwrap();
    assert_eq!(restored, description);
    assert_ne!(
        serde_json::from_str::<PlanDescription>(&json.replace("\"gap_secs\":10", "\"gap_secs\":9"))
            .unwrap(),
        description
    );

    let strategies = restored
        .pipeline
        .steps
        .iter()
        .filter_map(|step| step.strategy.as_ref());
    insta::assert_snapshot!(String::from_iter(
        strategies.map(|strategy| serde_json::to_string(strategy).unwrap() + "\n")
    ));
}

#[derive(Debug, Serialize, Deserialize)]
struct Everywhere;

#[typetag::serde(name = "everywhere")]
impl WindowFn for Everywhere {
    fn assign(&self, time: Timestamp, windows: &mut Vec<Interval>) {
        windows.extend((1..=100_001).map(|length| Interval::new(time, time + secs(length))));
    }
}

#[test]
fn the_limit_on_windows_holds_for_users_windows_too() {
    let message = failure(|pipeline| {
        pipeline
            .read(TestStream::new().element(1, at("12:00")))
            .window_into(Window::new(Everywhere))
            .sum_globally()
            .discard();
    });
    assert!(
        message.contains("100001 windows\n  help: the limit is 100000"),
        "{message}"
    );
}
