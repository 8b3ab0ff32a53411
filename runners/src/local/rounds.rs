//! Scheduling in rounds. In each, every worker reads its share of the input and then takes its partition
//! of each later stage through all that has been sent to it.
//!
//! A partition stays with one worker, so that its state stays in one core's cache.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use crate::task::{Task, Turn};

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

/// Runs rounds until every task is done, and sleeps when none can work. A source reads at most `batches`
/// in a round. `round` calls its argument with each worker's number, and says whether any call did work.
pub(super) fn run(
    stages: Vec<Vec<Task>>,
    workers: usize,
    batches: usize,
    round: impl Fn(&(dyn Fn(usize) -> bool + Sync)) -> bool,
) {
    let mut shares: Vec<_> = (0..workers).map(|_| Vec::new()).collect();
    for (number, task) in stages.into_iter().flatten().enumerate() {
        shares[number % workers].push(task);
    }
    let shares: Vec<_> = shares.into_iter().map(Mutex::new).collect();
    let share = |worker: usize| shares[worker].lock().unwrap_or_else(PoisonError::into_inner);

    let alarm = Arc::new(Alarm { rung: AtomicBool::new(false), sleeper: thread::current() });
    let waker = Waker::from(Arc::clone(&alarm));
    let work = |worker: usize| {
        let (mut cx, mut worked) = (Context::from_waker(&waker), false);
        share(worker).retain_mut(|task| {
            for _ in 0..if task.reads_source() { batches } else { MOST_TURNS } {
                let Poll::Ready(turn) = task.poll_turn(&mut cx) else { break };
                worked = true;
                if turn == Turn::Done {
                    return false;
                }
            }
            true
        });
        worked
    };
    while (0..workers).any(|worker| !share(worker).is_empty()) {
        let worked = round(&work);
        while !worked && !alarm.rung.swap(false, SeqCst) {
            thread::park();
        }
    }
}
