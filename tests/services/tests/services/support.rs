use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Instant;

use panewise::Element;
use panewise::prelude::*;
use panewise::runner::Job;
use panewise::sink::Sink;
use panewise::source::Source;
pub use panewise_service_tests::*;
pub use tempfile::TempDir;

static SERVERS: RwLock<()> = RwLock::new(());

/// Keeps the servers running.
pub fn shared() -> RwLockReadGuard<'static, ()> {
    SERVERS.read().unwrap_or_else(PoisonError::into_inner)
}

/// For a test that stops one.
pub fn alone() -> RwLockWriteGuard<'static, ()> {
    SERVERS.write().unwrap_or_else(PoisonError::into_inner)
}

pub fn restart(server: &str) {
    servers(&["stop", server]);
    servers(&["start", server]);
}

pub fn durable(folder: &TempDir) -> RunOptions {
    RunOptions::default()
        .with_checkpoint_dir(folder)
        .with_checkpoint_interval(millis(200))
}

pub fn read<S: Source>(source: S) -> panewise::Result<Vec<S::Item>> {
    let pipeline = Pipeline::new();
    let items = pipeline.read(source).collect_local();
    pipeline.run(&RunOptions::default()).map(|_| items.take())
}

pub fn write<T: Element + Clone + Sync>(
    items: Vec<T>,
    sink: impl Sink<T>,
    options: &RunOptions,
) -> panewise::Result<()> {
    let pipeline = Pipeline::new();
    pipeline.read(FromIter::repeatable(items)).write(sink);
    pipeline.run(options).map(drop)
}

/// A running job, and what has reached its end.
pub struct Watched<T>(pub Job, Arc<Mutex<Vec<T>>>);

impl<T: Element + Clone> Watched<T> {
    pub fn new(options: &RunOptions, build: impl FnOnce(&Pipeline) -> PCollection<T>) -> Self {
        let (pipeline, seen) = (Pipeline::new(), Arc::<Mutex<Vec<T>>>::default());
        let shared = Arc::clone(&seen);
        build(&pipeline).for_each(move |item| shared.lock().unwrap().push(item));
        Self(pipeline.spawn(options).unwrap(), seen)
    }

    #[track_caller]
    pub fn at_least(&self, count: usize) -> Vec<T> {
        until(|| self.1.lock().unwrap().len() >= count);
        self.1.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn await_checkpoint(&self) {
        let count = self.0.report().checkpoints.count;
        until(|| self.0.report().checkpoints.count >= count + 3);
    }

    pub fn stop(self) -> Vec<T> {
        self.0.stop();
        assert_eq!(self.0.wait().unwrap().ending, Ending::Stopped);
        self.1.lock().unwrap().clone()
    }
}

/// It must fail soon, say why and what to do, and show no password.
#[track_caller]
pub fn assert_fails<T>(cause: &str, attempt: impl FnOnce() -> panewise::Result<T>) {
    let began = Instant::now();
    let text = attempt().err().expect("it has succeeded").to_string();
    assert!(
        text.starts_with("step `") && text.contains(cause) && text.contains("help: "),
        "{text}"
    );
    assert!(
        !text.contains("only-for-tests")
            && !text.contains("wrong-password")
            && began.elapsed() < PATIENCE / 3,
        "{text}"
    );
}

/// A loopback address at which nothing listens.
pub fn nowhere() -> String {
    std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .to_string()
}

/// Starts the job file of these steps in a folder, which keeps its checkpoints too.
pub fn spawn_job_file(folder: &TempDir, steps: &[&str]) -> panewise::Result<Job> {
    let path = folder.path().join("job.yaml");
    std::fs::write(&path, format!("steps:\n- {}", steps.join("\n- "))).unwrap();
    let options = RunOptions::default().with_checkpoint_dir(folder.path().join("state"));
    panewise_jobs::JobFile::read(path, &[])?
        .pipeline()?
        .spawn(&options.with_checkpoint_interval(millis(200)))
}

pub fn accepting_loss(mut options: RunOptions) -> RunOptions {
    options.checkpoints.allow_data_loss = true;
    options
}

/// Drops the slot of a job that has ended, if there is one.
pub fn drop_slot(table: &str) {
    let own = format!("FROM pg_replication_slots WHERE slot_name = 'panewise_{table}'");
    until(|| psql(&format!("SELECT active {own}")) != "t");
    psql(&format!("SELECT pg_drop_replication_slot(slot_name) {own}"));
}
