//! Stopping, draining, and savepoints.

use std::fs;

use panewise::prelude::*;

use crate::support::{RUNNERS, SUMS, Site, code, first, names, points, sums};

fn to_parts(site: &Site) -> impl Fn(PCollection<(char, i64)>) + Copy + use<'_> {
    |points| drop(sums(points).write(Csv::new(site.path("out")).parts().max_bytes(1000)))
}

#[test]
fn a_stop_leaves_windows_open_and_a_drain_fires_them_for_good() {
    for runner in RUNNERS {
        let mut site = Site::new();
        site.on(runner, 2);
        site.stop_after(&first(&points(), 4), to_parts(&site))
            .unwrap();
        assert_eq!(site.lines("out"), ["a,1", "b,2"]);
        let (job, ()) = site.start(&first(&points(), 5), to_parts(&site)).unwrap();
        job.drain();
        assert_eq!(
            (job.wait().unwrap().ending, site.lines("out").join(" ")),
            (Ending::Drained, "a,1 a,12 b,2".into())
        );
        let (report, ()) = site
            .run(|pipeline| to_parts(&site)(pipeline.read(points())))
            .unwrap();
        assert_eq!(
            (report.ending, site.lines("out").len()),
            (Ending::AlreadyFinished, 3)
        );
    }
}

#[test]
fn a_savepoint_stands_alone_and_can_be_moved() {
    let (old, mut new) = (Site::new(), Site::new());
    let (job, ()) = old.start(&first(&points(), 5), to_parts(&old)).unwrap();
    job.savepoint(&old.text("saved")).unwrap();
    assert_eq!(code(job.savepoint(&old.text("saved"))), "invalid_option");
    let control = job.control();
    drop(job);
    assert!(panewise::futures::executor::block_on(control.savepoint(&old.text("late"))).is_err());
    let mut lines = old.lines("out");
    fs::rename(old.path("saved"), new.path("moved")).unwrap();
    drop(old);

    new.options = new
        .on("direct", 5)
        .options
        .clone()
        .with_savepoint(new.path("moved"));
    let before = names(&new.path("moved/checkpoints"));
    // The flag stays in the command, and the second run resumes from the first's checkpoint.
    new.stop_after(&points().watermark(at("13:00")), to_parts(&new))
        .unwrap();
    new.finish(&points().watermark(at("13:00")), to_parts(&new))
        .unwrap();
    lines.extend(new.lines("out"));
    lines.sort();
    assert_eq!(
        (lines, names(&new.path("moved/checkpoints"))),
        (SUMS.map(String::from).into(), before)
    );

    new.options = RunOptions::default().with_checkpoint_dir(new.path("moved"));
    assert_eq!(
        code(new.finish(&points(), |points| sums(points).discard())),
        "invalid_option"
    );
}

#[test]
fn going_back_behind_committed_output_needs_consent() {
    for fresh_checkpoints in [false, true] {
        let mut site = Site::new();
        let (job, ()) = site.start(&first(&points(), 3), to_parts(&site)).unwrap();
        job.savepoint(&site.text("saved")).unwrap();
        drop(job);
        site.stop_after(&first(&points(), 4), to_parts(&site))
            .unwrap();
        site.options = site.options.clone().with_savepoint(site.path("saved"));
        if fresh_checkpoints {
            site.options = site.options.clone().with_checkpoint_dir(site.path("other"));
        }
        assert_eq!(
            code(site.finish(&points(), to_parts(&site))),
            "output_ahead"
        );
        site.options.checkpoints.allow_duplicates = true;
        site.stop_after(&first(&points(), 3), to_parts(&site))
            .unwrap();
        // The consent is not needed again.
        site.options.checkpoints.allow_duplicates = false;
        site.finish(&points(), to_parts(&site)).unwrap();
        assert_eq!(
            site.lines("out"),
            ["a,1", "a,1", "a,12", "b,16", "b,2", "b,2"]
        );
    }
}

#[test]
fn a_savepoint_that_nothing_has_been_written_after_needs_none() {
    let mut site = Site::new();
    site.options.checkpoints.savepoint_dir = Some(site.text("saved"));
    site.stop_after(&first(&points(), 4), to_parts(&site))
        .unwrap();
    site.options = site
        .options
        .clone()
        .with_savepoint(site.path("saved").join(&names(&site.path("saved"))[0]));
    site.finish(&points(), to_parts(&site)).unwrap();
    assert_eq!(site.lines("out"), SUMS);

    site.options = site.options.clone().with_savepoint(site.path("nowhere"));
    assert_eq!(
        code(site.finish(&points(), to_parts(&site))),
        "invalid_option"
    );
}

#[test]
fn another_jobs_checkpoints_are_taken_once_although_that_job_goes_on() {
    let (other, mut site) = (Site::new(), Site::new());
    other
        .stop_after(&first(&points(), 3), to_parts(&other))
        .unwrap();
    site.options = site.options.with_savepoint(other.path("state"));
    site.stop_after(&first(&points(), 3), to_parts(&site))
        .unwrap();
    other
        .stop_after(&first(&points(), 5), to_parts(&other))
        .unwrap();
    site.finish(&points(), to_parts(&site)).unwrap();
    assert_eq!(site.lines("out"), SUMS);
}

#[test]
fn a_savepoint_holds_the_rows_that_wait_for_a_single_file() {
    let (old, mut new) = (Site::new(), Site::new());
    let build = |site: &Site, points| sums(points).write(Csv::new(site.path("sums.csv")));
    let (job, _) = old
        .start(&first(&points(), 4), |points| build(&old, points))
        .unwrap();
    job.savepoint(&new.text("saved")).unwrap();
    drop((job, old));
    new.options = new.options.clone().with_savepoint(new.path("saved"));
    new.finish(&points(), |points| build(&new, points)).unwrap();
    let text = fs::read_to_string(new.path("sums.csv")).unwrap();
    assert!(
        text.lines().count() == 4 && SUMS.iter().all(|row| text.lines().any(|line| line == *row)),
        "{text}"
    );
}

#[test]
fn a_local_runner_does_not_start_over_where_the_job_has_gone_on_under_flink() {
    let (pipeline, folder) = (Pipeline::new(), tempfile::tempdir().unwrap());
    std::fs::create_dir_all(folder.path().join("runs/0f3a/chk-1")).unwrap();
    pipeline.create([1]).discard();
    let error = pipeline
        .run(&RunOptions::default().with_checkpoint_dir(folder.path()))
        .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("resume the job with that cluster's --runner"),
        "{error}"
    );
}
