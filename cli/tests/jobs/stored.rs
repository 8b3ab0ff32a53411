//! Checkpoints of a job file that earlier releases wrote. Each version of the format has one, which
//! is never rewritten.
//!
//! Each was left by `panewise run job.yaml --var RATE=2 --checkpoint-dir state --checkpoint-interval 100ms`, which failed at the
//! last row of its input.

use std::fs;
use std::path::Path;

use panewise::runner::FORMAT_VERSION;

use crate::{Folder, RUNNERS};

fn copy(from: &Path, to: &Path) {
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() {
            fs::create_dir(&to).unwrap();
            copy(&from, &to);
        } else {
            fs::copy(from, to).unwrap();
        }
    }
}

#[test]
fn every_stored_version_resumes() {
    for (version, runner) in
        (1..=FORMAT_VERSION).flat_map(|version| RUNNERS.map(|runner| (version, runner)))
    {
        let folder = Folder::new();
        let path = folder.0.path().to_owned();
        copy(
            &Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/jobs/fixtures/v{version}")),
            &path,
        );
        assert!(
            folder
                .panewise(&["inspect", "state", "--key", r#"["2","north"]"#])
                .unwrap()
                .contains("sum")
        );
        let job = fs::read_to_string(path.join("job.yaml")).unwrap();
        let folder = folder.with(
            "job.yaml",
            job.replace("  - window", "  - filter: price != 'oops'\n  - window"),
        );
        folder
            .run_on(&["--checkpoint-dir", "state", "--runner", runner])
            .unwrap();
        let written = fs::read_to_string(path.join("out.csv")).unwrap();
        let mut rows = Vec::from_iter(written.lines().skip(1).map(|row| &row[42..]));
        rows.sort();
        let expected = [
            "1,south,1,7,7,2026-04-30T09:00:00Z,1",
            "1,south,1,9.5,9.5,2026-05-01T12:20:00Z,1",
            "2,north,2,0.30,0.15,2026-05-01T12:00:00Z,2",
        ];
        assert_eq!(rows, expected, "version {version} on {runner}");
    }
}

/// The job started under revision 0 of the state, whose keys are compared by their spelling, and it
/// failed at the row `first stop`. `unbroken.csv` is from a run of the same release that skipped both
/// bad rows.
#[test]
fn a_job_keeps_the_keys_that_it_started_with() {
    for runner in RUNNERS {
        let folder = Folder::new();
        let path = folder.0.path();
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/jobs/fixtures");
        copy(&fixtures.join("spelled_keys"), path);
        let job = fs::read_to_string(path.join("job.yaml")).unwrap();
        let resume = |filter: &str, rate: &str| {
            let steps = format!("  - filter: {filter}\n  - window");
            folder.write("job.yaml", job.replace("  - window", &steps));
            let checkpoints = ["--checkpoint-dir", "state", "--checkpoint-interval", "20ms"];
            folder.run_on(&[&checkpoints[..], &["--runner", runner, "--var", rate]].concat())
        };

        let error = resume("price != 'first stop'", "RATE=4").unwrap_err();
        assert!(error.contains("`second stop` is not a number"), "{error}");
        let stored = folder.panewise(&["inspect", "state"]).unwrap();
        assert!(!stored.contains("sales.csv, 4 records"), "{stored}");
        resume("isNumber(price)", "RATE=1000").unwrap();

        let [written, expected] = ["out.csv", "unbroken.csv"].map(|name| {
            let text = fs::read_to_string(path.join(name)).unwrap();
            let mut lines = Vec::from_iter(text.lines().map(String::from));
            lines.sort();
            lines
        });
        assert_eq!(written, expected, "{runner}");
    }
}
