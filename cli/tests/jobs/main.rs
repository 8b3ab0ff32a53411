//! Job files, through the `panewise` command.

mod commands;
mod csv_input;
mod extending;
mod folder_columns;
mod folders;
mod functions;
mod json_arrays;
mod json_input;
mod keys;
mod lookups;
mod losses;
mod mistakes;
mod new_files;
mod saved;
mod steps;
mod stored;

use std::fs;
use std::process::Command;

use tempfile::TempDir;

const RUNNERS: [&str; 3] = ["direct", "microbatch", "streaming"];
const PRINT: &str = "- write: {type: csv, path: \"-\"}";

/// Returns a job that reads `content` in a format, applies `steps`, and prints CSV. `options` are
/// further options of the `read`.
fn job_over(format: &str, content: &str, options: &str, steps: &[&str]) -> Folder {
    let read = format!("- read: {{type: {format}, path: in.{format}, {options}}}");
    Folder::new()
        .with(&format!("in.{format}"), content)
        .job(&[&[&*read], steps, &[PRINT]].concat())
}

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn with(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        self.write(name, content);
        self
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Returns the visible files under a folder, as sorted lines of the form `PATH: LINE`. The
    /// numbers in the name of a part file are left out.
    fn lines_under(&self, folder: &str) -> Vec<String> {
        let mut lines = Vec::new();
        for entry in self.0.path().join(folder).read_dir().into_iter().flatten() {
            let path = entry.unwrap().path();
            let name = path.file_name().unwrap().to_str().unwrap();
            if path.is_dir() {
                let inner = self.lines_under(&format!("{folder}/{name}"));
                lines.extend(inner.iter().map(|line| format!("{name}/{line}")));
            } else if !name.starts_with('.') {
                let name = name.split_inclusive("part").next().unwrap();
                let text = fs::read_to_string(&path).unwrap();
                lines.extend(text.lines().map(|line| format!("{name}: {line}")));
            }
        }
        lines.sort();
        lines
    }

    /// Adds `job.yaml`, whose first step is on line 2.
    fn job(self, steps: &[&str]) -> Self {
        self.with("job.yaml", format!("steps:\n{}\n", steps.join("\n")))
    }

    /// What it prints, or its error.
    fn panewise(&self, args: &[&str]) -> Result<String, String> {
        let output = Command::new(env!("CARGO_BIN_EXE_panewise"))
            .args(args)
            .current_dir(&self.0)
            .env("SHOP", "north")
            .output()
            .unwrap();
        let [printed, error] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        assert!(
            matches!(output.status.code(), Some(0 | 1)) && !error.contains("panicked"),
            "{error}"
        );
        if output.status.success() {
            Ok(printed)
        } else {
            Err(error)
        }
    }

    /// The header and the sorted rows.
    fn run_on(&self, args: &[&str]) -> Result<Vec<String>, String> {
        let mut lines = Vec::from_iter(
            self.panewise(&[&["run", "job.yaml"], args].concat())?
                .lines()
                .map(String::from),
        );
        lines.get_mut(1..).unwrap_or_default().sort();
        Ok(lines)
    }

    /// The same, on which every runner must agree.
    #[track_caller]
    fn run(&self) -> Vec<String> {
        let [direct, others @ ..] = RUNNERS.map(|runner| {
            self.run_on(&["--runner", runner])
                .unwrap_or_else(|error| panic!("{error}"))
        });
        assert!(
            others.iter().all(|other| *other == direct),
            "{direct:?} {others:?}"
        );
        direct
    }

    /// Asserts that the job fails on every runner, with an error that has each of `parts`.
    #[track_caller]
    fn assert_fails(&self, parts: &[&str]) {
        for runner in RUNNERS {
            let error = self.run_on(&["--runner", runner]).unwrap_err();
            assert!(parts.iter().all(|part| error.contains(part)), "{error}");
        }
    }
}
