//! `panewise inspect` as a process, on the checkpoint that is kept of the first format.

use std::fs;
use std::process::Command;

const STATE: &str = "../tests/recovery/fixtures/v1/state";

/// The exit status, and all that it printed.
fn inspect(args: &[&str]) -> (Option<i32>, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_panewise"))
        .arg("inspect")
        .args(args)
        .output()
        .unwrap();
    (
        output.status.code(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn it_lists_steps_sizes_watermarks_and_positions() {
    let (status, text) = inspect(&[STATE]);
    assert_eq!(status, Some(0), "{text}");
    insta::assert_snapshot!(text.split("\n\n").last().unwrap());
}

#[test]
fn it_prints_the_state_of_one_key() {
    let (status, text) = inspect(&[STATE, "--key", "blue"]);
    assert_eq!(status, Some(0), "{text}");
    let steps: Vec<serde_json::Value> = serde_json::from_str(&text).unwrap();
    insta::assert_snapshot!(Vec::from_iter(steps.iter().map(ToString::to_string)).join("\n"));

    let (status, text) = inspect(&[STATE, "--key", "green"]);
    assert!(
        status == Some(1) && text.contains("no step holds state for the key green"),
        "{text}"
    );
}

#[test]
fn it_names_a_damaged_file_and_fails() {
    let copy = tempfile::tempdir().unwrap();
    let mut damaged = String::new();
    for folder in ["checkpoints", "state"] {
        fs::create_dir(copy.path().join(folder)).unwrap();
        for file in fs::read_dir(format!("{STATE}/{folder}"))
            .unwrap()
            .map(Result::unwrap)
        {
            let (name, mut bytes) = (
                file.file_name().into_string().unwrap(),
                fs::read(file.path()).unwrap(),
            );
            if folder == "state" && damaged.is_empty() {
                bytes[0] ^= 1;
                damaged.clone_from(&name);
            }
            fs::write(copy.path().join(folder).join(name), bytes).unwrap();
        }
    }
    let (status, text) = inspect(&[copy.path().to_str().unwrap()]);
    assert!(
        status == Some(1) && text.contains("DAMAGED") && text.contains(&damaged),
        "{text}"
    );
}
