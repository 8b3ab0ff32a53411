//! The scheduler of the runners `direct` and `microbatch`, which works in rounds.
//!
//! A *task* is one instance of a stage (a chain of steps between two shuffles), and a *turn* is one
//! short piece of a task's work, on about one *batch* (a group of elements, like a Beam bundle). A
//! *round* is a sequence of *phases*. In the first phase the sources read some input. Each later
//! phase runs one stage over all the input that has been sent to it. A fixed set of threads run the
//! tasks of a phase in parallel, and all finish that phase before the next begins.
//!
//! A task always runs on the same thread, so that its state stays in one core's cache.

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
    /// The unfinished tasks of each thread, indexed by thread.
    tasks_by_thread: Vec<Mutex<Vec<Task>>>,
}

impl Phase {
    /// Assigns the tasks to the threads in round-robin order.
    fn new(tasks: Vec<Task>, thread_count: usize) -> Self {
        let mut tasks_by_thread: Vec<_> = (0..thread_count).map(|_| Vec::new()).collect();
        for (index, task) in tasks.into_iter().enumerate() {
            tasks_by_thread[index % thread_count].push(task);
        }
        Self {
            tasks_by_thread: tasks_by_thread.into_iter().map(Mutex::new).collect(),
        }
    }

    /// Locks the unfinished tasks of one thread.
    fn tasks_of(&self, thread_index: usize) -> MutexGuard<'_, Vec<Task>> {
        self.tasks_by_thread[thread_index]
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether all the tasks of the phase are done.
    fn is_done(&self) -> bool {
        (0..self.tasks_by_thread.len()).all(|thread_index| self.tasks_of(thread_index).is_empty())
    }

    /// Gives each task of one thread its turns, and drops the tasks that are done. Returns whether
    /// any task made progress.
    fn run_tasks_of(&self, thread_index: usize, source_batches: usize, waker: &Waker) -> bool {
        let mut made_progress = false;
        self.tasks_of(thread_index).retain_mut(|task| {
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
/// a round. `run_on_each_thread` must call its argument once on each thread, with the index of that
/// thread, and return whether any of the calls returned true.
pub(crate) fn run(
    stages: Vec<Vec<Task>>,
    thread_count: usize,
    source_batches: usize,
    run_on_each_thread: impl Fn(&(dyn Fn(usize) -> bool + Sync)) -> bool,
) {
    let (source_stages, other_stages): (Vec<_>, Vec<_>) = stages
        .into_iter()
        .partition(|tasks| tasks.iter().all(Task::reads_source));
    let source_tasks = source_stages.into_iter().flatten().collect();
    let mut phases = vec![Phase::new(source_tasks, thread_count)];
    for tasks in other_stages {
        phases.push(Phase::new(tasks, thread_count));
    }

    let scheduler_waker = Arc::new(SchedulerWaker {
        is_woken: AtomicBool::new(false),
        scheduler: thread::current(),
    });
    let waker = Waker::from(Arc::clone(&scheduler_waker));
    loop {
        let mut made_progress = false;
        for phase in &phases {
            made_progress |= run_on_each_thread(&|thread_index| {
                phase.run_tasks_of(thread_index, source_batches, &waker)
            });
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
