//! One simulated process: the real coordinator and tasks, on one thread, in a world of seeded chance.
//!
//! Each call to the disk, and each wait of the coordinator, is a point at which tasks take turns, time passes,
//! another process runs, or something goes wrong.

use std::hash::{DefaultHasher, Hash};
use std::io::{self, Cursor, Read};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use panewise_sdk::checkpoint::{Disk, Notifier};
use panewise_sdk::spill::MemoryBudget;
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Result};
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

use super::files::Files;
use super::space::InMemory;
use panewise_runner::control::ControlHandle;
use panewise_runner::coordinator::{self, Host};
use panewise_runner::environment::Environment;
use panewise_runner::options::RunOptions;
use panewise_runner::plan::Plan;
use panewise_runner::stage::Stage;
use panewise_runner::status::Ending;
use panewise_runner::sync::lock;
use panewise_runner::task::JobSignals;
use panewise_runner::task::{self, Clock, Task, Turn};

/// A process that waits more often than this is taken to hang.
const MOST_WAITS: u32 = 1_000_000;

/// Simulated time starts in the year 2100, so that no real data seems to come from the future.
const START: i64 = 4_102_444_800_000_000;

/// What the processes of one simulation share.
pub(super) struct World {
    state: Mutex<State>,
    /// Signals a change of `State::running`.
    handover: Condvar,
    micros: Arc<AtomicI64>,
}

pub(super) struct State {
    pub(super) random: SmallRng,
    pub(super) files: Files,
    /// A hash of every call to the disk.
    pub(super) trace: DefaultHasher,
    /// How many more things may go wrong, and the chance of that at each point.
    pub(super) faults_left: u32,
    pub(super) fault_rate: f64,
    /// Whether somebody takes part files away as they appear.
    pub(super) has_reader: bool,
    pub(super) crashes: u32,
    power_cuts: u32,
    /// The processes that take turns. The first is the one that runs.
    pub(super) running: Vec<u32>,
}

impl World {
    pub(super) fn new(random: SmallRng) -> Arc<Self> {
        let (files, trace) = Default::default();
        let state = State {
            random,
            files,
            trace,
            faults_left: 0,
            fault_rate: 0.0,
            has_reader: false,
            crashes: 0,
            power_cuts: 0,
            running: Vec::new(),
        };
        Arc::new(Self {
            state: Mutex::new(state),
            handover: Condvar::new(),
            micros: Arc::new(START.into()),
        })
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub(super) fn pass_time(&self, micros: i64) {
        self.micros.fetch_add(micros, SeqCst);
    }

    fn wait_for_turn(&self, token: u32) {
        self.handover.notify_all();
        let waited = self.handover.wait_while(self.state(), |state| {
            state.running.first().is_some_and(|&first| first != token)
        });
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }
}

impl State {
    pub(super) fn cut_power(&mut self) {
        self.power_cuts += 1;
        self.files.cut_power(&mut self.random);
    }
}

/// Says whether a process goes on. It may hold a task back, by saying so for that.
pub(super) type Director = Box<dyn Fn(&Process, &Task) -> bool + Send + Sync>;

#[derive(Clone)]
pub(super) struct Process(Arc<Inner>);

pub(super) struct Inner {
    pub(super) world: Arc<World>,
    pub(super) plan: Plan,
    token: u32,
    pub(super) control: ControlHandle,
    is_dead: AtomicBool,
    /// How many there had been when it started. The next one ends it.
    power_cuts: u32,
    waits: AtomicI64,
    tasks: Mutex<Option<(Vec<Task>, Arc<JobSignals>)>>,
    director: Option<Director>,
}

impl std::ops::Deref for Process {
    type Target = Inner;

    fn deref(&self) -> &Inner {
        &self.0
    }
}

impl Process {
    /// It takes its turn behind the processes that exist.
    pub(super) fn new(world: &Arc<World>, mut plan: Plan, director: Option<Director>) -> Self {
        let mut state = world.state();
        let (token, power_cuts) = (state.random.random(), state.power_cuts);
        state.running.push(token);
        plan.make_repeatable();
        let (control, is_dead, waits, tasks) = Default::default();
        Self(Arc::new(Inner {
            world: Arc::clone(world),
            plan,
            token,
            control,
            is_dead,
            power_cuts,
            waits,
            tasks,
            director,
        }))
    }

    /// Returns `None` if it has crashed.
    pub(super) fn run(&self) -> Option<Result<Ending>> {
        self.world.wait_for_turn(self.token);
        let ending = Error::catch(|| coordinator::run(&self.plan, &self.control, self));
        // The tasks hold handles on the process.
        let ending = self.is_alive().then_some(ending);
        self.is_dead.store(true, SeqCst);
        lock(&self.tasks).take();
        self.plan.close();
        self.stop_taking_turns();
        ending
    }

    /// Lets the other processes run without waiting for this one.
    pub(super) fn stop_taking_turns(&self) {
        self.world
            .state()
            .running
            .retain(|&token| token != self.token);
        self.world.handover.notify_all();
    }

    pub(super) fn is_alive(&self) -> bool {
        !self.is_dead.load(SeqCst) && self.world.state().power_cuts == self.power_cuts
    }

    pub(super) fn crash(&self, cuts_power: bool) {
        let mut state = self.world.state();
        self.is_dead.store(true, SeqCst);
        state.crashes += 1;
        if cuts_power {
            state.cut_power();
        }
    }

    /// Returns a random number below `limit`.
    pub(super) fn below(&self, limit: usize) -> usize {
        self.world.state().random.random_range(0..limit)
    }

    /// Gives turns to tasks, unless a task is what has called.
    fn work(&self, turns: usize) {
        let Ok(mut running) = self.tasks.try_lock() else {
            return;
        };
        let Some((tasks, signals)) = running.as_mut() else {
            return;
        };
        for _ in 0..turns {
            if tasks.is_empty() || !self.is_alive() {
                break;
            }
            let chosen = self.below(tasks.len());
            let is_held = self
                .director
                .as_ref()
                .is_some_and(|director| !director(self, &tasks[chosen]));
            if !is_held
                && tasks[chosen].poll_turn(&mut Context::from_waker(Waker::noop()))
                    == Poll::Ready(Turn::Done)
            {
                tasks.remove(chosen);
            }
            self.world.pass_time(1_000);
        }
        if tasks.is_empty() {
            signals.runner_returned(Ok(()));
            *running = None;
        }
    }

    /// Lets things happen, and says whether the next call to the disk is to fail.
    pub(super) fn interfere(&self) -> io::Result<bool> {
        let mut state = self.world.state();
        if state.running.len() > 1 && state.random.random_ratio(1, 30) {
            state.running.rotate_left(1);
            drop(state);
            self.world.wait_for_turn(self.token);
            state = self.world.state();
        }
        if state.has_reader && state.random.random_ratio(1, 4) {
            state.files.take_part();
        }
        let (rate, kind) = (state.fault_rate, state.random.random_range(0..10));
        let is_faulty = state.faults_left > 0 && state.random.random_bool(rate);
        state.faults_left -= u32::from(is_faulty);
        drop(state);
        match kind {
            _ if !is_faulty || !self.is_alive() => {}
            0..5 => self.crash(kind < 3),
            5 => self.control.stop(),
            6 => drop(self.control.request_savepoint(Some(format!(
                "{}/savepoint-{}",
                super::CHECKPOINTS,
                self.below(1 << 30)
            )))),
            _ => return Ok(true),
        }
        if self.is_alive() {
            Ok(false)
        } else {
            Err(io::Error::other("the simulated process has crashed"))
        }
    }

    /// A call that fails has had its effect or not, by chance. `act` is told whether it is to succeed.
    fn call<T>(
        &self,
        name: &str,
        path: &Path,
        act: impl FnOnce(&mut State, bool) -> io::Result<T>,
    ) -> io::Result<T> {
        self.work([0, 0, 0, 1, 2, 20][self.below(6)]);
        let fails = self.interfere()?;
        let mut state = self.world.state();
        (self.token, name, path, fails).hash(&mut state.trace);
        if !fails {
            return act(&mut state, true);
        } else if state.random.random() {
            _ = act(&mut state, false);
        }
        Err(io::Error::other("a simulated fault"))
    }

    /// A write that fails, as on a full disk, leaves a part of its bytes.
    fn write(
        &self,
        file: &Path,
        bytes: &[u8],
        act: fn(&mut Files, &Path, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.call("write", file, |state, succeeds| {
            let bytes = if succeeds {
                bytes
            } else {
                &bytes[..state.random.random_range(0..=bytes.len())]
            };
            bytes.hash(&mut state.trace);
            act(&mut state.files, file, bytes)
        })
    }
}

impl Environment for Process {
    fn now(&self) -> Timestamp {
        Timestamp::from_micros(self.world.micros.load(SeqCst))
    }

    fn disk(&self) -> Arc<dyn Disk> {
        Arc::new(self.clone())
    }

    fn budget(&self, options: &RunOptions, _: &Notifier) -> Arc<MemoryBudget> {
        MemoryBudget::new(
            options
                .memory_limit
                .map_or(usize::MAX, |bytes| bytes as usize),
            Box::new(InMemory),
        )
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
        let tasks = task::connect(
            &self.plan,
            stages,
            &signals,
            &Clock::Simulated(Arc::clone(&self.world.micros)),
        );
        *lock(&self.tasks) = Some((tasks.into_iter().flatten().collect(), signals));
        Ok(())
    }

    fn wait(&self, _: Timestamp) -> Result<()> {
        if self.waits.fetch_add(1, SeqCst) > MOST_WAITS.into() {
            self.world.state().faults_left = 0;
            return Err(
                Error::refused("never_ends", "the simulated job does not end")
                    .help("give it finite inputs that wait for nothing"),
            );
        }
        self.work(1 + self.below(8));
        self.world.pass_time(1_000);
        self.interfere().map(drop).map_err(Error::failed)
    }

    fn notifier(&self) -> Notifier {
        Arc::new(|_| ())
    }
}

impl Disk for Process {
    fn create_folder(&self, folder: &Path) -> io::Result<()> {
        self.call("create_folder", folder, |_, _| Ok(()))
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        self.call("list", folder, |state, _| {
            let mut names = state.files.list(folder);
            names.shuffle(&mut state.random);
            Ok(names)
        })
    }

    fn create(&self, file: &Path, bytes: &[u8]) -> io::Result<()> {
        self.write(file, bytes, Files::create)
    }

    fn append(&self, file: &Path, bytes: &[u8]) -> io::Result<()> {
        self.write(file, bytes, Files::append)
    }

    fn open(&self, file: &Path) -> io::Result<Box<dyn Read + Send>> {
        Ok(Box::new(Cursor::new(self.call(
            "open",
            file,
            |state, _| state.files.read(file),
        )?)))
    }

    fn sync(&self, file: &Path) -> io::Result<()> {
        self.call("sync", file, |state, succeeds| {
            state.files.sync(file, succeeds)
        })
    }

    fn sync_folder(&self, folder: &Path) -> io::Result<()> {
        self.call("sync_folder", folder, |state, _| {
            state.files.sync_folder(folder);
            Ok(())
        })
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.call("rename", to, |state, _| state.files.rename(from, to, false))
    }

    fn replace(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.call("replace", to, |state, _| state.files.rename(from, to, true))
    }

    fn remove(&self, file: &Path) -> io::Result<()> {
        self.call("remove", file, |state, _| {
            state.files.remove(file);
            Ok(())
        })
    }
}
