//! Jobs that must not succeed with less than all their output, and advice that a job file can
//! follow.

use std::fs;

use crate::{Folder, PRINT, RUNNERS};

#[test]
fn a_finished_job_that_has_been_edited_is_an_error() {
    let read = "- read: {type: csv, path: in.csv}";
    let run = |folder: &Folder| folder.run_on(&["--checkpoint-dir", "state"]);
    let mut folder = Folder::new().with("in.csv", "n\n1\n2\n").job(&[
        read,
        "- filter: n > 1",
        "- write: {type: csv, path: a.csv}",
    ]);
    run(&folder).unwrap();
    for steps in [
        [read, "- filter: n > 0", "- write: {type: csv, path: a.csv}"],
        [read, "- filter: n > 1", "- write: {type: csv, path: b.csv}"],
    ] {
        folder = folder.job(&steps);
        let error = run(&folder).unwrap_err();
        assert!(
            error.contains("finished") && error.contains("--checkpoint-dir"),
            "{error}"
        );
    }
    run(&folder.job(&[
        "# A comment",
        read,
        "- filter: n > 1",
        "- write:\n    type: csv\n    path: a.csv",
    ]))
    .unwrap();
}

#[cfg(unix)]
#[test]
fn a_folder_that_may_not_be_entered_is_an_error() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    use std::os::unix::process::CommandExt;

    let folder = Folder::new().job(&["- read: {type: csv, path: 'in/*/a.csv'}", PRINT]);
    let path = |name: &str| folder.0.path().join(name);
    let set_mode = |name: &str, mode| {
        fs::set_permissions(path(name), PermissionsExt::from_mode(mode)).unwrap()
    };
    for name in ["in/open", "in/closed"] {
        fs::create_dir_all(path(name)).unwrap();
        fs::write(path(name).join("a.csv"), "n\n1\n").unwrap();
    }
    set_mode("", 0o755);
    set_mode("in/closed", 0);

    // Root may enter any folder, and another user may not reach the program where it was built.
    assert!(
        std::process::Command::new("cp")
            .arg(env!("CARGO_BIN_EXE_panewise"))
            .arg(path("panewise"))
            .status()
            .unwrap()
            .success()
    );
    let mut command = std::process::Command::new(path("panewise"));
    if path("").metadata().unwrap().uid() == 0 {
        command.uid(65_534);
    }
    let output = command
        .args(["run", "job.yaml"])
        .current_dir(path(""))
        .output()
        .unwrap();
    set_mode("in/closed", 0o755);
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.code() == Some(1) && error.contains("in/closed"),
        "{error}"
    );
}

#[test]
fn a_long_record_can_be_allowed_as_the_advice_says() {
    let job = |limit: u32| {
        let read = format!("- read: {{type: csv, path: in.csv, max_record_bytes: {limit}}}");
        Folder::new()
            .with("in.csv", format!("n,text\n1,{}\n", "x".repeat(3_000_000)))
            .job(&[&read, "- select: [n]", PRINT])
    };
    assert!(
        job(1_000_000)
            .run_on(&[])
            .unwrap_err()
            .contains("`max_record_bytes`")
    );
    assert_eq!(job(4_000_000).run_on(&[]).unwrap(), ["n", "1"]);
}

#[cfg(unix)]
#[test]
fn running_out_of_file_descriptors_is_not_taken_for_a_full_disk() {
    let rows = String::from_iter((0..50_000).map(|number| format!("{number}\n")));
    // Standard input needs no further descriptor, so the spill files are the first to lack one.
    let steps = [
        "- read: {type: csv, path: '-'}",
        "- combine: {by: n, fields: {rows: count}}",
        "- write: {type: discard}",
    ];
    let folder = Folder::new()
        .with("in.csv", format!("n\n{rows}"))
        .job(&steps);
    let error_with_limit = |limit: u32| {
        let script = format!(
            "ulimit -n {limit}; exec \"$0\" run job.yaml --parallelism 64 --batch-size 500 --memory-limit 1B"
        );
        let output = std::process::Command::new("sh")
            .args(["-c", &script, env!("CARGO_BIN_EXE_panewise")])
            .current_dir(&folder.0)
            .stdin(std::fs::File::open(folder.0.path().join("in.csv")).unwrap())
            .output()
            .unwrap();
        String::from_utf8(output.stderr).unwrap()
    };
    // Under the lowest limits, the job fails before it spills.
    let error = (8..24)
        .map(error_with_limit)
        .find(|error| error.contains("cannot be spilled"))
        .expect("some limit is too low for the spill files");
    assert!(
        error.contains("Too many open files") && error.contains("ulimit -n"),
        "{error}"
    );
}

#[test]
fn a_window_that_ends_after_the_year_9999_is_written_as_a_time() {
    let steps = [
        "- read: {type: csv, path: in.csv, event_time: at}",
        "- window: {fixed: {size: 1d}}",
        "- combine: {by: [], fields: {rows: count}}",
        "- with_panes",
        "- select: [window_end]",
        PRINT,
    ];
    assert_eq!(
        Folder::new()
            .with("in.csv", "at\n9999-12-31\n")
            .job(&steps)
            .run(),
        ["window_end", "+10000-01-01T00:00:00Z"]
    );
}

#[test]
fn a_row_that_a_write_rejects_is_named_or_set_aside() {
    let job = |options: &str| {
        let write = format!("- write: {{type: csv, path: \"-\"{options}}}");
        Folder::new()
            .with("in.jsonl", "{\"a\":1}\n{\"a\":{\"b\":3}}\n{\"a\":4}\n")
            .job(&[
                "- read: {type: jsonl, path: in.jsonl, mode: stream}",
                // The columns of a computed field follow from the first row.
                "- select: {a: coalesce(a)}",
                &write,
            ])
    };
    assert!(
        job("")
            .run_on(&[])
            .unwrap_err()
            .contains(r#"record: {"a":{"b":3}}"#)
    );
    let folder = job(", rejects: rejects.csv");
    assert_eq!(folder.run(), ["a", "1", "4"]);
    let rejects = fs::read_to_string(folder.0.path().join("rejects.csv")).unwrap();
    assert!(
        rejects.lines().count() == 2 && rejects.contains(r#"{""a"":{""b"":3}}"#),
        "{rejects}"
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_job_does_not_watch_the_file_that_it_prints_to() {
    let steps = [
        "- read: {type: text, path: '*.txt', mode: watch}",
        "- write: {type: text, path: \"-\"}",
    ];
    let folder = Folder::new().with("a.txt", "a\n").job(&steps);
    let printed = folder.0.path().join("out.txt");
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_panewise"));
    command
        .args(["run", "job.yaml"])
        .current_dir(&folder.0)
        .stdout(fs::File::create(&printed).unwrap());
    let mut job = command.spawn().unwrap();
    let has_printed = |line: &str| {
        (0..3000).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(10));
            fs::read_to_string(&printed).unwrap().contains(line)
        })
    };
    let has_read_both = has_printed("a")
        && fs::write(folder.0.path().join("z.txt"), "z\n").is_ok()
        && has_printed("z");
    job.kill().and_then(|()| job.wait()).unwrap();
    assert!(has_read_both);
    assert_eq!(fs::read_to_string(&printed).unwrap(), "a\nz\n");
}

#[test]
fn a_watermark_that_only_a_later_grouping_needs_closes_its_window_in_the_same_step_on_every_runner()
{
    let case = r#"{"name": "two closings", "window": {"fixed": {"size": 100}}, "trigger": {"repeat": {"any": [{"delay": 9}, "watermark"]}},
        "mode": "retracting", "lateness": 10, "closing": "always", "aggregate": "count",
        "then": {"rekey": {"k": "all"}, "window": {"fixed": {"size": 100}}, "lateness": 12, "aggregate": "list"},
        "steps": [{"clock": 1}, {"key": "k", "value": 1, "time": 50}, {"key": "k", "value": 1, "time": 105},
        {"watermark": 110}, {"watermark": 115}, {"key": "k", "value": 1, "time": 120}]}"#;
    let folder = Folder::new().with("case.jsonl", case.replace('\n', ""));
    for runner in RUNNERS {
        let panes = folder
            .panewise(&["replay", "case.jsonl", "--runner", runner])
            .unwrap();
        let (before_the_end, _) = panes.split_once("end of input").unwrap();
        assert!(
            before_the_end.contains("watermark 115") && before_the_end.contains("last"),
            "{runner}: {panes}"
        );
    }
}
