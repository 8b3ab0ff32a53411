//! Inputs of `type: json`.

use std::io::Write;

use flate2::write::GzEncoder;

use crate::{Folder, PRINT};

const SUM: &str = "- combine: {fields: {n: count, total: {sum: v}}}";

/// Returns an array of the numbers below `count`, in which each item takes three lines.
fn pretty(count: u32) -> String {
    let items =
        Vec::from_iter((0..count).map(|v| format!("{{\n  \"v\": {v}, \"s\": \"]\\\",\"\n}}")));
    format!("[{}]\n", items.join(",\n"))
}

#[test]
fn an_array_gives_a_row_for_each_item() {
    let mut archive = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    archive.write_all(pretty(20_000).as_bytes()).unwrap();
    let folder = Folder::new()
        .with("pretty.json", pretty(20_000))
        .with("line.json", pretty(20_000).replace('\n', ""))
        .with("archive.json.gz", archive.finish().unwrap())
        .with("object.json", "\u{feff}{\n\"v\": 1\n}")
        .with("lines.json", "{\"v\": 2}\n{\"v\": 3}\n")
        .with("empty.json", "[]")
        .job(&[
            "- read: {type: json, path: \"*.json*\", max_record_bytes: 200000}",
            SUM,
            PRINT,
        ]);
    assert_eq!(folder.run(), ["n,total", "60003,599970006"]);
}

#[test]
fn a_bad_item_is_named_by_its_line_and_can_be_set_aside() {
    let input = "[\n{\"v\": 1},\n{\"v\":\n oops},\n{\"v\": 2}\n]";
    let job = |read| {
        Folder::new()
            .with("in.json", input)
            .job(&[read, SUM, PRINT])
    };
    let error = job("- read: {type: json, path: in.json}")
        .run_on(&[])
        .unwrap_err();
    assert!(error.contains("in.json, line 3"), "{error}");
    let folder = job("- read: {type: json, path: in.json, rejects: bad.csv}");
    assert_eq!(folder.run(), ["n,total", "2,3"]);
    let rejects = std::fs::read_to_string(folder.0.path().join("bad.csv")).unwrap();
    assert!(
        rejects.contains("in.json,3,,in the item at byte 12"),
        "{rejects}"
    );
    let error = job("- read: {type: jsonl, path: in.json}")
        .run_on(&[])
        .unwrap_err();
    assert!(error.contains("`type: json`"), "{error}");
}

#[test]
fn a_job_resumes_within_an_array() {
    let whole = pretty(20_000).replace("\"s\"", "\"t\": \"2026-05-01T00:00:00Z\", \"s\"");
    let folder = Folder::new()
        .with("in.json", &whole[..whole.len() - 20])
        .job(&[
            "- read: {type: json, path: in.json, event_time: t, rate: 20000}",
            SUM,
            PRINT,
        ]);
    let options = ["--checkpoint-dir", "state", "--checkpoint-interval", "20ms"];
    let error = folder.run_on(&options).unwrap_err();
    assert!(
        error.contains("line 59998: the file ends before"),
        "{error}"
    );
    folder.write("in.json", whole);
    assert_eq!(
        folder.run_on(&options).unwrap(),
        ["n,total", "20000,199990000"]
    );
}
