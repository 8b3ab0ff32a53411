//! The server behind `--ui`. tests/page has the test in a browser.

use std::io::{Read, Write};
use std::net::TcpStream;

use panewise::prelude::*;
use panewise::runner::Job;
use serde_json::Value;
use tempfile::TempDir;

use crate::diagnosis::{ENDLESS, Partitions};
use crate::support::message;

const OWN: &str = "Host: localhost\r\nX-Panewise: 1";

/// Sends a request with the token that the page's URL holds.
fn ask(job: &Job, request: &str, headers: &str) -> (u16, String) {
    let url = job.report().page_url.unwrap();
    let (_, token) = url.split_once("?token=").unwrap();
    ask_without_token(
        job,
        request,
        &format!("{headers}\r\nAuthorization: Bearer {token}"),
    )
}

fn ask_without_token(job: &Job, request: &str, headers: &str) -> (u16, String) {
    let (mut socket, mut answer) = (
        TcpStream::connect(job.report().page.unwrap()).unwrap(),
        String::new(),
    );
    socket
        .write_all(
            format!("{request} HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\r\n").as_bytes(),
        )
        .unwrap();
    socket.read_to_string(&mut answer).unwrap();
    (
        answer[9..12].parse().unwrap(),
        answer.split_once("\r\n\r\n").unwrap().1.into(),
    )
}

pub(crate) fn state_of(job: &Job) -> Value {
    serde_json::from_str(&ask(job, "GET /api/state", OWN).1).unwrap()
}

#[track_caller]
pub(crate) fn state_when(job: &Job, is_so: impl Fn(&Value) -> bool) -> Value {
    let state = || state_of(job);
    let mut states =
        std::iter::repeat_with(|| (std::thread::sleep(millis(50)), state()).1).take(1200);
    states
        .find(is_so)
        .unwrap_or_else(|| panic!("{:#}", state()))
}

/// It fails once, with an error that quotes its data.
fn job(options: RunOptions) -> Job {
    let (pipeline, has_failed) = (Pipeline::new(), std::sync::atomic::AtomicBool::new(false));
    let check = move |n| match has_failed.swap(true, std::sync::atomic::Ordering::SeqCst) {
        false => Err("a private record"),
        true => Ok((format!("private {}", n % 2), n)),
    };
    let users = pipeline.read(Partitions(vec![ENDLESS])).try_map(check);
    users
        .window_into(Window::fixed(secs(10)))
        .count_per_key()
        .named("a \"count\"")
        .discard();
    pipeline.counter("odd\nname").add(3);
    let mut options = options.with_ui("0").with_restarts(1);
    options.checkpoints.restart_delay = millis(1);
    pipeline.spawn(&options).unwrap()
}

#[test]
fn data_shows_only_while_sampling_is_on() {
    let folder = TempDir::new().unwrap();
    let job = job(RunOptions::default().with_checkpoint_dir(&folder));
    let state = state_when(&job, |state| {
        state["steps"][3]["keys"][1].is_object() && state["errors"][0]["step"] == "try_map"
    });
    let metrics = ask(&job, "GET /metrics", OWN).1;
    assert!(
        !format!("{state}{metrics}").contains("private"),
        "{state:#}"
    );
    assert!(
        metrics.contains(r#"panewise_user_total{name="odd\nname"} 3"#)
            && metrics.contains(r#"{step="a \"count\""}"#),
        "{metrics}"
    );

    let trace = "POST /api/trace?step=a+%22count%22&key=private+1";
    assert_eq!(ask(&job, trace, OWN).0, 400);
    assert_eq!(
        [
            ask(&job, "POST /api/sampling?on=true", OWN).0,
            ask(&job, trace, OWN).0
        ],
        [200; 2]
    );
    let state = state_when(&job, |state| {
        state["trace"]["table"]
            .as_str()
            .is_some_and(|table| table.contains("#0 on time, last  + 5"))
    });
    assert!(
        state["errors"][0]["text"]
            .as_str()
            .unwrap()
            .contains("a private record")
    );
    assert!(
        state["steps"][3]["keys"][0]["text"]
            .as_str()
            .unwrap()
            .starts_with("private ")
    );
    ask(&job, "POST /api/sampling?on=false", OWN);
    assert!(!ask(&job, "GET /api/state", OWN).1.contains("private"));
}

#[test]
fn another_user_of_the_machine_sees_health_and_metrics_but_no_data_and_cannot_act() {
    let folders = [TempDir::new().unwrap(), TempDir::new().unwrap()];
    let [job, other] = folders
        .each_ref()
        .map(|folder| job(RunOptions::default().with_checkpoint_dir(folder)));
    let other_url = other.report().page_url.unwrap();
    let (_, other_token) = other_url.split_once("?token=").unwrap();
    assert_eq!(ask(&job, "POST /api/sampling?on=true", OWN).0, 200);
    for headers in [
        OWN.to_owned(),
        format!("{OWN}\r\nAuthorization: Bearer {other_token}"),
    ] {
        for request in [
            "GET /api/state",
            "POST /api/drain",
            "POST /api/stop",
            "POST /api/sampling?on=true",
        ] {
            assert_eq!(
                ask_without_token(&job, request, &headers).0,
                401,
                "{request}"
            );
        }
    }
    state_when(&job, |state| {
        state["status"] == "running" && state["steps"][3]["keys"][1].is_object()
    });
    for path in ["/", "/metrics", "/healthz", "/readyz"] {
        let (status, body) = ask_without_token(&job, &format!("GET {path}"), OWN);
        assert_eq!(status, 200, "{path}");
        assert!(!body.contains("private"), "{body}");
    }
}

#[test]
fn another_site_can_neither_read_nor_act() {
    let folder = TempDir::new().unwrap();
    let mut options = RunOptions::default().with_checkpoint_dir(folder.path().join("state"));
    options.checkpoints.savepoint_dir = Some(folder.path().join("saved").display().to_string());
    let job = job(options);
    assert!(job.report().page.unwrap().ip().is_loopback());
    for host in [
        "example.com",
        "localhost.example.com:80",
        "127.0.0.1.example.com",
        "example.com@localhost",
    ] {
        assert_eq!(
            ask(&job, "GET /api/state", &format!("Host: {host}")).0,
            403,
            "{host}"
        );
    }
    for action in ["stop", "drain", "savepoint", "sampling?on=true"] {
        assert_eq!(ask(&job, &format!("GET /api/{action}"), OWN).0, 404);
        assert_eq!(ask(&job, &format!("OPTIONS /api/{action}"), OWN).0, 404);
        assert_eq!(
            ask(&job, &format!("POST /api/{action}"), "Host: localhost").0,
            403
        );
        assert_eq!(
            ask(
                &job,
                &format!("POST /api/{action}"),
                &format!("{OWN}\r\nSec-Fetch-Site: same-site")
            )
            .0,
            403
        );
    }
    state_when(&job, |state| {
        state["status"] == "running" && state["errors"][0].is_object()
    });
    assert_eq!(
        ["/healthz", "/readyz"].map(|path| ask(&job, &format!("GET {path}"), "Host: [::1]:80").0),
        [200; 2]
    );
    assert_eq!(ask(&job, "POST /api/savepoint", OWN).0, 200);
    assert_eq!(
        std::fs::read_dir(folder.path().join("saved"))
            .unwrap()
            .count(),
        1
    );
    let address = job.report().page.unwrap();
    job.drain();
    assert_eq!(job.wait().unwrap().ending, Ending::Drained);
    assert!(TcpStream::connect(address).is_err());
}

#[test]
fn an_address_that_cannot_be_used_is_refused() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for (address, cause) in [
        ("0.0.0.0:0".into(), "needs a token"),
        ("70000".into(), "not an address"),
        (taken.local_addr().unwrap().to_string(), "cannot listen"),
    ] {
        let pipeline = Pipeline::new();
        pipeline.create([1]).discard();
        assert!(
            message(
                &pipeline
                    .run(&RunOptions::default().with_ui(address))
                    .unwrap_err()
            )
            .contains(cause),
            "{cause}"
        );
    }
}
