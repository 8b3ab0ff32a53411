//! `panewise replay` as a process: the conformance cases on every runner, and what a person sees.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::{Command, Output, Stdio};

use panewise::prelude::*;
use serde_json::{Value, json};

const CASES: &str = "tests/conformance/*.jsonl.*";

fn replay(args: &[&str], input: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_panewise"));
    let mut child = command
        .arg("replay")
        .args(args)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .unwrap();
    child.wait_with_output().unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn place(record: &Value) -> String {
    format!("{} {}", record["key"], record["window"])
}

/// Records by key and window, within which their order is fixed.
fn by_place(records: &Value) -> BTreeMap<String, Vec<&Value>> {
    let mut places = BTreeMap::<_, Vec<_>>::new();
    list(records)
        .iter()
        .for_each(|record| places.entry(place(record)).or_default().push(record));
    places
}

/// What is left when a second grouping's panes are applied in order.
fn net(case: &Value, panes: &Value) -> BTreeMap<String, Value> {
    let then = &case["then"];
    let mode = [&then["mode"], &case["mode"]]
        .into_iter()
        .find_map(Value::as_str)
        .unwrap_or("discarding");
    let mut standing = Vec::<Value>::new();
    for pane in list(panes) {
        let bound = |record: &Value, side: usize| record["window"][side].as_i64();
        let covers = |old: &mut Value| match then["window"].get("sessions") {
            Some(_) => {
                old["key"] == pane["key"]
                    && bound(pane, 0) <= bound(old, 0)
                    && bound(old, 1) <= bound(pane, 1)
            }
            None => place(old) == place(pane),
        };
        let (replaced, mut pane) = (
            Vec::from_iter(standing.extract_if(.., covers)),
            pane.clone(),
        );
        if pane.as_object_mut().unwrap().remove("retraction").is_some() {
            assert_eq!(
                Vec::from_iter(replaced.iter().map(|old| &old["value"])),
                [&pane["value"]],
                "{}",
                case["name"]
            );
            continue;
        }
        assert!(
            mode != "retracting" || replaced.is_empty(),
            "{}",
            case["name"]
        );
        if mode == "discarding" {
            let parts = replaced.iter().chain([&pane]).map(|part| &part["value"]);
            let numbers = parts.flat_map(|part| {
                part.as_array()
                    .map_or(std::slice::from_ref(part), Vec::as_slice)
            });
            let mut numbers = Vec::from_iter(numbers.filter_map(Value::as_i64));
            numbers.sort();
            pane["value"] = match then["aggregate"].as_str() {
                Some("list") => json!(numbers),
                Some("max") => json!(numbers.last()),
                _ => json!(numbers.iter().sum::<i64>()),
            };
        }
        standing.push(pane);
    }
    standing
        .iter()
        .map(|pane| (place(pane), pane["value"].clone()))
        .collect()
}

fn conforms(runner: &str) {
    let pipeline = Pipeline::new();
    let cases = pipeline.read(Jsonl::<Value>::new(CASES)).collect();
    pipeline
        .run(&RunOptions::default().with_parallelism(1))
        .unwrap();
    let cases = cases.take();
    assert_eq!(cases.len(), 1879);

    for parallelism in ["1", "3"] {
        let output = replay(
            &[
                CASES,
                "--json",
                "--runner",
                runner,
                "--parallelism",
                parallelism,
            ],
            "",
        );
        let results: Vec<Value> = serde_json::Deserializer::from_slice(&output.stdout)
            .into_iter()
            .map(Result::unwrap)
            .collect();
        assert_eq!(
            (output.status.code(), results.len()),
            (Some(0), cases.len())
        );
        for (case, result) in cases.iter().zip(&results) {
            let (name, expect) = (&case["name"], &case["expect"]);
            assert_eq!(
                (&result["name"], &result["refused"]),
                (name, &expect["refused"])
            );
            if let Some(rows) = expect.get("net") {
                let expected = list(rows)
                    .iter()
                    .map(|row| (place(row), row["value"].clone()))
                    .collect();
                assert_eq!(net(case, &result["panes"]), expected, "{name}");
            } else if let Some(panes) = expect.get("panes") {
                assert_eq!(by_place(&result["panes"]), by_place(panes), "{name}");
            }
            if let Some(too_late) = expect.get("too_late") {
                assert_eq!(by_place(&result["too_late"]), by_place(too_late), "{name}");
            }
        }
    }
}

#[test]
fn direct_conforms() {
    conforms("direct");
}

#[test]
fn microbatch_conforms() {
    conforms("microbatch");
}

#[test]
fn streaming_conforms() {
    conforms("streaming");
}

#[test]
fn the_manuals_example_prints_the_manuals_table() {
    let page = include_str!("../../docs/replay.md");
    let block = |language: &str| {
        page.split_once(&format!("```{language}\n"))
            .unwrap()
            .1
            .split_once("```")
            .unwrap()
            .0
    };
    let output = replay(&["-"], &block("json").replace('\n', ""));
    assert_eq!(
        String::from_utf8(output.stdout).unwrap().trim_end(),
        block("text").trim_end()
    );
}

#[test]
fn mistakes_are_named_with_their_lines() {
    let cases = [
        r#"{"windw":"global"}"#,
        r#"{"steps":[{"key":"a","value":1}]}"#,
        r#"{"trigger":{"repeat":{"cuont":1}}}"#,
        r#"{"then":{"rekey":7}}"#,
    ];
    let output = replay(&["-"], &cases.join("\n"));
    assert_eq!(output.status.code(), Some(1));
    insta::assert_snapshot!(String::from_utf8(output.stderr).unwrap());

    let output = replay(&[CASES, "--json", "--runner", "nope"], "");
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
}

#[test]
fn a_picture_goes_to_a_file_or_to_standard_output() {
    let case = r#"{"window":{"fixed":{"size":10}},"steps":[{"key":"a","value":3,"time":1},{"watermark":10},{"key":"a","value":7,"time":5}]}"#;
    let printed = String::from_utf8(replay(&["--svg", "-"], case).stdout).unwrap();
    assert!(
        printed.starts_with("<svg")
            && printed.contains(">3 on time<")
            && printed.contains(">7 too late<")
    );

    let path = format!("{}/panes.svg", env!("CARGO_TARGET_TMPDIR"));
    assert!(replay(&["-", "--svg", &path], case).status.success());
    assert_eq!(std::fs::read_to_string(path).unwrap(), printed);
}
