//! The scheduler of the runners `direct` and `microbatch`, which works in rounds.
//!
//! A *task* is one instance of a stage (a chain of steps between two shuffles), and a *turn* is one
//! bounded piece of a task's work. A *round* is a sequence of *phases*. In the first phase the
//! sources read some input. Each later phase runs one stage over all the input that has been sent
//! to it. The *workers*, which are threads, run the tasks of a phase in parallel, and all finish
//! that phase before the next begins.
//!
//! A task always runs on the same worker, so that its state stays in one core's cache.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use panewise_runner::task::{Task, Turn};

/// The most turns that a task without a source gets in one round, so that it cannot starve the
/// other tasks.
const MAX_TURNS_PER_ROUND: usize = 4096;

/// The waker of every task, which unparks the scheduler's thread.
struct SchedulerWaker {
    /// Whether a task has been woken since the scheduler last checked. The thread's own unpark
    /// token is not enough, because user code on the same thread can consume that token.
    is_woken: AtomicBool,
    scheduler: Thread,
}

impl SchedulerWaker {
    /// Parks the scheduler's thread until a task has been woken.
    fn wait(&self) {
        while !self.is_woken.swap(false, SeqCst) {
            thread::park();
        }
    }
}

impl Wake for SchedulerWaker {
    fn wake(self: Arc<Self>) {
        let was_woken = self.is_woken.swap(true, SeqCst);
        if !was_woken {
            self.scheduler.unpark();
        }
    }
}

/// The tasks that run in parallel in one part of a round.
struct Phase {
    /// The unfinished tasks of each worker, indexed by worker.
    tasks_by_worker: Vec<Mutex<Vec<Task>>>,
}

impl Phase {
    /// Assigns the tasks to the workers in round-robin order.
    fn new(tasks: Vec<Task>, workers: usize) -> Self {
        let mut tasks_by_worker: Vec<_> = (0..workers).map(|_| Vec::new()).collect();
        for (index, task) in tasks.into_iter().enumerate() {
            tasks_by_worker[index % workers].push(task);
        }
        Self {
            tasks_by_worker: tasks_by_worker.into_iter().map(Mutex::new).collect(),
        }
    }

    /// Locks the unfinished tasks of one worker.
    fn tasks_of(&self, worker: usize) -> MutexGuard<'_, Vec<Task>> {
        self.tasks_by_worker[worker]
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether all the tasks of the phase are done.
    fn is_done(&self) -> bool {
        (0..self.tasks_by_worker.len()).all(|worker| self.tasks_of(worker).is_empty())
    }

    /// Gives each task of one worker its turns, and drops the tasks that are done. Returns whether
    /// any task made progress.
    fn run_worker(&self, worker: usize, source_batches: usize, waker: &Waker) -> bool {
        let mut made_progress = false;
        self.tasks_of(worker).retain_mut(|task| {
            let max_turns = if task.reads_source() {
                source_batches
            } else {
                MAX_TURNS_PER_ROUND
            };
            for _ in 0..max_turns {
                let Poll::Ready(turn) = task.poll_turn(&mut Context::from_waker(waker)) else {
                    break;
                };
                made_progress = true;
                if turn == Turn::Done {
                    return false;
                }
            }
            true
        });
        made_progress
    }
}

/// Runs rounds until every task is done, and sleeps while no task can make progress.
///
/// `stages` holds the tasks of each stage. A source task reads at most `source_batches` batches in
/// a round. `run_on_each_worker` must call its argument once on each worker, with the index of that
/// worker, and return whether any of the calls returned true.
pub(crate) fn run(
    stages: Vec<Vec<Task>>,
    workers: usize,
    source_batches: usize,
    run_on_each_worker: impl Fn(&(dyn Fn(usize) -> bool + Sync)) -> bool,
) {
    let (source_stages, other_stages): (Vec<_>, Vec<_>) = stages
        .into_iter()
        .partition(|tasks| tasks.iter().all(Task::reads_source));
    let source_tasks = source_stages.into_iter().flatten().collect();
    let mut phases = vec![Phase::new(source_tasks, workers)];
    for tasks in other_stages {
        phases.push(Phase::new(tasks, workers));
    }

    let scheduler_waker = Arc::new(SchedulerWaker {
        is_woken: AtomicBool::new(false),
        scheduler: thread::current(),
    });
    let waker = Waker::from(Arc::clone(&scheduler_waker));
    loop {
        let mut made_progress = false;
        for phase in &phases {
            made_progress |=
                run_on_each_worker(&|worker| phase.run_worker(worker, source_batches, &waker));
        }
        phases.retain(|phase| !phase.is_done());
        if phases.is_empty() {
            return;
        }
        if !made_progress {
            scheduler_waker.wait();
        }
    }
}
