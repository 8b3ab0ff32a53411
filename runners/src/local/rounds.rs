//! Scheduling in rounds: the sources read a share, and then each later stage deals with all that it was sent.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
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
/// in a round. `each` applies its second argument to all the tasks of one stage, and says if any worked.
pub(super) fn run(
    mut stages: Vec<Vec<Task>>,
    batches: usize,
    each: impl Fn(&mut [Task], &(dyn Fn(&mut Task) -> bool + Sync)) -> bool,
) {
    let alarm = Arc::new(Alarm { rung: AtomicBool::new(false), sleeper: thread::current() });
    let waker = Waker::from(Arc::clone(&alarm));
    let share = |task: &mut Task| {
        let turns = if task.reads_source() { batches } else { MOST_TURNS };
        let worked = (0..turns)
            .take_while(|_| task.poll_turn(&mut Context::from_waker(&waker)) == Poll::Ready(Turn::Worked));
        worked.count() > 0 || task.is_done()
    };
    while !stages.is_empty() {
        let mut worked = false;
        stages.retain_mut(|tasks| {
            worked |= each(tasks, &share);
            tasks.retain(|task| !task.is_done());
            !tasks.is_empty()
        });
        while !worked && !alarm.rung.swap(false, SeqCst) {
            thread::park();
        }
    }
}
