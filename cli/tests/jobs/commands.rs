//! `test`, `schema`, `new` and `completions`, and the manual's job files.

use std::fs;

use serde_json::Value;

use crate::{Folder, PRINT};

#[test]
fn a_test_compares_panes_with_the_stored_ones() {
    let job = include_str!("../../../examples/jobs/hourly-late.yaml");
    let folder = Folder::new().with("job.yaml", job).with(
        "job.test.yaml",
        include_str!("../../../examples/jobs/hourly-late.test.yaml"),
    );
    assert!(
        folder
            .panewise(&["test", "job.yaml"])
            .unwrap_err()
            .contains("there is no transcript job.test.txt yet")
    );
    folder.panewise(&["test", "job.yaml", "--accept"]).unwrap();
    assert_eq!(
        fs::read_to_string(folder.0.path().join("job.test.txt")).unwrap(),
        include_str!("../../../examples/jobs/hourly-late.test.txt")
    );
    folder.panewise(&["test", "job.yaml"]).unwrap();
    let changed = folder.with(
        "job.yaml",
        job.replace("final_values\n", "filter: flights > 0\n  - with_panes\n"),
    );
    insta::assert_snapshot!(changed.panewise(&["test", "job.yaml"]).unwrap_err());
}

#[test]
fn a_test_of_a_batch_takes_several_inputs_and_touches_no_file() {
    let folder = Folder::new().job(&[
        "- {name: prices, read: {type: csv, path: absent.csv}}",
        "- {name: orders, read: {type: jsonl, path: absent.jsonl}}",
        "- write: {type: csv, path: orders.csv}",
        "- join: {with: prices, on: item}",
        "- combine: {by: item, fields: {cost: {sum: count * prices.each}}}",
        PRINT,
        "  name: costs",
    ]);
    let folder = folder.with(
        "job.test.yaml",
        "- {input: orders, row: {item: 007, count: 3}}\n- {input: prices, row: {item: 007, each: 0.10}}",
    );
    insta::assert_snapshot!(folder.panewise(&["test", "job.yaml", "--accept"]).unwrap());
    assert!(!folder.0.path().join("orders.csv").exists());
}

/// The parser lists what it knows when a name is like none.
#[test]
fn the_schema_has_the_names_that_the_parser_knows() {
    let schema: Value =
        serde_json::from_str(&Folder::new().panewise(&["schema"]).unwrap()).unwrap();
    let names = |pointer: &str| {
        Vec::from_iter(
            schema
                .pointer(&format!("/definitions/{pointer}/properties"))
                .unwrap()
                .as_object()
                .unwrap()
                .keys()
                .cloned(),
        )
    };
    let connector = |verb: &str, index: usize| {
        [names(verb), names(&format!("{verb}/allOf/{index}/then"))].concat()
    };
    for (step, mut expected) in [
        ("qqq: 1", names("step")),
        (
            "window: {qqq: 1}",
            [names("window"), vec!["sessions_by".into()]].concat(),
        ),
        (
            "window: {trigger: qqq}",
            [
                names("trigger/anyOf/1"),
                vec!["default".into(), "never".into()],
            ]
            .concat(),
        ),
        ("combine: {qqq: 1}", names("combine")),
        ("combine: {fields: {a: qqq}}", names("aggregate/anyOf/2")),
        ("join: {qqq: 1}", names("join")),
        ("read: {type: csv, qqq: 1}", connector("read", 0)),
        ("read: {type: jsonl, qqq: 1}", connector("read", 1)),
        ("write: {type: csv, qqq: 1}", connector("write", 0)),
        ("write: {type: text, qqq: 1}", connector("write", 2)),
    ] {
        let message = Folder::new()
            .job(&[&format!("- {step}")])
            .panewise(&["check", "job.yaml"])
            .unwrap_err();
        let mut known = Vec::from_iter(
            message
                .trim_end()
                .split_once("; there are ")
                .unwrap()
                .1
                .split(", "),
        );
        expected.retain(|name| name != "type");
        known.sort();
        expected.sort();
        assert_eq!(known, expected, "{step}");
    }
}

#[test]
fn the_manuals_job_files_run() {
    let manual = [
        include_str!("../../../README.md"),
        include_str!("../../../docs/job-files.md"),
    ]
    .join("\n");
    let jobs = Vec::from_iter(
        manual
            .split("```yaml\n")
            .skip(1)
            .filter_map(|rest| rest.split("```").next())
            .filter(|job| job.starts_with("steps:")),
    );
    assert!(jobs.len() >= 3);
    for job in jobs {
        let folder = Folder::new()
            .with(
                "sales.csv",
                "sold_at,shop,price,count\n2026-05-01 12:00,north,2.50,2\n",
            )
            .with("shops.csv", "shop,city\nnorth,Oslo\n");
        let lines = folder
            .with(
                "job.yaml",
                job.replace(
                    "examples/",
                    concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/"),
                ),
            )
            .run();
        let mut shown = manual
            .lines()
            .filter(|line| line.starts_with("2013-") && job.contains("flights"));
        assert!(
            lines.len() > 1 && shown.all(|line| lines.contains(&line.into())),
            "{job}"
        );
    }
}

#[test]
fn a_new_crate_never_replaces_a_folder() {
    let folder = Folder::new();
    folder.panewise(&["new", "demo"]).unwrap();
    assert!(
        fs::read_to_string(folder.0.path().join("demo/Cargo.toml"))
            .unwrap()
            .contains("name = \"demo\"")
    );
    assert!(
        folder
            .panewise(&["new", "demo"])
            .unwrap_err()
            .contains("cannot make demo")
    );
    assert!(
        folder
            .panewise(&["new", "a\"b"])
            .unwrap_err()
            .contains("cannot be the crate's name")
    );
}

#[test]
fn a_shell_can_complete_the_flags() {
    assert!(
        Folder::new()
            .panewise(&["completions", "bash"])
            .unwrap()
            .contains("--checkpoint-dir")
    );
}
