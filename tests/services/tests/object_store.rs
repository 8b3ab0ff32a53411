//! Checkpoints in a real S3 server: `tests/services/servers run cargo test -p
//! panewise-service-tests`.

#[allow(dead_code)]
#[path = "../../recovery/support.rs"]
mod support;

use panewise::ErrorKind;
use panewise::prelude::*;
use panewise::runner::Inspector;

use crate::support::{SUMS, Site, code, first, points, sums};

/// A site whose checkpoints are in the bucket, and their URL.
fn site() -> (Site, String) {
    // Without these the client would look for a cloud's own endpoint and credentials.
    let is_local = std::env::var("AWS_ENDPOINT")
        .is_ok_and(|endpoint| endpoint.starts_with("http://127.0.0.1:"));
    assert!(
        is_local && std::env::var_os("AWS_ACCESS_KEY_ID").is_some(),
        "run this test under `tests/services/servers run`"
    );
    let mut site = Site::new();
    let url = format!(
        "s3://tests/jobs/{}",
        site.path("").file_name().unwrap().display()
    );
    site.options = site.options.with_checkpoint_dir(&url);
    (site, url)
}

#[test]
fn a_job_resumes_fences_prunes_and_saves() {
    let (mut site, url) = site();
    let out = site.path("out");
    let build = |points| drop(sums(points).write(Csv::new(&out).parts()));
    site.stop_after(&first(&points(), 3), build).unwrap();
    let (older, ()) = site
        .on("direct", 3)
        .start(&first(&points(), 4), build)
        .unwrap();
    let (newer, ()) = site
        .on("streaming", 2)
        .start(&first(&points(), 5), build)
        .unwrap();
    older.drain();
    assert_eq!(older.wait().unwrap_err().kind(), ErrorKind::Superseded);
    newer.savepoint(&format!("{url}-saved")).unwrap();
    newer.savepoint(&site.text("saved")).unwrap();
    drop(newer);

    let inspector = Inspector::open(&url).unwrap();
    assert_eq!(
        Vec::from_iter(
            inspector
                .checkpoints()
                .unwrap()
                .iter()
                .map(|checkpoint| checkpoint.faults.len())
        ),
        [0, 0]
    );
    assert_eq!(
        inspector.key_state("a").unwrap()[0].windows[0].held["accumulator"],
        12
    );
    site.finish(&points(), build).unwrap();
    assert_eq!(site.lines("out"), SUMS);

    for savepoint in [format!("{url}-saved"), site.text("saved")] {
        let (mut other, _) = self::site();
        other.options = other.options.with_savepoint(savepoint);
        assert_eq!(
            other
                .finish(&points(), |points| sums(points).collect())
                .unwrap()
                .take_sorted(),
            [('a', 12), ('b', 16)]
        );
    }
}

#[test]
fn state_that_is_larger_than_one_request_travels_in_parts() {
    let ((mut site, _), script) = (site(), TestStream::new().element((), at("12:00")));
    let build = |start: PCollection<()>| {
        let texts =
            start.flat_map(|()| (0..40_u8).map(|key| (key, key.to_string().repeat(1 << 19))));
        texts
            .window_into(Window::fixed(mins(1)))
            .max_per_key()
            .filter(|(key, text)| *text == Some(key.to_string().repeat(1 << 19)))
            .keys()
            .collect()
    };
    assert!(
        site.on("streaming", 1)
            .stop_after(&script, build)
            .unwrap()
            .0
            .checkpoints
            .latest_bytes
            > 33 << 20
    );
    assert_eq!(
        site.finish(&script, build).unwrap().take_sorted(),
        Vec::from_iter(0..40)
    );
}

#[test]
fn a_bucket_that_does_not_exist_is_no_new_start() {
    let (mut site, _) = site();
    site.options = site.options.with_checkpoint_dir("s3://absent/job");
    let error = site
        .finish(&points(), |points| points.for_each(|_| panic!("it ran")))
        .unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("cannot list the checkpoints in s3://absent/job"),
        "{error}"
    );

    site.options = site
        .options
        .with_checkpoint_dir("s3://name:hunter2@tests/job");
    let refused = site.finish(&points(), |points| points.discard());
    assert!(!format!("{refused:?}").contains("hunter2") && code(refused) == "invalid_option");
}
