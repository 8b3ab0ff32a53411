use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};

use panewise::prelude::*;
use panewise::runner::{Inspector, Job, Report};
use panewise::source::{Chunk, Read, Reader, Source, SourceInfo, SplitRequest};
use panewise::{Element, Error, ErrorKind, Result};
use tempfile::TempDir;

pub(crate) const RUNNERS: [&str; 3] = ["direct", "microbatch", "streaming"];

/// A script that does not end. It says when it has played its last step, and then waits.
struct Endless<T>(TestStream<T>, Sender<()>);
struct Waiting<T>(Box<dyn Reader<T, usize>>, Sender<()>);

impl<T: Element + Clone + Sync> Source for Endless<T> {
    type Item = T;
    type Split = usize;

    fn info(&self) -> SourceInfo {
        let mut info = self.0.info();
        info.finite = false;
        info
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<usize>> {
        self.0.splits(request)
    }

    fn open(&self, played: usize) -> Result<Box<dyn Reader<T, usize>>> {
        Ok(Box::new(Waiting(self.0.open(played)?, self.1.clone())))
    }
}

impl<T> Reader<T, usize> for Waiting<T> {
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        Ok(match self.0.read(chunk)? {
            Read::Done => self.1.send(()).map_or(Read::Pending, |()| Read::Pending),
            read => read,
        })
    }

    fn rest(&self) -> usize {
        self.0.rest()
    }
}

pub(crate) fn endless<T: Element + Clone + Sync>(
    pipeline: &Pipeline,
    script: &TestStream<T>,
) -> (PCollection<T>, Receiver<()>) {
    let (played, has_played) = channel();
    (pipeline.read(Endless(script.clone(), played)), has_played)
}

pub(crate) fn first<T: Clone>(script: &TestStream<T>, steps: usize) -> TestStream<T> {
    script.steps()[..steps].iter().cloned().collect()
}

/// A folder for one job's checkpoints and output, with the options of its next run.
pub(crate) struct Site {
    folder: TempDir,
    pub(crate) options: RunOptions,
}

impl Site {
    /// No checkpoint is taken until the job stops or ends.
    pub(crate) fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let options = RunOptions::default()
            .with_batch_interval(millis(1))
            .with_checkpoint_interval(hours(1));
        Self {
            options: options
                .with_parallelism(2)
                .with_checkpoint_dir(folder.path().join("state")),
            folder,
        }
    }

    pub(crate) fn on(&mut self, runner: &str, workers: usize) -> &mut Self {
        self.options = self
            .options
            .clone()
            .with_runner(runner)
            .with_parallelism(workers);
        self
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn text(&self, name: &str) -> String {
        self.path(name).display().to_string()
    }

    pub(crate) fn inspector(&self) -> Inspector {
        Inspector::open(&self.text("state")).unwrap()
    }

    /// Starts a job, and returns once it has read the whole script or has failed.
    pub(crate) fn start<T: Element + Clone + Sync, R>(
        &self,
        script: &TestStream<T>,
        build: impl FnOnce(PCollection<T>) -> R,
    ) -> Result<(Job, R)> {
        let pipeline = Pipeline::new();
        let (input, has_played) = endless(&pipeline, script);
        let (built, mut job) = (build(input), pipeline.spawn(&self.options)?);
        while has_played.recv_timeout(millis(5)).is_err() {
            if let Some(ended) = panewise::futures::FutureExt::now_or_never(&mut job) {
                return Err(ended.unwrap_err());
            }
        }
        Ok((job, built))
    }

    /// Plays the script, and stops with a checkpoint.
    pub(crate) fn stop_after<T: Element + Clone + Sync, R>(
        &self,
        script: &TestStream<T>,
        build: impl FnOnce(PCollection<T>) -> R,
    ) -> Result<(Report, R)> {
        let (job, built) = self.start(script, build)?;
        job.stop();
        let report = job.wait()?;
        assert_eq!(report.ending, Ending::Stopped);
        Ok((report, built))
    }

    pub(crate) fn run<R>(&self, build: impl FnOnce(&Pipeline) -> R) -> Result<(Report, R)> {
        let pipeline = Pipeline::new();
        let built = build(&pipeline);
        pipeline.run(&self.options).map(|report| (report, built))
    }

    /// Plays the script to its end.
    pub(crate) fn finish<T: Element + Clone + Sync, R>(
        &self,
        script: &TestStream<T>,
        build: impl FnOnce(PCollection<T>) -> R,
    ) -> Result<R> {
        self.run(|pipeline| build(pipeline.read(script.clone())))
            .map(|(_, built)| built)
    }

    /// The sorted lines of the visible files in a folder.
    pub(crate) fn lines(&self, folder: &str) -> Vec<String> {
        let visible = names(&self.path(folder))
            .into_iter()
            .filter(|name| !name.starts_with('.'));
        let texts = Vec::from_iter(
            visible.map(|name| fs::read_to_string(self.path(folder).join(name)).unwrap()),
        );
        let mut lines =
            Vec::from_iter(texts.iter().flat_map(|text| text.lines().map(String::from)));
        lines.sort();
        lines
    }

    /// An error's text, without the folder, the lines of the tests and the random parts of names.
    pub(crate) fn message(&self, error: &Error) -> String {
        let text = error
            .to_string()
            .replace(self.folder.path().to_str().unwrap(), "DIR");
        let mut parts = text.split("(tests/recovery/");
        let start = parts.next().unwrap().to_owned();
        parts.fold(start, |text, part| {
            format!("{text}(HERE){}", part.split_once(')').unwrap().1)
        })
    }
}

pub(crate) fn names(folder: &Path) -> Vec<String> {
    let mut names = Vec::from_iter(
        fs::read_dir(folder)
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap()),
    );
    names.sort();
    names
}

pub(crate) fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for name in names(from) {
        let (from, to) = (from.join(&name), to.join(&name));
        if from.is_dir() {
            copy(&from, &to)
        } else {
            _ = fs::copy(from, to).unwrap()
        }
    }
}

/// The code of the refusal that a run ends in.
#[track_caller]
pub(crate) fn code<T>(result: Result<T>) -> &'static str {
    match result.map(drop).map_err(|error| (error.kind(), error)) {
        Err((ErrorKind::Refused(code), _)) => code,
        other => panic!("not refused: {other:?}"),
    }
}

/// Waits for something that a running job is sure to do.
pub(crate) fn eventually(holds: impl Fn() -> bool) {
    for _ in 0..30_000 {
        if holds() {
            return;
        }
        std::thread::sleep(millis(2));
    }
    panic!("it never happened");
}

/// Points in two windows, of which the first four steps close the first.
pub(crate) fn points() -> TestStream<(char, i64)> {
    TestStream::new()
        .element(('a', 1), at("12:00"))
        .element(('b', 2), at("12:01"))
        .element(('a', 4), at("12:06"))
        .watermark(at("12:05"))
        .element(('a', 8), at("12:07"))
        .element(('b', 16), at("12:08"))
}

pub(crate) fn sums(points: PCollection<(char, i64)>) -> PCollection<(char, i64)> {
    points.window_into(Window::fixed(mins(5))).sum_per_key()
}

pub(crate) const SUMS: [&str; 4] = ["a,1", "a,12", "b,16", "b,2"];
