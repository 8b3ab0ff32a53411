//! Jobs that process the files which have appeared since their last run, and then exit.

use crate::{Folder, RUNNERS};

const STATE: [&str; 2] = ["--checkpoint-dir", "state"];

#[test]
fn each_run_processes_the_new_files_and_lines() {
    let folder = Folder::new().with("in/_SUCCESS", "marker\n").job(&[
        "- read: {type: text, path: in/*, mode: new_files}",
        "- write: {type: text, path: out, parts: true}",
    ]);
    let error = folder.run_on(&[]).unwrap_err();
    assert!(error.contains("--checkpoint-dir to every run"), "{error}");
    let mut runners = RUNNERS.into_iter().cycle();
    let mut run = || {
        let runner = ["--runner", runners.next().unwrap()];
        folder.run_on(&[STATE, runner].concat()).unwrap();
        folder.lines_under("out").join(" ").replace("part: ", "")
    };
    assert_eq!(run(), "");
    folder.write("in/a", "1\n2");
    assert_eq!(run(), "1");
    folder.write("in/a", "1\n22\n");
    folder.write("in/b", "3\n");
    assert_eq!(run(), "1 22 3");
    std::fs::remove_file(folder.0.path().join("in/a")).unwrap();
    assert_eq!(run(), "1 22 3");
}

#[test]
fn whole_files_and_arrays_need_no_last_line_break() {
    let folder = Folder::new()
        .with("in/a.txt", "1")
        .with("in/a.json", r#"[{"v": 2}, {"v": 3}]"#)
        .job(&[
            "- read: {type: text, path: in/*.txt, mode: new_whole_files}",
            "- write: {type: text, path: out/text, parts: true}",
            "- read: {type: json, path: in/*.json, mode: new_files}",
            "- write: {type: text, path: out/json, parts: true}",
        ]);
    for _ in 0..2 {
        folder.run_on(&STATE).unwrap();
        assert_eq!(
            folder.lines_under("out"),
            ["json/part: 2", "json/part: 3", "text/part: 1"]
        );
    }
}

#[test]
fn a_single_output_file_is_refused() {
    let folder = Folder::new().with("in/a", "1\n").job(&[
        "- read: {type: text, path: in/*, mode: new_files}",
        "- write: {type: text, path: out.txt}",
    ]);
    assert!(folder.run_on(&STATE).unwrap_err().contains("`parts: true`"));
}

#[test]
fn a_window_stays_open_between_runs_and_its_file_has_its_late_panes() {
    const FIRST_HOUR: &str = "20260501T000000Z-20260501T010000Z";
    for runner in RUNNERS {
        let folder = Folder::new().job(&[
            "- read: {type: csv, path: in/*, mode: new_files, event_time: t, watermark_lag: 0s}",
            "- window: {fixed: {size: 1h}, lateness: 30m, mode: accumulating, too_late: drop}",
            "- {name: rows, select: [n]}",
            "- write: {type: text, path: rows, per_window: true}",
            "- combine: {fields: {total: {sum: n}}}",
            "- select: [total]",
            "- write: {type: csv, path: totals, per_window: true}",
        ]);
        let run = |name: &str, rows: &[(&str, u32)]| {
            let lines = rows
                .iter()
                .map(|(time, n)| format!("2026-05-01T{time}:00Z,{n}\n"));
            folder.write(name, format!("t,n\n{}", String::from_iter(lines)));
            folder
                .run_on(&[STATE, ["--runner", runner]].concat())
                .unwrap();
            ["totals", "rows"]
                .map(|output| folder.lines_under(output).join(" ").replace(FIRST_HOUR, ""))
        };
        assert_eq!(run("in/a", &[("00:10", 1), ("00:20", 2)]), ["", ""]);
        assert_eq!(run("in/b", &[("00:30", 4), ("01:10", 100)]), ["", ""]);
        let totals = ".csv: 15 .csv: 7 .csv: total";
        let rows = ".txt: 1 .txt: 2 .txt: 4 .txt: 8";
        assert_eq!(run("in/c", &[("00:40", 8), ("01:40", 100)]), [totals, rows]);
        // The grouping drops a row that is too late, and the ungrouped output keeps it apart.
        assert_eq!(
            run("in/d", &[("00:50", 16)]),
            [totals, &format!("-part: 16 {rows}")]
        );
    }
}

#[test]
fn a_run_waits_for_the_table_of_a_lookup() {
    let table = String::from_iter((0..50_000).rev().map(|k| format!("{k},shop {k}\n")));
    for runner in RUNNERS {
        let folder = Folder::new()
            .with("shops.csv", format!("k,name\n{table}"))
            .with("in/a", "k\n0\n")
            .job(&[
                "- {name: shop, read: {type: csv, path: shops.csv}}",
                "- read: {type: csv, path: in/*, mode: new_files}",
                "- join: {with: shop, on: k, rule: latest}",
                "- select: [shop.name]",
                "- write: {type: text, path: out, parts: true}",
            ]);
        let options = [STATE, ["--runner", runner]].concat();
        folder.run_on(&options).unwrap();
        assert_eq!(folder.lines_under("out"), ["part: shop 0"]);
        folder.write("in/b", "k\n1\n");
        folder.run_on(&options).unwrap();
        assert_eq!(folder.lines_under("out"), ["part: shop 0", "part: shop 1"]);
    }
}

#[test]
fn new_lines_reads_the_rotations_since_the_last_run() {
    let folder = Folder::new().with("app.log", "1\n").job(&[
        "- read: {type: text, path: app.log, mode: new_lines}",
        "- write: {type: text, path: out, parts: true}",
    ]);
    folder.run_on(&STATE).unwrap();
    let path = |name| folder.0.path().join(name);
    for (rotated, line) in [("app.log.2", "2\n"), ("app.log.1", "3\n")] {
        std::fs::rename(path("app.log"), path(rotated)).unwrap();
        folder.write("app.log", line);
    }
    folder.run_on(&STATE).unwrap();
    assert_eq!(folder.lines_under("out"), ["part: 1", "part: 2", "part: 3"]);
}

#[test]
fn new_lines_reads_the_rotations_in_the_old_dir() {
    let folder = Folder::new().with("app.log", "1\n").job(&[
        "- read: {type: text, path: app.log, mode: new_lines, old_dir: far/away}",
        "- write: {type: text, path: out, parts: true}",
    ]);
    folder.run_on(&STATE).unwrap();
    let path = |name| folder.0.path().join(name);
    std::fs::create_dir_all(path("far/away")).unwrap();
    folder.write("app.log", "1\n2\n");
    std::fs::rename(path("app.log"), path("far/away/app.log.1")).unwrap();
    folder.write("app.log", "3\n");
    folder.run_on(&STATE).unwrap();
    assert_eq!(folder.lines_under("out"), ["part: 1", "part: 2", "part: 3"]);
}
