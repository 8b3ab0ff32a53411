//! Jobs on the cluster that `runners/flink-host/cluster` starts.
//!
//! `NEW_FIXTURE=1` has the test of a stored savepoint write the one for the current format.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use panewise::runner::FORMAT_VERSION;
use serde_json::Value;

use crate::support::*;

const URL: &str = "http://127.0.0.1:18181";
const FLINK: [&str; 3] = ["--runner=flink", "--flink-url", URL];

fn cluster(args: &[&str]) -> String {
    output(
        Command::new(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../../runners/flink-host/cluster"
        ))
        .args(args),
    )
}

fn get(path: &str) -> Value {
    serde_json::from_str(&output(Command::new("curl").args([
        "-sS",
        "--noproxy",
        "*",
        &format!("{URL}{path}"),
    ])))
    .unwrap()
}

fn task_manager(number: usize) -> String {
    let home = std::env::temp_dir().join("panewise-flink");
    fs::read_to_string(home.join(format!("taskmanager-{number}.pid")))
        .unwrap()
        .trim()
        .into()
}

/// The processes that a TaskManager has started.
fn children(number: usize) -> Vec<String> {
    let parent = format!("PPid:\t{}\n", task_manager(number));
    let is_child = |id: &String| {
        fs::read_to_string(format!("/proc/{id}/status"))
            .is_ok_and(|status| status.contains(&parent))
    };
    fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .filter(is_child)
        .collect()
}

fn is_alive(process: &String) -> bool {
    fs::read(format!("/proc/{process}/cmdline")).is_ok_and(|line| !line.is_empty())
}

fn signal(name: &str, process: &str) {
    output(Command::new("sh").args(["-c", "kill -s \"$0\" \"$1\"", name, process]));
}

/// Kills the TaskManager that has the most workers, which must not outlive it, and starts it again.
fn kill_task_manager() {
    let number = if children(1).len() > children(2).len() {
        1
    } else {
        2
    };
    let orphans = children(number);
    assert!(!orphans.is_empty());
    signal("KILL", &task_manager(number));
    until(|| !orphans.iter().chain([&task_manager(number)]).any(is_alive));
    cluster(&["start"]);
}

/// A program that has been started in a folder.
struct Program(Child, PathBuf);

impl Program {
    fn of(binary: &str, folder: &TempDir, args: &[&[&str]]) -> Self {
        let log = folder.path().join(fresh("log"));
        let [stdout, stderr] =
            ["out", "err"].map(|ending| File::create(log.with_extension(ending)).unwrap());
        let mut command = Command::new(binary);
        command
            .args(args.concat())
            .current_dir(folder)
            .stdin(Stdio::null())
            .stdout(stdout)
            .stderr(stderr);
        Self(command.spawn().unwrap(), log)
    }

    fn new(folder: &TempDir, args: &[&[&str]]) -> Self {
        Self::of(env!("CARGO_BIN_EXE_cluster-job"), folder, args)
    }

    fn text(&self, ending: &str) -> String {
        fs::read_to_string(self.1.with_extension(ending)).unwrap()
    }

    /// The word after this in its standard error, once it has said it.
    #[track_caller]
    fn said(&mut self, text: &str) -> String {
        until(|| self.0.try_wait().unwrap().is_some() || self.text("err").contains(text));
        self.text("err")
            .split_once(text)
            .unwrap()
            .1
            .split([' ', ',', '\n'])
            .next()
            .unwrap()
            .into()
    }

    fn job(&mut self) -> String {
        format!("/jobs/{}", self.said("submitted the job "))
    }

    /// Waits until its job runs, and has taken more checkpoints.
    #[track_caller]
    fn progress(&mut self) {
        let job = self.job();
        let count = || {
            get(&format!("{job}/checkpoints"))["counts"]["completed"]
                .as_u64()
                .unwrap_or(0)
        };
        let before = count();
        until(|| self.0.try_wait().unwrap().is_some() || count() >= before + 3);
        assert!(
            self.0.try_wait().unwrap().is_none(),
            "it has ended too soon"
        );
    }

    #[track_caller]
    fn ends_with(&mut self, status: i32) -> &mut Self {
        until(|| self.0.try_wait().unwrap().is_some());
        assert_eq!(self.0.wait().unwrap().code(), Some(status));
        self
    }

    #[track_caller]
    fn stop(&mut self) -> &mut Self {
        signal("TERM", &self.0.id().to_string());
        self.ends_with(130)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.text("err"));
            if let Some((_, rest)) = self.text("err").split_once("submitted the job ") {
                let job = format!("{URL}/jobs/{}", &rest[..32]);
                _ = Command::new("curl")
                    .args(["-s", "--noproxy", "*", &format!("{job}/checkpoints"), &job])
                    .status();
            }
            // The second has it cancel its job.
            for _ in (0..2).take_while(|_| is_alive(&self.0.id().to_string())) {
                signal("TERM", &self.0.id().to_string());
                std::thread::sleep(PATIENCE / 90);
            }
        }
    }
}

/// The lines of a file, or of the parts in a folder, in order.
fn lines(path: &Path) -> Vec<String> {
    let parts = fs::read_dir(path).map_or(vec![path.into()], |parts| {
        parts.map(|part| part.unwrap().path()).collect()
    });
    let parts = parts
        .into_iter()
        .filter(|part| !part.file_name().unwrap().to_str().unwrap().starts_with('.'));
    sorted(&String::from_iter(
        parts.map(|part| fs::read_to_string(part).unwrap_or_default()),
    ))
}

fn sorted(text: &str) -> Vec<String> {
    let mut lines = Vec::from_iter(text.lines().map(String::from));
    lines.sort();
    lines
}

fn net(changes: &Path) -> BTreeMap<(i64, u64), i64> {
    let mut net = BTreeMap::new();
    for (row, is_retraction) in lines(changes)
        .iter()
        .map(|line| serde_json::from_str::<(_, bool)>(line).unwrap())
    {
        *net.entry(row).or_default() += if is_retraction { -1 } else { 1 };
    }
    net.retain(|_, count| *count != 0);
    net
}

#[test]
fn output_is_exact_through_a_move_kills_and_rescaling() {
    let (_servers, [clean, folder]) = (alone(), [(); 2].map(|()| TempDir::new().unwrap()));
    Program::new(&clean, &[&["everything", "."]]).ends_with(0);
    let job = [
        "everything",
        ".",
        "--checkpoint-interval=300ms",
        "--restart-delay=100ms",
    ];
    let mut local = Program::new(
        &folder,
        &[
            &job,
            &[
                "--rate=2000",
                "--checkpoint-dir=local",
                "--savepoint-dir=saved",
            ],
        ],
    );
    until(|| !lines(&folder.path().join("sizes")).is_empty());
    let savepoint = local.stop().said("wrote the savepoint ");

    let on_flink = |more: &[&str]| {
        Program::new(
            &folder,
            &[
                &job,
                &FLINK,
                &["--checkpoint-dir=state", "--from-savepoint", &savepoint],
                more,
            ],
        )
    };
    let mut program = on_flink(&["--parallelism=2", "--rate=100"]);
    program.progress();
    on_flink(&[])
        .ends_with(1)
        .said("is running there with the same --checkpoint-dir");
    signal("KILL", [children(1), children(2)].concat().last().unwrap());
    program.said("ended with status 137");
    program.progress();
    kill_task_manager();
    until(|| {
        program
            .text("err")
            .matches("Flink has restarted the job")
            .count()
            >= 2
    });
    program.progress();
    program.stop();
    assert_eq!(
        fs::read_dir(folder.path().join("copy"))
            .unwrap()
            .filter(|part| part
                .as_ref()
                .unwrap()
                .file_name()
                .to_str()
                .unwrap()
                .starts_with('.'))
            .count(),
        0
    );
    let mut program = on_flink(&["--parallelism=5", "--rate=200"]);
    program.progress();
    program.stop();
    assert!(
        lines(&folder.path().join("copy")).len() < 20_000,
        "the kills came too late"
    );
    on_flink(&["--parallelism=1"])
        .ends_with(0)
        .said("resuming from checkpoint");
    on_flink(&[])
        .ends_with(0)
        .said("the job had already finished");
    Program::new(&folder, &[&job, &["--checkpoint-dir=state"]])
        .ends_with(1)
        .said("which only that cluster reads");

    for output in ["copy", "sums.txt"] {
        let (found, expected) = (
            lines(&folder.path().join(output)),
            lines(&clean.path().join(output)),
        );
        assert!(
            found == expected && found.len() == 20_000,
            "{output} has {} lines",
            found.len()
        );
    }
    assert_eq!(
        net(&folder.path().join("sizes")),
        net(&clean.path().join("sizes"))
    );
    until(|| children(1).is_empty() && children(2).is_empty());
}

#[test]
fn results_come_back_once_and_flink_shows_the_steps_but_no_argument() {
    let (_servers, folder) = (alone(), TempDir::new().unwrap());
    let expected = Program::new(&folder, &[&["collect", "."]])
        .ends_with(0)
        .text("out");
    let flags = [
        "collect",
        "only-for-tests",
        "--parallelism=2",
        "--rate=1000",
        "--checkpoint-interval=300ms",
    ];
    let mut program = Program::new(&folder, &[&flags, &FLINK]);
    program.progress();
    let job = program.job();
    let details = get(&job);
    let sessions = details["vertices"]
        .as_array()
        .unwrap()
        .iter()
        .find(|vertex| vertex["name"] == "sessions")
        .unwrap();
    let sessions = format!("{job}/vertices/{}", sessions["id"].as_str().unwrap());
    let number = |path: &str| {
        get(&format!("{sessions}/{path}"))[0]["value"]
            .as_str()
            .map_or(0, |text| text.parse::<i64>().unwrap())
    };
    until(|| (1..20_000_000).contains(&number("watermarks")));
    until(|| {
        number("metrics?get=0.sessions.sessions_emitted") > 0
            && number("metrics?get=0.numRecordsIn") > 0
    });
    for page in [
        job.clone(),
        format!("{job}/config"),
        format!("{job}/plan"),
        format!("{job}/jobmanager/config"),
        "/jars".into(),
    ] {
        assert!(!get(&page).to_string().contains("only-for-tests"), "{page}");
    }
    signal("KILL", [children(1), children(2)].concat().last().unwrap());
    program.ends_with(0).said("Flink has restarted the job");
    // Printing is at least once.
    let mut printed = sorted(&program.text("out"));
    printed.dedup_by(|a, b| a == b && a.starts_with("saw"));
    assert_eq!(printed, sorted(&expected));
    assert!(expected.ends_with("true\n") && program.text("err").contains("seen: "));
}

#[test]
fn a_job_is_prepared_once_whatever_its_workers_and_resumptions_and_keeps_its_rejects() {
    let (_servers, folder) = (alone(), TempDir::new().unwrap());
    let job = [
        "prepared",
        ".",
        "--checkpoint-dir=state",
        "--checkpoint-interval=300ms",
        "--parallelism=2",
    ];
    let mut program = Program::new(&folder, &[&job, &FLINK, &["--rate=200"]]);
    program.progress();
    program.stop();
    Program::new(&folder, &[&job, &FLINK]).ends_with(0);
    assert_eq!(
        fs::read_to_string(folder.path().join("prepared")).unwrap(),
        "once\n"
    );
    assert_eq!(
        lines(&folder.path().join("rows"))
            .iter()
            .filter(|line| *line != "n")
            .count(),
        9999
    );
    assert_eq!(lines(&folder.path().join("rejects")), ["[4000,4000]"]);
}

#[test]
fn mistakes_are_named() {
    let (_servers, folder) = (alone(), TempDir::new().unwrap());
    let fails =
        |args: &[&[&str]], cause: &str| Program::new(&folder, args).ends_with(1).said(cause);
    fails(&[&["stdin", "."], &FLINK], "its input is in this process");
    fails(
        &[&["collect", ".", "--flink-detach"], &FLINK],
        "nothing would take its elements",
    );
    fails(
        &[&[
            "panic",
            ".",
            "--runner=flink",
            "--flink-url",
            &format!("http://{}", nowhere()),
        ]],
        "cannot reach Flink at",
    );
    fs::write(folder.path().join("other"), b"\x7fELF for another machine").unwrap();
    fails(
        &[&["panic", ".", "--flink-binary=other"], &FLINK],
        "the program cannot run on the cluster",
    );

    let mut program = Program::new(&folder, &[&["panic", "."], &FLINK]);
    program
        .ends_with(1)
        .said("error: step `check` (tests/services/src/cluster_job.rs:");
    assert!(
        get(&format!("{}/exceptions", program.job()))
            .to_string()
            .contains("a closure has given up")
    );

    let mut program = Program::new(&folder, &[&["stuck", ".", "--stop-timeout=1s"], &FLINK]);
    let job = program.job();
    until(|| get(&job)["status-counts"]["RUNNING"] == 3);
    signal("TERM", &program.0.id().to_string());
    program
        .ends_with(1)
        .said("stopped before it could finish its last checkpoint");
    until(|| get(&job)["state"] == "CANCELED" && children(1).is_empty() && children(2).is_empty());
}

#[test]
fn a_jar_runs_by_flinks_own_command_is_stopped_finds_new_files_and_is_drained() {
    let (_servers, folder) = (alone(), TempDir::new().unwrap());
    let (path, add) = (
        |name: &str| folder.path().join(name),
        |name: &str| fs::write(folder.path().join("in").join(name), "a\nb\na\n"),
    );
    fs::create_dir(path("in"))
        .and_then(|()| add("first"))
        .unwrap();
    Program::new(
        &folder,
        &[&["watch", ".", "--runner=flink", "--flink-jar=job.jar"]],
    )
    .ends_with(0);
    let (jar, saved) = (path("job.jar"), path("saved"));
    let run = |more: &[&str]| {
        let started = cluster(
            &[
                &["flink", "run", "--detached"],
                more,
                &[jar.to_str().unwrap()],
            ]
            .concat(),
        );
        started.rsplit(' ').next().unwrap().to_owned()
    };
    let vertex = |id: &str, number: usize| get(&format!("/jobs/{id}"))["vertices"][number].clone();
    let has_read = |id: &str, count: &str| {
        let source = vertex(id, 1)["id"].as_str().unwrap_or_default().to_owned();
        get(&format!(
            "/jobs/{id}/vertices/{source}/metrics?get=0.read.read_emitted"
        ))[0]["value"]
            == count
    };
    let id = run(&["-p", "3"]);
    until(|| has_read(&id, "3"));
    let stopped = cluster(&[
        "flink",
        "stop",
        "--savepointPath",
        saved.to_str().unwrap(),
        &id,
    ]);
    until(|| get(&format!("/jobs/{id}"))["state"] == "FINISHED");
    let id = run(&["-p", "2", "-s", stopped.rsplit(' ').next().unwrap()]);
    until(|| vertex(&id, 2)["status"] == "RUNNING");
    add("second").unwrap();
    until(|| has_read(&id, "3"));
    assert_eq!(vertex(&id, 2)["parallelism"], 2);
    cluster(&[
        "flink",
        "stop",
        "--drain",
        "--savepointPath",
        saved.to_str().unwrap(),
        &id,
    ]);
    assert_eq!(lines(&path("counts")), [r#"["a",4]"#, r#"["b",2]"#]);
}

#[test]
fn either_way_of_stopping_publishes_every_line_that_tcp_has_been_sent() {
    let _servers = alone();
    for is_stopped_by_flink in [true, false] {
        let folder = TempDir::new().unwrap();
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("tcp://{}", server.local_addr().unwrap());
        let flags = [
            "tcp",
            &url,
            "--batch-size=20",
            "--parallelism=1",
            "--checkpoint-interval=300ms",
        ];
        let mut program = Program::new(&folder, &[&flags, &FLINK]);
        program.progress();
        let (mut client, _) = server.accept().unwrap();
        let text = String::from_iter((0..3000).map(|number| format!("{number}\n")));
        client.write_all(text.as_bytes()).unwrap();
        if is_stopped_by_flink {
            let stop = format!("{URL}{}/stop", program.job());
            output(Command::new("curl").args(["-sS", "--noproxy", "*", "--data", "{}", &stop]));
            program.ends_with(130);
        } else {
            program.stop();
        }
        let published = lines(&folder.path().join("lines"));
        assert!(
            published == sorted(&text),
            "{} lines were published",
            published.len()
        );
    }
}

#[test]
fn a_stored_savepoint_of_each_format_resumes() {
    let (_servers, folder) = (alone(), TempDir::new().unwrap());
    let fixture = |version: u32| {
        format!(
            "{}/tests/fixtures/flink-v{version}",
            env!("CARGO_MANIFEST_DIR")
        )
    };
    if std::env::var_os("NEW_FIXTURE").is_some() {
        let flags = [
            "stored",
            ".",
            "--rate=200",
            "--checkpoint-interval=300ms",
            "--parallelism=2",
            "--savepoint-dir=saved",
        ];
        let mut program = Program::new(&folder, &[&flags, &FLINK]);
        program.progress();
        let savepoint = program.stop().said("--from-savepoint file:");
        output(Command::new("cp").args(["-rT", &savepoint, &fixture(FORMAT_VERSION)]));
    }
    let expected = sorted(
        &Program::new(&folder, &[&["stored", "."]])
            .ends_with(0)
            .text("out"),
    );
    for version in 1..=FORMAT_VERSION {
        // As Flink spells it.
        let savepoint = format!("file:{}", fixture(version));
        let mut program = Program::new(
            &folder,
            &[
                &[
                    "stored",
                    ".",
                    "--parallelism=3",
                    "--from-savepoint",
                    &savepoint,
                ],
                &FLINK,
            ],
        );
        program.ends_with(0).said("resuming from checkpoint");
        assert_eq!(sorted(&program.text("out")), expected);
    }
}

#[test]
fn kafka_goes_to_postgres_exactly_once_through_a_kill() {
    let (_servers, folder, input, copy, rows) = (
        alone(),
        TempDir::new().unwrap(),
        topic(3),
        topic(1),
        table("n bigint"),
    );
    produce(&input, (0..6000).map(|n| (n % 3, n)));
    let flags = [
        "copy",
        &input,
        &rows,
        &copy,
        "--rate=200",
        "--parallelism=2",
        "--checkpoint-interval=300ms",
    ];
    let mut program = Program::of(env!("CARGO_BIN_EXE_job"), &folder, &[&flags, &FLINK]);
    program.progress();
    until(|| psql(&format!("SELECT count(*) > 0 FROM {rows}")) == "t");
    kill_task_manager();
    program.ends_with(0).said("resuming from checkpoint");
    assert_eq!(
        psql(&format!("SELECT count(*), count(DISTINCT n) FROM {rows}")),
        "6000,6000"
    );
    let mut copied = Vec::from_iter(
        crate::kills::committed(&copy)
            .lines()
            .map(|line| line.parse::<i32>().unwrap()),
    );
    copied.sort_unstable();
    assert_eq!(copied, Vec::from_iter(0..6000));
}
