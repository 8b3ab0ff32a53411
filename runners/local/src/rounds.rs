//! Scheduling in rounds. In each, the workers read their shares of the input, and then take one stage
//! after another through all that has been sent to it.
//!
//! A partition stays with one worker, so that its state stays in one core's cache.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use panewise_runner::task::{Task, Turn};

/// The most turns that a task without a source gets in one round, so that no step starves the rest.
const MOST_TURNS: usize = 4096;

/// It keeps a flag of its own, since user code on the same thread can use up the thread's unpark token.
struct Alarm {
    rung: AtomicBool,
    sleeper: Thread,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        if !self.rung.swap(true, SeqCst) {
            self.sleeper.unpark();
        }
    }
}

/// Tasks that work side by side, as a share for each worker.
struct Phase(Vec<Mutex<Vec<Task>>>);

impl Phase {
    fn new(tasks: Vec<Task>, workers: usize) -> Self {
        let mut shares: Vec<_> = (0..workers).map(|_| Vec::new()).collect();
        tasks
            .into_iter()
            .enumerate()
            .for_each(|(number, task)| shares[number % workers].push(task));
        Self(shares.into_iter().map(Mutex::new).collect())
    }

    fn share(&self, worker: usize) -> MutexGuard<'_, Vec<Task>> {
        self.0[worker]
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives each task of one worker its turns, and says whether any worked.
    fn work(&self, worker: usize, batches: usize, waker: &Waker) -> bool {
        let mut worked = false;
        self.share(worker).retain_mut(|task| {
            for _ in 0..if task.reads_source() {
                batches
            } else {
                MOST_TURNS
            } {
                let Poll::Ready(turn) = task.poll_turn(&mut Context::from_waker(waker)) else {
                    break;
                };
                worked = true;
                if turn == Turn::Done {
                    return false;
                }
            }
            true
        });
        worked
    }
}

/// Runs rounds until every task is done, and sleeps when none can work. A source reads at most `batches`
/// in a round. `each_worker` calls its argument with each worker's number, and says whether any worked.
pub(super) fn run(
    stages: Vec<Vec<Task>>,
    workers: usize,
    batches: usize,
    each_worker: impl Fn(&(dyn Fn(usize) -> bool + Sync)) -> bool,
) {
    let (sources, later): (Vec<_>, Vec<_>) = stages
        .into_iter()
        .partition(|tasks| tasks.iter().all(Task::reads_source));
    let phases = [sources.into_iter().flatten().collect()]
        .into_iter()
        .chain(later);
    let mut phases: Vec<_> = phases.map(|tasks| Phase::new(tasks, workers)).collect();

    let alarm = Arc::new(Alarm {
        rung: AtomicBool::new(false),
        sleeper: thread::current(),
    });
    let waker = Waker::from(Arc::clone(&alarm));
    loop {
        let mut worked = false;
        phases.retain(|phase| {
            worked |= each_worker(&|worker| phase.work(worker, batches, &waker));
            (0..workers).any(|worker| !phase.share(worker).is_empty())
        });
        if phases.is_empty() {
            return;
        }
        while !worked && !alarm.rung.swap(false, SeqCst) {
            thread::park();
        }
    }
}
