//! Checkpoints that earlier releases wrote. Each version of the format has one, which is never
//! rewritten.
//!
//! When the version rises, `NEW_FIXTURE=1 cargo test --test recovery format` writes the next.

use std::path::{Path, PathBuf};

use panewise::prelude::*;
use panewise::runner::FORMAT_VERSION;

use crate::support::{RUNNERS, Site, copy, eventually, first};

fn fixture(version: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/recovery/fixtures/v{version}"))
}

/// The fixtures have played this many steps.
const PLAYED: usize = 9;

fn script() -> TestStream<(String, i64)> {
    let steps = [
        ("red", 3, "12:00"),
        ("red", -4, "12:07"),
        ("blue", 1 << 40, "12:01"),
        ("blue", 6, "12:09"),
    ];
    let script = steps
        .into_iter()
        .fold(TestStream::new(), |script, (team, points, time)| {
            script.element((team.into(), points), at(time))
        });
    script
        .advance_clock(mins(1))
        .watermark(at("12:06"))
        .element(("red".into(), 5), at("12:02"))
        .element(("blue".into(), 7), at("12:10"))
        .advance_clock(secs(10))
        .element(("red".into(), 8), at("12:04"))
        .advance_clock(mins(1))
        .watermark(at("12:11"))
}

fn text(value: impl std::fmt::Debug) -> String {
    format!("{value:?}")
}

/// A state, a bag, a map, and a timer of each kind.
fn marks(points: PCollection<(String, i64)>) -> PCollection<(String, i64, Vec<i64>, usize)> {
    const ALL: Bag<i64> = Bag::named("all");
    const SEEN: StateMap<i64, Timestamp> = StateMap::named("seen");
    let marks = points.stateful(|sum: &mut i64, points, cx| {
        *sum += points;
        ALL.push(cx, &points)?;
        SEEN.insert(cx, &points, &cx.time())?;
        cx.set_clock_timer("soon", cx.clock() + secs(65))?;
        cx.set_timer("later", cx.time() + mins(2))
    });
    let marks = marks.on_timer(|sum, name, cx| {
        let all = ALL.take(cx)?;
        cx.emit((name.into(), *sum, all, SEEN.len(cx)));
        Ok(())
    });
    marks.outputs()
}

/// It has every kind of stored state. Its output is what does not depend on timing.
fn job(site: &Site, points: PCollection<(String, i64)>) -> panewise::sink::View<String, String> {
    let late = |window: Window| window.allowed_lateness(mins(30)).too_late(TooLate::Fail);
    let eager = late(Window::sessions(mins(4)))
        .trigger(AtWatermark.early(AtPeriod(mins(1))).late(AtCount(1)))
        .retracting();
    let sessions = points
        .clone()
        .window_into(eager)
        .sum_per_key()
        .named("sessions");
    let best = sessions
        .clone()
        .window_into(Window::global())
        .max_per_key()
        .named("best");
    let sliding = points
        .clone()
        .window_into(late(Window::sliding(mins(10), mins(5))).accumulating());
    let stats = sliding
        .aggregate_per_key(|a| {
            (
                a.count(),
                a.mean(|&points| points as f64),
                a.min(|&points| points),
            )
        })
        .named("stats");
    let alone = points.clone().window_into(late(Window::global()));
    let (pairs, marks) = (
        alone
            .clone()
            .join(alone.clone())
            .within(mins(2), mins(3))
            .full_outer(),
        marks(alone.clone()),
    );
    let rising =
        Pattern::begin("low", |&points| points < 6).followed_by("high", |&points| points > 4);
    let found = alone.clone().find(rising.within(hours(1)));
    let tens = alone.clone().window_into(Window::fixed(mins(10)));
    let beside = tens
        .clone()
        .map_with_side(tens.values().as_list(), |points, all| (points, all.len()));
    let others = [
        pairs.map(text),
        marks.map(text),
        found.map(text),
        beside.map(text),
    ];
    points
        .pipeline()
        .flatten(others)
        .write(Text::new(site.path("others.txt")))
        .named("others file");
    let groups = points
        .window_into(Window::fixed(hours(1)))
        .group_by_key()
        .named("groups")
        .map_values(|group| group.into_vec());

    sessions
        .with_panes()
        .write(Jsonl::new(site.path("out")).parts().max_age(hours(1)))
        .named("parts");
    stats
        .with_panes()
        .write(Jsonl::new(site.path("stats.jsonl")))
        .named("file");
    groups
        .write(Jsonl::new(site.path("groups.jsonl")))
        .named("groups file");
    best.map_values(|best| format!("{best:?}")).view()
}

fn outcome(site: &Site) -> Vec<String> {
    let view = site.finish(&script(), |points| job(site, points)).unwrap();
    let files = ["stats.jsonl", "groups.jsonl", "others.txt"]
        .map(|name| std::fs::read_to_string(site.path(name)).unwrap());
    let mut lines = Vec::from_iter(
        files
            .concat()
            .lines()
            .map(String::from)
            .chain(site.lines("out")),
    );
    lines.extend(view.snapshot().iter().map(|row| format!("{row:?}")));
    lines.sort();
    lines
}

/// Leaves the folder as a crash would, with its parts open.
fn write_fixture() {
    let mut site = Site::new();
    site.on("streaming", 2);
    _ = site
        .stop_after(&first(&script(), 4), |points| job(&site, points))
        .unwrap();
    site.options = site.options.clone().with_checkpoint_interval(secs(1));
    let (running, _) = site
        .start(&first(&script(), PLAYED), |points| job(&site, points))
        .unwrap();
    eventually(|| running.report().checkpoints.count > 0);
    std::thread::sleep(millis(200));
    copy(&site.path(""), &fixture(FORMAT_VERSION));
}

#[test]
fn every_stored_version_resumes_to_the_result_of_an_unbroken_run() {
    if std::env::var_os("NEW_FIXTURE").is_some() && !fixture(FORMAT_VERSION).exists() {
        write_fixture();
    }
    let unbroken = outcome(&Site::new());
    assert!(unbroken.len() > 20);
    for (version, (workers, runner)) in (1..=FORMAT_VERSION)
        .flat_map(|version| (1..).zip(RUNNERS).map(move |setup| (version, setup)))
    {
        let mut site = Site::new();
        copy(&fixture(version), &site.path(""));
        let latest = site.inspector().checkpoints().unwrap().pop().unwrap();
        assert_eq!(
            (latest.faults.len(), &latest.steps[0].positions[0]["rest"]),
            (0, &PLAYED.into())
        );
        assert_eq!(
            outcome(site.on(runner, workers)),
            unbroken,
            "version {version} on {runner}"
        );
    }
}
