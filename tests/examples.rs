//! The examples as processes: their output, and how they end. A plain `cargo test` builds them
//! first.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

fn example(name: &str, args: &[&str]) -> Child {
    let path = std::env::current_exe()
        .unwrap()
        .parent()
        .unwrap()
        .with_file_name("examples")
        .join(name);
    let child = Command::new(&path)
        .args(args)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn();
    child.unwrap_or_else(|error| {
        panic!(
            "{}: {error}; run `cargo build --examples` first",
            path.display()
        )
    })
}

/// The exit status, the sorted lines of standard output, and standard error.
fn finish(mut child: Child, input: &str) -> (Option<i32>, Vec<String>, String) {
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    let mut lines: Vec<_> = output.stdout.lines().map(Result::unwrap).collect();
    lines.sort();
    (
        output.status.code(),
        lines,
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn wordcount_reads_standard_input() {
    let (status, lines, _) = finish(example("wordcount", &["-"]), "Groß, groß!\r\nund 2 klein");
    assert_eq!(
        (status, lines.join(" ")),
        (Some(0), "groß,2 klein,1 und,1 word,count".into())
    );
}

#[test]
fn a_bad_row_fails_the_process_with_its_place() {
    let (status, lines, errors) = finish(example("quakes", &["-"]), "\n{\"properties\": 7}\n");
    assert_eq!((status, lines.len()), (Some(1), 0));
    assert!(
        errors.contains("examples/quakes.rs:")
            && errors.contains("standard input, line 2, column 16"),
        "{errors}"
    );
}

#[test]
fn the_readmes_command_shows_every_sort_of_pane() {
    let (status, lines, errors) = finish(example("flights", &["hourly-late", "--panes"]), "");
    assert_eq!(status, Some(0));
    assert!(errors.contains("too-late elements"), "{errors}");
    for sort in [
        ",early,0,false",
        ",on_time,1,false",
        ",late,2,false",
        ",early,0,true",
    ] {
        assert!(lines.iter().any(|line| line.ends_with(sort)), "{sort}");
    }
    let readme = include_str!("../README.md");
    let quoted: Vec<_> = readme
        .lines()
        .filter(|line| line.starts_with("2013-"))
        .collect();
    assert!(
        !quoted.is_empty()
            && quoted
                .iter()
                .all(|quoted| lines.iter().any(|line| line == quoted)),
        "{quoted:#?}"
    );
}

#[test]
fn a_stream_has_the_net_result_of_the_batch() {
    for job in [
        "hourly",
        "rolling",
        "rotations",
        "rotation-sizes",
        "daily-local",
        "weather",
        "airline-names",
        "turnarounds",
    ] {
        let batch = finish(example("flights", &[job]), "");
        assert!(batch.0 == Some(0) && batch.1.len() > 5);
        assert_eq!(
            finish(example("flights", &[job, "--stream"]), ""),
            batch,
            "{job}"
        );
    }
}

#[test]
fn commands_fold_into_balances() {
    let (status, lines, _) = finish(example("balances", &[]), "");
    assert_eq!(status, Some(0));
    insta::assert_snapshot!(lines.join("\n"));
}

#[test]
fn the_game_drops_its_robots_and_finishes_with_the_smallest_buffer() {
    let usual = finish(example("game", &[]), "");
    let counts = |errors: &str| {
        errors
            .split_once("suspect scores")
            .map(|(_, counts)| counts.to_owned())
    };
    assert!(
        usual.0 == Some(0) && usual.2.contains("suspect scores"),
        "{usual:?}"
    );
    insta::assert_snapshot!(usual.1.join("\n"));
    for runner in ["direct", "microbatch", "streaming"] {
        let args = [
            "--buffer=1",
            "--batch-size=8",
            "--parallelism=3",
            "--runner",
            runner,
        ];
        let (status, lines, errors) = finish(example("game", &args), "");
        // On a busy machine, a diagnosis may come before the counts.
        assert_eq!(
            (status, &lines, counts(&errors)),
            (usual.0, &usual.1, counts(&usual.2)),
            "{runner}"
        );
    }
}

#[test]
fn a_reader_that_leaves_early_ends_the_job_quietly() {
    for runner in ["direct", "microbatch", "streaming"] {
        let mut child = example(
            "flights",
            &["rotations", "--stream", "--panes", "--runner", runner],
        );
        assert!(
            BufReader::new(child.stdout.take().unwrap())
                .lines()
                .next()
                .is_some()
        );
        assert_eq!(finish(child, ""), (Some(0), Vec::new(), String::new()));
    }
}

#[cfg(unix)]
#[test]
fn ctrl_c_stops_a_job_that_is_waiting_for_input() {
    for runner in ["direct", "microbatch", "streaming"] {
        let mut child = example(
            "flights",
            &["hourly-late", "--panes", "--input", "-", "--runner", runner],
        );
        let mut input = child.stdin.take().unwrap();
        writeln!(
            input,
            "scheduled,departed,origin,carrier,tailnum,dep_delay,distance"
        )
        .unwrap();
        writeln!(
            input,
            "2013-01-01 10:00,2013-01-01 10:00,JFK,AA,N1,0,1\n2013-01-01 11:00,2013-01-01 11:00,JFK,AA,N1,0,1"
        )
        .unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(
            output
                .nth(1)
                .unwrap()
                .unwrap()
                .ends_with("JFK,1,0,0,early,0,false")
        );

        assert!(
            Command::new("sh")
                .args(["-c", "kill -INT $0", &child.id().to_string()])
                .status()
                .unwrap()
                .success()
        );
        assert_eq!(child.wait().unwrap().code(), Some(130));
        assert_eq!(output.count(), 0);
    }
}

#[test]
fn the_manuals_links_lead_somewhere() {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let anchor = |heading: &str| {
        let kept = heading
            .trim_start_matches('#')
            .trim()
            .chars()
            .filter(|&c| c.is_alphanumeric() || " -_".contains(c));
        String::from_iter(kept).to_lowercase().replace(' ', "-")
    };
    let pages = root
        .join("docs")
        .read_dir()
        .unwrap()
        .map(|page| page.unwrap().path());
    for page in pages
        .filter(|page| page.extension() == Some("md".as_ref()))
        .chain([root.join("README.md")])
    {
        let text = std::fs::read_to_string(&page).unwrap();
        for link in text
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap())
            .filter(|link| !link.contains("://"))
        {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                page.clone()
            } else {
                page.parent().unwrap().join(file)
            };
            let has_section = || {
                let text = std::fs::read_to_string(&target).unwrap();
                text.lines()
                    .any(|line| line.starts_with('#') && anchor(line) == section)
            };
            assert!(
                target.exists() && (section.is_empty() || has_section()),
                "{}: {link}",
                page.display()
            );
        }
    }
}

#[cfg(unix)]
#[test]
fn the_service_resumes_after_sigterm_with_every_vote_that_it_has_accepted() {
    let folder = tempfile::tempdir().unwrap();
    let mut accepted = 0;
    for _ in 0..3 {
        let args = [
            "--listen",
            "127.0.0.1:0",
            "--checkpoint-dir",
            folder.path().to_str().unwrap(),
        ];
        let mut service = example("vote_service", &args);
        let said = BufReader::new(service.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        let address = said.strip_prefix("listening at http://").unwrap();
        let ask = |request: &str| {
            let mut socket = std::net::TcpStream::connect(address)?;
            write!(socket, "{request} HTTP/1.0\r\n\r\n")?;
            std::io::read_to_string(socket)
        };
        assert!(ask("GET /health").unwrap().ends_with("running\n"));
        assert!(
            ask("GET /votes/red")
                .unwrap()
                .ends_with(&format!("\n{accepted}\n"))
        );

        for sent in 0.. {
            if sent == 200 {
                assert!(
                    Command::new("kill")
                        .arg(service.id().to_string())
                        .status()
                        .unwrap()
                        .success()
                );
            }
            if !ask("POST /votes/red").is_ok_and(|answer| answer.contains("202 Accepted")) {
                break;
            }
            accepted += 1;
        }
        assert!(service.wait().unwrap().success());
    }
    assert!(accepted >= 600);
}
