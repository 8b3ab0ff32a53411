//! What each guarantee makes visible, and when.

use std::sync::{Arc, Mutex};

use panewise::prelude::*;
use panewise::source::{Reader, Source, SourceInfo, SplitRequest};

use crate::support::{RUNNERS, Site, code, endless, eventually, first, points, sums};

#[test]
fn the_weaker_guarantees_publish_without_waiting_for_the_interval() {
    for runner in RUNNERS {
        let mut site = Site::new();
        site.on(runner, 2);
        let (job, _) = site
            .start(&points(), |points| {
                let sums = sums(points);
                sums.clone().write(Csv::new(site.path("exactly")).parts());
                sums.write(Csv::new(site.path("least")).parts())
                    .guarantee(Guarantee::AtLeastOnce)
            })
            .unwrap();
        eventually(|| site.lines("least") == ["a,1", "b,2"]);
        assert!(job.report().checkpoints.count == 0 && site.lines("exactly").is_empty());

        let mut site = Site::new();
        site.options = site
            .on(runner, 2)
            .options
            .clone()
            .with_guarantee(Guarantee::AtMostOnce);
        let (_job, _) = site
            .start(&points(), |points| {
                sums(points).write(Csv::new(site.path("most")).parts())
            })
            .unwrap();
        eventually(|| site.lines("most") == ["a,1", "b,2"]);
    }
}

#[test]
fn a_closure_is_called_at_least_or_at_most_once_across_a_restart() {
    for (guarantee, calls) in [
        (Guarantee::AtLeastOnce, vec![0, 0, 1, 1, 2, 3]),
        (Guarantee::AtMostOnce, vec![0, 1]),
    ] {
        let (mut site, seen) = (Site::new(), Arc::new(Mutex::new(Vec::new())));
        site.options = site
            .on("direct", 1)
            .options
            .clone()
            .with_restarts(1)
            .with_guarantee(guarantee);
        site.options.checkpoints.restart_delay = millis(1);
        let shared = Arc::clone(&seen);
        let note = move |number| {
            let count = shared
                .lock()
                .map(|mut seen| (seen.push(number), seen.len()).1)
                .unwrap();
            assert!(count != 2, "the second call fails");
        };
        site.run(|pipeline| pipeline.read(FromIter::repeatable(0..4)).for_each(note))
            .unwrap();
        seen.lock().unwrap().sort();
        assert_eq!(*seen.lock().unwrap(), calls);
    }
}

#[test]
fn the_job_states_what_its_sources_and_sinks_can_give() {
    let (site, pipeline) = (Site::new(), Pipeline::new());
    let (replayed, live) = (
        pipeline.read(points()),
        pipeline.read(LiveIter::new([('a', 1)])).named("live"),
    );
    replayed.clone().write(Csv::new("a").parts()).named("parts");
    replayed
        .clone()
        .write(Csv::new("a.csv"))
        .named("file")
        .guarantee(Guarantee::AtLeastOnce);
    replayed.clone().write(Csv::stdout()).named("stdout");
    replayed
        .write(Csv::stdout())
        .named("careful stdout")
        .guarantee(Guarantee::AtMostOnce);
    live.clone()
        .write(Csv::new("b").parts())
        .named("live parts");
    live.write(Csv::stdout()).named("live stdout");
    let promises = Vec::from_iter(
        pipeline
            .plan(&site.options)
            .unwrap()
            .promises()
            .iter()
            .map(ToString::to_string),
    );
    insta::assert_snapshot!(site.message(&panewise::Error::failed(promises.join("\n"))));
}

#[test]
fn an_endless_replayable_source_needs_checkpoints_or_a_weaker_guarantee() {
    let mut site = Site::new();
    site.options = RunOptions::default();
    let build = |points| sums(points).write(Csv::new(site.path("out")).parts());
    let pipeline = Pipeline::new();
    build(endless(&pipeline, &points()).0);
    assert_eq!(code(pipeline.run(&site.options)), "needs_checkpoints");

    let mut weaker = Site::new();
    weaker.options = RunOptions::default().with_guarantee(Guarantee::AtLeastOnce);
    weaker.stop_after(&first(&points(), 4), build).unwrap();
    assert_eq!(site.lines("out"), ["a,1", "b,2"]);
}

/// Notes each position that is acknowledged, with how many parts were visible by then.
struct Acknowledged(
    TestStream<(char, i64)>,
    std::path::PathBuf,
    Arc<Mutex<Vec<(usize, usize)>>>,
);

impl Source for Acknowledged {
    type Item = (char, i64);
    type Split = usize;

    fn info(&self) -> SourceInfo {
        self.0.info()
    }

    fn splits(&self, request: SplitRequest) -> panewise::Result<Vec<usize>> {
        self.0.splits(request)
    }

    fn open(&self, played: usize) -> panewise::Result<Box<dyn Reader<(char, i64), usize>>> {
        self.0.open(played)
    }

    fn acknowledge(&self, played: &[usize]) -> panewise::Result<()> {
        let parts = crate::support::names(&self.1)
            .iter()
            .filter(|name| name.starts_with("part-"))
            .count();
        self.2.lock().unwrap().push((played[0], parts));
        Ok(())
    }
}

#[test]
fn a_source_is_acknowledged_after_the_commit() {
    let (site, noted) = (Site::new(), Arc::default());
    let source = Acknowledged(points(), site.path("out"), Arc::clone(&noted));
    site.run(|pipeline| {
        pipeline
            .read(source)
            .write(Csv::new(site.path("out")).parts())
    })
    .unwrap();
    assert_eq!(*noted.lock().unwrap(), [(6, 1)]);
}
