//! A simulated process, which runs the real coordinator and tasks on one thread, and the
//! [`SharedSimulation`] that all processes of a simulation share.
//!
//! Each call to the disk, and each wait of the coordinator, is a *scheduling point*. At such a
//! point, the seeded random generator decides whether tasks take turns, another process runs, or a
//! fault is injected.
//!
//! The *coordinator* starts the job and drives its checkpoints. A *task* is one parallel instance
//! of a chain of steps, and works in short *turns*. A *simulation* is one seeded test run of a job,
//! with a simulated clock and disk. An *attempt* is one run of the job, from a start or restore. A
//! *fault* is a crash, a power cut (which also loses unsynced data), a stop, a savepoint or a
//! failed disk call.

use std::hash::{DefaultHasher, Hash};
use std::io::{self, Cursor, Read};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use panewise_runner::control::ControlHandle;
use panewise_runner::coordinator::{self, Host};
use panewise_runner::environment::Environment;
use panewise_runner::options::RunOptions;
use panewise_runner::plan::Plan;
use panewise_runner::stage::Stage;
use panewise_runner::status::Ending;
use panewise_runner::sync::lock;
use panewise_runner::task::{self, Clock, JobSignals, Task, Turn};
use panewise_sdk::checkpoint::{Disk, Notifier};
use panewise_sdk::spill::MemoryBudget;
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Result};
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

use super::CHECKPOINTS;
use super::files::FileSystem;
use super::spill::MemorySpillStorage;

/// The number of waits of a coordinator after which its process is considered to hang.
const MAX_WAITS: i64 = 1_000_000;
/// The start of simulated time. It is the year 2100, so that no real data seems to be from the
/// future.
const START_MICROS: i64 = 4_102_444_800_000_000;
/// The simulated time that one turn of a task, or one wait of the coordinator, takes.
const TURN_MICROS: i64 = 1_000;

/// The disk, the clock and the random generator that the processes of one simulation share.
pub(super) struct SharedSimulation {
    state: Mutex<WorldState>,
    /// The condition that is signalled when [`WorldState::run_queue`] changes.
    run_queue_changed: Condvar,
    /// The simulated wall clock, in microseconds since the epoch.
    now_micros: Arc<AtomicI64>,
}

/// The part of a [`SharedSimulation`] that is behind its lock.
pub(super) struct WorldState {
    pub(super) random: SmallRng,
    pub(super) files: FileSystem,
    /// A hash of every call to the disk.
    pub(super) trace: DefaultHasher,
    /// The number of faults that may still be injected.
    pub(super) faults_left: u32,
    /// The probability of a fault at each scheduling point.
    pub(super) fault_rate: f64,
    /// Whether a simulated consumer of the job's output (the *reader*) removes the sink's output
    /// files (*part files*) as they appear.
    pub(super) reader_takes_files: bool,
    /// The number of crashes so far, with or without a power cut.
    pub(super) crashes: u32,
    power_cuts: u32,
    /// The random ids (`token`) of the processes that are alive, which run one at a time. Only the
    /// first process in the list runs.
    run_queue: Vec<u32>,
}

impl SharedSimulation {
    /// Returns a simulation with an empty disk and no faults.
    pub(super) fn new(random: SmallRng) -> Arc<Self> {
        let state = WorldState {
            random,
            files: FileSystem::default(),
            trace: DefaultHasher::default(),
            faults_left: 0,
            fault_rate: 0.0,
            reader_takes_files: false,
            crashes: 0,
            power_cuts: 0,
            run_queue: Vec::new(),
        };
        Arc::new(Self {
            state: Mutex::new(state),
            run_queue_changed: Condvar::new(),
            now_micros: Arc::new(AtomicI64::new(START_MICROS)),
        })
    }

    pub(super) fn state(&self) -> MutexGuard<'_, WorldState> {
        lock(&self.state)
    }

    pub(super) fn pass_time(&self, micros: i64) {
        self.now_micros.fetch_add(micros, SeqCst);
    }

    /// Blocks until the process with this token is first in the run queue.
    fn wait_for_turn(&self, token: u32) {
        self.run_queue_changed.notify_all();
        let state = self.run_queue_changed.wait_while(self.state(), |state| {
            state.run_queue.first().is_some_and(|&first| first != token)
        });
        drop(state.unwrap_or_else(PoisonError::into_inner));
    }
}

impl WorldState {
    /// Kills every process, and loses some of the data that was not synced.
    pub(super) fn cut_power(&mut self) {
        self.power_cuts += 1;
        self.files.cut_power(&mut self.random);
    }
}

/// A function that is called before each turn of a task, and returns whether the task may run.
pub(super) type TaskGate = Box<dyn Fn(&Process, &Task) -> bool + Send + Sync>;

/// A handle on a simulated process. The handle also gives the job its clock and memory budget
/// (`Environment`), runs its tasks (`Host`), and is its `Disk`.
#[derive(Clone)]
pub(super) struct Process(Arc<ProcessState>);

/// The state that the handles on one [`Process`] share.
pub(super) struct ProcessState {
    pub(super) simulation: Arc<SharedSimulation>,
    /// The job's validated pipeline, divided into chains of steps.
    pub(super) plan: Plan,
    /// A random number that identifies the process.
    token: u32,
    /// The handle through which the job is told to stop or to take a savepoint.
    pub(super) control: ControlHandle,
    /// Whether the process has crashed or ended.
    is_dead: AtomicBool,
    /// The simulation's count of power cuts when the process started. The next cut kills the
    /// process.
    power_cuts_at_start: u32,
    /// The number of times that the coordinator has waited.
    wait_count: AtomicI64,
    running: Mutex<Option<RunningTasks>>,
    task_gate: Option<TaskGate>,
}

/// The unfinished tasks of the current attempt.
struct RunningTasks {
    tasks: Vec<Task>,
    signals: Arc<JobSignals>,
}

impl std::ops::Deref for Process {
    type Target = ProcessState;

    fn deref(&self) -> &ProcessState {
        &self.0
    }
}

impl Process {
    /// Creates a process, and adds it to the end of the run queue.
    pub(super) fn new(
        simulation: &Arc<SharedSimulation>,
        mut plan: Plan,
        task_gate: Option<TaskGate>,
    ) -> Self {
        let mut state = simulation.state();
        let token = state.random.random();
        state.run_queue.push(token);
        // Keep operators from using random seeds of their own.
        plan.make_repeatable();
        Self(Arc::new(ProcessState {
            simulation: Arc::clone(simulation),
            plan,
            token,
            control: ControlHandle::default(),
            is_dead: AtomicBool::new(false),
            power_cuts_at_start: state.power_cuts,
            wait_count: AtomicI64::new(0),
            running: Mutex::new(None),
            task_gate,
        }))
    }

    /// Runs the job, and returns how it ended. Returns `None` if the process crashed.
    pub(super) fn run(&self) -> Option<Result<Ending>> {
        self.simulation.wait_for_turn(self.token);
        let result = Error::catch(|| coordinator::run(&self.plan, &self.control, self));
        let outcome = self.is_alive().then_some(result);
        self.is_dead.store(true, SeqCst);
        // The tasks hold handles on the process, so they are dropped to break the cycle.
        *lock(&self.running) = None;
        self.plan.close_connectors();
        self.stop_taking_turns();
        outcome
    }

    /// Removes this process from the run queue, so that other processes do not wait for it.
    pub(super) fn stop_taking_turns(&self) {
        self.simulation
            .state()
            .run_queue
            .retain(|&token| token != self.token);
        self.simulation.run_queue_changed.notify_all();
    }

    pub(super) fn is_alive(&self) -> bool {
        !self.is_dead.load(SeqCst) && self.simulation.state().power_cuts == self.power_cuts_at_start
    }

    /// Kills this process. The disk keeps all its data.
    fn crash(&self) {
        self.is_dead.store(true, SeqCst);
        self.simulation.state().crashes += 1;
    }

    /// Kills every process. The disk loses some of the data that was not synced.
    pub(super) fn crash_with_power_cut(&self) {
        self.crash();
        self.simulation.state().cut_power();
    }

    /// Returns a random number below `limit`.
    pub(super) fn random_below(&self, limit: usize) -> usize {
        self.simulation.state().random.random_range(0..limit)
    }

    /// Gives up to `turns` turns to random tasks. Does nothing if the caller is itself a task.
    fn run_tasks(&self, turns: usize) {
        // The lock is held while a task runs, so a call from a task fails to take it.
        let Ok(mut running) = self.running.try_lock() else {
            return;
        };
        let Some(RunningTasks { tasks, signals }) = running.as_mut() else {
            return;
        };
        for _ in 0..turns {
            if tasks.is_empty() || !self.is_alive() {
                break;
            }
            let chosen = self.random_below(tasks.len());
            let may_run = match &self.task_gate {
                Some(gate) => gate(self, &tasks[chosen]),
                None => true,
            };
            if may_run {
                let turn = tasks[chosen].poll_turn(&mut Context::from_waker(Waker::noop()));
                if turn == Poll::Ready(Turn::Done) {
                    tasks.remove(chosen);
                }
            }
            self.simulation.pass_time(TURN_MICROS);
        }
        if tasks.is_empty() {
            // Tell the coordinator that every task has ended.
            signals.runner_returned(Ok(()));
            *running = None;
        }
    }

    /// Randomly lets another process run, lets the reader take a file, and injects a fault.
    ///
    /// Returns whether the next call to the disk must fail, or an error if the process is dead.
    pub(super) fn inject_faults(&self) -> io::Result<bool> {
        let mut state = self.simulation.state();
        if state.run_queue.len() > 1 && state.random.random_ratio(1, 30) {
            state.run_queue.rotate_left(1);
            drop(state);
            self.simulation.wait_for_turn(self.token);
            state = self.simulation.state();
        }
        if state.reader_takes_files && state.random.random_ratio(1, 4) {
            state.files.take_part_file();
        }
        let fault_kind = state.random.random_range(0..10);
        let fault_rate = state.fault_rate;
        let injects_fault = state.faults_left > 0 && state.random.random_bool(fault_rate);
        if injects_fault {
            state.faults_left -= 1;
        }
        drop(state);

        if injects_fault && self.is_alive() {
            match fault_kind {
                0..3 => self.crash_with_power_cut(),
                3..5 => self.crash(),
                5 => self.control.stop(),
                6 => {
                    let path = format!("{CHECKPOINTS}/savepoint-{}", self.random_below(1 << 30));
                    // Nothing waits for the savepoint's result.
                    drop(self.control.request_savepoint(Some(path)));
                }
                // The remaining three in ten faults fail the disk call.
                _ => return Ok(true),
            }
        }
        if !self.is_alive() {
            return Err(io::Error::other("the simulated process has crashed"));
        }
        Ok(false)
    }

    /// Performs one call to the disk, as a scheduling point. A call that fails may or may not have
    /// had its effect. The second argument of `operation` says whether the call succeeds.
    fn disk_call<T>(
        &self,
        name: &str,
        path: &Path,
        operation: impl FnOnce(&mut WorldState, bool) -> io::Result<T>,
    ) -> io::Result<T> {
        // The disk is slow, so tasks may run during the call.
        let turns = [0, 0, 0, 1, 2, 20][self.random_below(6)];
        self.run_tasks(turns);
        let fails = self.inject_faults()?;
        let mut state = self.simulation.state();
        (self.token, name, path, fails).hash(&mut state.trace);
        if !fails {
            return operation(&mut state, true);
        }
        let has_effect: bool = state.random.random();
        if has_effect {
            _ = operation(&mut state, false);
        }
        Err(io::Error::other("a simulated fault"))
    }

    /// Creates or appends to a file with `operation`. A write that fails may leave a prefix of its
    /// bytes, as on a full disk.
    fn write(
        &self,
        file: &Path,
        bytes: &[u8],
        operation: fn(&mut FileSystem, &Path, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.disk_call("write", file, |state, succeeds| {
            let written = if succeeds {
                bytes
            } else {
                &bytes[..state.random.random_range(0..=bytes.len())]
            };
            written.hash(&mut state.trace);
            operation(&mut state.files, file, written)
        })
    }
}

impl Environment for Process {
    fn now(&self) -> Timestamp {
        Timestamp::from_micros(self.simulation.now_micros.load(SeqCst))
    }

    fn disk(&self) -> Arc<dyn Disk> {
        Arc::new(self.clone())
    }

    fn budget(&self, options: &RunOptions, _: &Notifier) -> Arc<MemoryBudget> {
        let limit = options
            .memory_limit
            .map_or(usize::MAX, |bytes| bytes as usize);
        MemoryBudget::new(limit, Box::new(MemorySpillStorage))
    }

    fn token(&self) -> u32 {
        self.token
    }
}

impl Host for Process {
    fn has_threads(&self) -> bool {
        false
    }

    fn start(&self, stages: Vec<Vec<Stage>>, signals: Arc<JobSignals>) -> Result<()> {
        let clock = Clock::Simulated(Arc::clone(&self.simulation.now_micros));
        // This connects the stages (chains of steps) with queues. The 0 says that the tasks are not
        // scheduled in rounds.
        let tasks_by_stage = task::connect(&self.plan, stages, &signals, &clock, 0);
        let tasks = tasks_by_stage.into_iter().flatten().collect();
        *lock(&self.running) = Some(RunningTasks { tasks, signals });
        Ok(())
    }

    fn wait(&self, _: Timestamp) -> Result<()> {
        let earlier_waits = self.wait_count.fetch_add(1, SeqCst);
        if earlier_waits > MAX_WAITS {
            self.simulation.state().faults_left = 0;
            return Err(
                Error::refused("never_ends", "the simulated job does not end")
                    .help("give the job finite inputs that wait for nothing"),
            );
        }
        self.run_tasks(1 + self.random_below(8));
        self.simulation.pass_time(TURN_MICROS);
        // A wait makes no call to the disk, so a disk fault has no effect here.
        self.inject_faults().map_err(Error::failed)?;
        Ok(())
    }

    /// Returns a notifier that discards the job's notices to the user.
    fn notifier(&self) -> Notifier {
        Arc::new(|_| ())
    }
}

impl Disk for Process {
    fn create_folder(&self, folder: &Path) -> io::Result<()> {
        self.disk_call("create_folder", folder, |_, _| Ok(()))
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        self.disk_call("list", folder, |state, _| {
            let mut names = state.files.list(folder);
            names.shuffle(&mut state.random);
            Ok(names)
        })
    }

    fn create(&self, file: &Path, bytes: &[u8]) -> io::Result<()> {
        self.write(file, bytes, FileSystem::create)
    }

    fn append(&self, file: &Path, bytes: &[u8]) -> io::Result<()> {
        self.write(file, bytes, FileSystem::append)
    }

    fn open(&self, file: &Path) -> io::Result<Box<dyn Read + Send>> {
        let bytes = self.disk_call("open", file, |state, _| state.files.read(file))?;
        Ok(Box::new(Cursor::new(bytes)))
    }

    fn sync(&self, file: &Path) -> io::Result<()> {
        self.disk_call("sync", file, |state, succeeds| {
            state.files.sync(file, succeeds)
        })
    }

    fn sync_folder(&self, folder: &Path) -> io::Result<()> {
        self.disk_call("sync_folder", folder, |state, _| {
            state.files.sync_folder(folder);
            Ok(())
        })
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.disk_call("rename", to, |state, _| state.files.rename(from, to))
    }

    fn replace(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.disk_call("replace", to, |state, _| state.files.replace(from, to))
    }

    fn remove(&self, file: &Path) -> io::Result<()> {
        self.disk_call("remove", file, |state, _| {
            state.files.remove(file);
            Ok(())
        })
    }
}
