//! The `flights` example as a process that is killed and signalled. A plain `cargo test` builds it
//! first.
//!
//! For the long form: `cargo build --profile checked --examples`, and then
//! `KILLS=50 KILLS_INPUT=/path/to/flights.csv cargo test --profile checked --test kills`.
#![cfg(unix)]

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;

fn flights(job: &str, args: &[&str]) -> Command {
    let mut command = Command::new(
        std::env::current_exe()
            .unwrap()
            .parent()
            .unwrap()
            .with_file_name("examples")
            .join("flights"),
    );
    command
        .args([job, "--stream"])
        .args(args)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command.args(
        std::env::var("KILLS_INPUT")
            .iter()
            .flat_map(|input| ["--input", input]),
    );
    command
}

fn durable(job: &str, folder: &TempDir, args: &[&str]) -> Child {
    let places = ["--output", "out", "--checkpoint-dir", "state"];
    flights(job, args)
        .args(places)
        .arg("--checkpoint-interval=40ms")
        .current_dir(folder)
        .spawn()
        .unwrap()
}

fn finish(child: Child) -> (Option<i32>, String) {
    let output = child.wait_with_output().unwrap();
    (
        output.status.code(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

/// The visible files, by name.
fn parts(folder: &Path) -> BTreeMap<String, String> {
    let names = fs::read_dir(folder.join("out"))
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names
        .filter(|name| !name.starts_with('.'))
        .map(|name| {
            (
                name.clone(),
                fs::read_to_string(folder.join("out").join(name)).unwrap(),
            )
        })
        .collect()
}

/// How often each row occurs in some tables, or with `net`, how often each result stands.
fn rows<'a>(tables: impl IntoIterator<Item = &'a String>, net: bool) -> BTreeMap<&'a str, i64> {
    let mut counts = BTreeMap::new();
    for row in tables.into_iter().flat_map(|table| table.lines().skip(1)) {
        let (row, sign) = if net {
            (
                row.rsplitn(4, ',').last().unwrap(),
                if row.ends_with("true") { -1 } else { 1 },
            )
        } else {
            (row, 1)
        };
        *counts.entry(row).or_default() += sign;
    }
    counts.retain(|_, count| *count != 0);
    counts
}

fn unbroken(job: &str) -> String {
    String::from_utf8(flights(job, &["--panes"]).output().unwrap().stdout).unwrap()
}

fn survives_kills(job: &str, net: bool) {
    let kills: u32 = std::env::var("KILLS").map_or(6, |kills| kills.parse().unwrap());
    let (folder, expected, mut random) = (
        TempDir::new().unwrap(),
        unbroken(job),
        SmallRng::seed_from_u64(job.len() as u64),
    );
    // The kills should be spread over the input, and over before it is.
    let input_rows = if std::env::var_os("KILLS_INPUT").is_some() {
        320_000
    } else {
        6000
    };
    let rate = format!("--rate={}", input_rows * 4 / kills);
    let mut seen = BTreeMap::new();
    // On a slow machine it takes more kills before one comes after a commit.
    for kill in 0.. {
        if kill >= kills && !seen.is_empty() {
            break;
        }
        assert!(kill < kills + 100, "no run has committed anything");
        let runner = ["direct", "microbatch", "streaming"]
            .choose(&mut random)
            .unwrap();
        let workers = random.random_range(1..=5).to_string();
        let mut child = durable(
            job,
            &folder,
            &[&rate, "--runner", runner, "--parallelism", &workers],
        );
        sleep(Duration::from_millis(random.random_range(0..450)));
        child.kill().unwrap();
        let (status, errors) = finish(child);
        assert!(matches!(status, None | Some(0)), "{errors}");
        let now = parts(folder.path());
        assert!(seen.iter().all(|(name, text)| now.get(name) == Some(text)));
        seen = now;
    }
    let (status, errors) = finish(durable(job, &folder, &[]));
    let all = parts(folder.path());
    println!(
        "{job}: {kills} kills, {} of {} parts before the last run: {errors}",
        seen.len(),
        all.len()
    );
    assert!(
        status == Some(0) && rows(all.values(), net) == rows([&expected], net),
        "{errors}"
    );
    assert_eq!(
        fs::read_dir(folder.path().join("out")).unwrap().count(),
        all.len()
    );

    let (status, errors) = finish(durable(job, &folder, &[]));
    assert!(
        status == Some(0) && errors.contains("already finished") && parts(folder.path()) == all,
        "{errors}"
    );
}

#[test]
fn hourly_late_commits_the_rows_of_an_unbroken_run() {
    survives_kills("hourly-late", false);
}

#[test]
fn rotations_commits_the_rows_of_an_unbroken_run() {
    survives_kills("rotations", false);
}

#[test]
fn rotation_sizes_commits_the_net_result_of_an_unbroken_run() {
    survives_kills("rotation-sizes", true);
}

fn signal(child: &Child, name: &str) {
    assert!(
        Command::new("sh")
            .args(["-c", "kill -$0 $1", name, &child.id().to_string()])
            .status()
            .unwrap()
            .success()
    );
}

#[test]
fn signals_stop_save_and_drain() {
    let folder = TempDir::new().unwrap();
    let slow = || {
        let mut child = durable(
            "hourly-late",
            &folder,
            &["--rate=200", "--savepoint-dir=saved"],
        );
        let mut lines = BufReader::new(child.stderr.take().unwrap())
            .lines()
            .map(Result::unwrap);
        assert!(lines.any(|line| line.ends_with("writes exactly once")));
        (child, lines)
    };
    for name in ["INT", "TERM"] {
        let (mut child, mut lines) = slow();
        signal(&child, "USR1");
        assert!(
            lines
                .next()
                .unwrap()
                .starts_with("wrote the savepoint saved/savepoint-")
        );
        signal(&child, name);
        assert!(
            lines.last().unwrap().starts_with("stopped at checkpoint")
                && child.wait().unwrap().code() == Some(130)
        );
    }
    assert_eq!(
        fs::read_dir(folder.path().join("saved")).unwrap().count(),
        4
    );

    let (mut child, lines) = slow();
    signal(&child, "USR2");
    assert!(lines.last().unwrap().starts_with("drained") && child.wait().unwrap().success());
    assert!(
        finish(durable("hourly-late", &folder, &[]))
            .1
            .contains("already finished")
    );
}
