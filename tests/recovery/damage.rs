//! Failures of the job and of its store, and a second copy of it.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use panewise::ErrorKind;
use panewise::prelude::*;

use crate::support::{RUNNERS, SUMS, Site, code, eventually, first, names, points, sums};

fn to_parts(site: &Site) -> impl Fn(PCollection<(char, i64)>) + Copy {
    |points| drop(sums(points).write(Csv::new(site.path("out")).parts()))
}

fn latest(site: &Site, shelf: &str, ending: &str) -> std::path::PathBuf {
    let folder = site.path("state").join(shelf);
    folder.join(
        names(&folder)
            .into_iter()
            .rfind(|name| name.ends_with(ending))
            .unwrap(),
    )
}

#[test]
fn restarts_go_back_to_the_last_checkpoint_until_they_are_used_up() {
    for (runner, restarts) in RUNNERS
        .into_iter()
        .flat_map(|runner| [(runner, 3), (runner, 2)])
    {
        let (mut site, failures) = (Site::new(), Arc::new(AtomicU32::new(0)));
        site.options = site
            .on(runner, 2)
            .options
            .clone()
            .with_restarts(restarts)
            .with_batch_size(10)
            .with_checkpoint_interval(millis(1));
        site.options.checkpoints.restart_delay = millis(1);
        let result = site.run(|pipeline| {
            let numbers = pipeline
                .read(FromIter::repeatable(0..4000_u32))
                .map(move |number| {
                    let due = (failures.load(SeqCst) + 1) * 1000;
                    assert!(
                        number != due || failures.fetch_add(1, SeqCst) > 9,
                        "at {number}"
                    );
                    number
                });
            numbers.clone().write(Text::new(site.path("out")).parts());
            numbers
                .clone()
                .sum_globally()
                .write(Text::new(site.path("sum.txt")));
            numbers.collect()
        });
        if restarts == 2 {
            assert!(
                result.unwrap_err().to_string().contains("at 3000")
                    && !site.path("sum.txt").exists()
            );
            continue;
        }
        let (report, collected) = result.unwrap();
        assert_eq!(
            (
                report.checkpoints.restarts,
                report.read,
                collected.take_sorted()
            ),
            (3, 4000, Vec::from_iter(0..4000))
        );
        assert_eq!(
            (
                site.lines("out").len(),
                fs::read_to_string(site.path("sum.txt")).unwrap()
            ),
            (4000, "7998000\n".into())
        );
        assert_eq!(names(&site.path("")), ["out", "state", "sum.txt"]);
    }
}

#[test]
fn restarts_are_refused_for_an_input_that_cannot_go_back() {
    let mut site = Site::new();
    site.options.checkpoints.restarts = 1;
    assert_eq!(
        code(site.run(|pipeline| pipeline.create([1]).discard())),
        "cannot_restart"
    );
}

#[cfg(unix)]
#[test]
fn a_store_that_cannot_be_listed_or_read_is_no_new_start() {
    let mut site = Site::new();
    site.stop_after(&first(&points(), 4), to_parts(&site))
        .unwrap();
    let (shelf, aside) = (site.path("state/checkpoints"), site.path("aside"));
    fs::rename(&shelf, &aside).unwrap();
    let error = site.finish(&points(), to_parts(&site)).unwrap_err();
    assert!(
        error.to_string().contains(".state has no manifest"),
        "{error}"
    );

    fs::write(&shelf, "not a folder").unwrap();
    let error = site.finish(&points(), to_parts(&site)).unwrap_err();
    assert!(
        site.message(&error)
            .starts_with("cannot list the checkpoints in DIR/state"),
        "{error}"
    );

    std::os::unix::fs::symlink(&aside, site.path("link")).unwrap();
    // With restarts it waits for the store to come back.
    site.options = site.options.with_restarts(1000);
    site.options.checkpoints.restart_delay = millis(1);
    let pipeline = Pipeline::new();
    to_parts(&site)(pipeline.read(points()));
    let job = pipeline.spawn(&site.options).unwrap();
    eventually(|| job.report().checkpoints.restarts > 1);
    fs::rename(site.path("link"), &shelf).unwrap();
    assert_eq!(job.wait().unwrap().checkpoints.resumed_from, Some(2));
    assert_eq!(site.lines("out"), SUMS);
}

#[test]
fn a_damaged_checkpoint_is_named_and_never_passed_over() {
    let harms: [fn(&std::path::Path); 3] = [
        |file| {
            fs::write(
                file,
                Vec::from_iter(
                    fs::read(file)
                        .unwrap()
                        .iter()
                        .enumerate()
                        .map(|(at, byte)| byte ^ u8::from(at == 9)),
                ),
            )
            .unwrap()
        },
        |file| fs::write(file, []).unwrap(),
        |file| fs::remove_file(file).unwrap(),
    ];
    for (harm, (shelf, ending)) in harms.into_iter().flat_map(|harm| {
        [
            (harm, ("checkpoints", ".manifest")),
            (harm, ("state", ".state")),
        ]
    }) {
        let mut site = Site::new();
        site.stop_after(&first(&points(), 3), to_parts(&site))
            .unwrap();
        site.stop_after(&first(&points(), 5), to_parts(&site))
            .unwrap();
        let file = latest(&site, shelf, ending);
        harm(&file);
        let checkpoints = site.inspector().checkpoints().unwrap();
        assert!(
            checkpoints[0].faults.is_empty()
                && checkpoints[1].faults[0].contains(file.to_str().unwrap())
        );
        for _ in 0..2 {
            let error = site.finish(&points(), to_parts(&site)).unwrap_err();
            assert!(
                error.kind() == ErrorKind::Refused("damaged_checkpoint")
                    && error.to_string().contains(file.to_str().unwrap()),
                "{error}"
            );
        }

        // The one before is sound, but output has been committed since.
        site.options = site.options.with_savepoint(&checkpoints[0].manifest);
        assert_eq!(
            code(site.finish(&points(), to_parts(&site))),
            "output_ahead"
        );
        site.options.checkpoints.allow_duplicates = true;
        // The same command goes on working, although the manifest that it names is then pruned.
        site.stop_after(&first(&points(), 5), to_parts(&site))
            .unwrap();
        site.finish(&points(), to_parts(&site)).unwrap();
        assert_eq!(
            site.lines("out"),
            ["a,1", "a,1", "a,12", "b,16", "b,2", "b,2"]
        );
    }
}

#[test]
fn lost_checkpoints_do_not_lead_to_repeated_output() {
    let site = Site::new();
    site.stop_after(&first(&points(), 4), to_parts(&site))
        .unwrap();
    fs::remove_dir_all(site.path("state")).unwrap();
    let error = site.finish(&points(), to_parts(&site)).unwrap_err();
    insta::assert_snapshot!(site.message(&error));
}

#[test]
fn a_second_copy_takes_over_and_the_first_commits_nothing_more() {
    let mut site = Site::new();
    site.options = site.options.with_restarts(5);
    let (older, ()) = site.start(&first(&points(), 4), to_parts(&site)).unwrap();
    let (newer, ()) = site.start(&first(&points(), 5), to_parts(&site)).unwrap();
    older.drain();
    assert_eq!(older.wait().unwrap_err().kind(), ErrorKind::Superseded);
    newer.stop();
    newer.wait().unwrap();
    site.finish(&points(), to_parts(&site)).unwrap();
    assert_eq!(site.lines("out"), SUMS);
    assert!(
        names(&site.path("out"))
            .iter()
            .all(|name| name.starts_with("part-"))
    );
}

#[test]
fn a_copy_that_is_refused_leaves_the_running_one_alone() {
    let site = Site::new();
    site.stop_after(&first(&points(), 3), to_parts(&site))
        .unwrap();
    let (running, ()) = site.start(&points(), to_parts(&site)).unwrap();
    assert_eq!(
        code(site.finish(&points(), |points| points.discard())),
        "orphaned_state"
    );
    let other_keys = |points: PCollection<(char, i64)>| {
        points
            .map(|(_, points)| (7, points))
            .window_into(Window::fixed(mins(5)))
            .sum_per_key()
            .discard()
    };
    assert_eq!(code(site.finish(&points(), other_keys)), "state_mismatch");
    running.drain();
    assert_eq!(
        (running.wait().unwrap().ending, site.lines("out")),
        (Ending::Drained, SUMS.map(String::from).into())
    );
}

#[test]
fn two_jobs_with_their_own_checkpoints_cannot_both_publish_in_one_folder() {
    let (site, other) = (Site::new(), Site::new());
    let (slower, ()) = other.start(&first(&points(), 3), to_parts(&site)).unwrap();
    site.finish(&points(), to_parts(&site)).unwrap();
    slower.drain();
    assert_eq!(
        (code(slower.wait()), site.lines("out")),
        ("output_ahead", SUMS.map(String::from).into())
    );
}

#[test]
fn other_files_beside_the_checkpoints_are_left_alone() {
    let site = Site::new();
    let others =
        ["state/checkpoints/0001-model.pt", "state/state/notes.state"].map(|name| site.path(name));
    others.iter().for_each(|file| {
        fs::create_dir_all(file.parent().unwrap())
            .and_then(|()| fs::write(file, "mine"))
            .unwrap()
    });
    site.finish(&points(), to_parts(&site)).unwrap();
    assert!(others.iter().all(|file| file.exists()));
}

#[test]
fn damage_to_staged_rows_is_not_published() {
    let site = Site::new();
    let build = |points| sums(points).write(Csv::new(site.path("sums.csv")));
    site.stop_after(&first(&points(), 4), build).unwrap();
    let staged = site.path(&names(&site.path(""))[0]);
    fs::write(
        &staged,
        fs::read_to_string(&staged).unwrap().replace(',', ";"),
    )
    .unwrap();
    assert!(
        code(site.finish(&points(), build)) == "staged_output_missing"
            && !site.path("sums.csv").exists()
    );
}
