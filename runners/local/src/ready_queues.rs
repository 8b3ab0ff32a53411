//! The queues from which the threads of the runner `streaming` take the tasks that are ready to
//! run.
//!
//! A *task* is one instance of a stage (a chain of steps between two shuffles), and a *turn* is one
//! short piece of a task's work. Two rules keep data in the cache of the core that made it:
//!
//! - Each task has a home thread. Another thread *steals* a turn only if it has nothing else to do.
//! - A task that reads a source lets other tasks go first, so a batch is processed before more is
//!   read.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

/// The most turns of other tasks that go before a task that reads a source. The limit keeps a busy
/// step from starving the sources of other branches.
const SOURCE_DELAY_TURNS: u64 = 16;

/// The facts about a task that decide where and when it runs.
pub(crate) struct Affinity {
    pub(crate) home_thread: usize,
    pub(crate) reads_source: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TaskState {
    /// The task has nothing to do until it is woken.
    Waiting,
    Queued,
    Running,
    /// The task was woken during its turn, so it needs another.
    RunningAndWoken,
    Done,
}

/// The ready tasks whose home is one thread.
#[derive(Default)]
struct Queue {
    /// A pair for each task: its position in the running order (lowest first), and its index.
    tasks: BinaryHeap<Reverse<(u64, usize)>>,
    /// The number of times that a task has been added.
    added: u64,
}

struct State {
    tasks: Vec<TaskState>,
    /// The queues, indexed by thread.
    queues: Vec<Queue>,
    sleeping_threads: Vec<usize>,
    unfinished_tasks: usize,
    is_aborted: bool,
}

/// The ready tasks of all threads. A task is known by its index in the list of affinities.
pub(crate) struct ReadyQueues {
    affinities: Vec<Affinity>,
    state: Mutex<State>,
    /// The condition on which each thread sleeps.
    wakeups: Vec<Condvar>,
}

impl ReadyQueues {
    /// Creates the queues, with every task ready.
    pub(crate) fn new(affinities: Vec<Affinity>, threads: usize) -> Self {
        let queues = Self {
            state: Mutex::new(State {
                tasks: vec![TaskState::Waiting; affinities.len()],
                queues: (0..threads).map(|_| Queue::default()).collect(),
                sleeping_threads: Vec::new(),
                unfinished_tasks: affinities.len(),
                is_aborted: false,
            }),
            wakeups: (0..threads).map(|_| Condvar::new()).collect(),
            affinities,
        };
        for task in 0..queues.affinities.len() {
            queues.wake_task(task);
        }
        queues
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes sure that a task gets another turn, unless it is done.
    pub(crate) fn wake_task(&self, task: usize) {
        let mut state = self.lock();
        match state.tasks[task] {
            TaskState::Waiting => {
                self.enqueue(&mut state, task);
                self.wake_thread(&mut state, self.affinities[task].home_thread);
            }
            TaskState::Running => state.tasks[task] = TaskState::RunningAndWoken,
            TaskState::Queued | TaskState::RunningAndWoken | TaskState::Done => {}
        }
    }

    fn enqueue(&self, state: &mut State, task: usize) {
        let affinity = &self.affinities[task];
        let delay = if affinity.reads_source {
            SOURCE_DELAY_TURNS
        } else {
            0
        };
        let queue = &mut state.queues[affinity.home_thread];
        queue.added += 1;
        queue.tasks.push(Reverse((queue.added + delay, task)));
        state.tasks[task] = TaskState::Queued;
    }

    /// Wakes the `preferred` thread if it sleeps, and otherwise any thread that sleeps.
    fn wake_thread(&self, state: &mut State, preferred: usize) {
        let sleeping = &mut state.sleeping_threads;
        let thread = match sleeping.iter().position(|&thread| thread == preferred) {
            Some(position) => Some(sleeping.swap_remove(position)),
            None => sleeping.pop(),
        };
        if let Some(thread) = thread {
            self.wakeups[thread].notify_one();
        }
    }

    /// Waits for a task that `thread` should give a turn to. Returns `None` when the run has ended.
    /// The thread must call [`Self::end_turn`] after the turn.
    pub(crate) fn next_task(&self, thread: usize) -> Option<usize> {
        let mut state = self.lock();
        while state.unfinished_tasks > 0 && !state.is_aborted {
            // The thread's own queue is tried first.
            let mut owners = (thread..state.queues.len()).chain(0..thread);
            let next = owners.find_map(|owner| state.queues[owner].tasks.pop());
            if let Some(Reverse((_, task))) = next {
                state.tasks[task] = TaskState::Running;
                // The turn may be long, so a sleeping thread takes over any tasks that are left.
                if !state.sleeping_threads.is_empty()
                    && let Some(owner) = state
                        .queues
                        .iter()
                        .position(|queue| !queue.tasks.is_empty())
                {
                    self.wake_thread(&mut state, owner);
                }
                return Some(task);
            }
            state.sleeping_threads.push(thread);
            state = self.wakeups[thread]
                .wait_while(state, |state| state.sleeping_threads.contains(&thread))
                .unwrap_or_else(PoisonError::into_inner);
        }
        None
    }

    /// Ends a task's turn. The task is queued again if it was woken during the turn.
    pub(crate) fn end_turn(&self, task: usize, is_done: bool) {
        let mut state = self.lock();
        if is_done {
            state.tasks[task] = TaskState::Done;
            state.unfinished_tasks -= 1;
            if state.unfinished_tasks == 0 {
                self.wake_all_threads(&mut state);
            }
        } else if state.tasks[task] == TaskState::RunningAndWoken {
            self.enqueue(&mut state, task);
        } else {
            state.tasks[task] = TaskState::Waiting;
        }
    }

    /// Ends the run, although some tasks are not done.
    pub(crate) fn abort(&self) {
        let mut state = self.lock();
        state.is_aborted = true;
        self.wake_all_threads(&mut state);
    }

    fn wake_all_threads(&self, state: &mut State) {
        for thread in state.sleeping_threads.drain(..) {
            self.wakeups[thread].notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queues(tasks: &[(usize, bool)], threads: usize) -> ReadyQueues {
        let affinities = tasks.iter().map(|&(home_thread, reads_source)| Affinity {
            home_thread,
            reads_source,
        });
        ReadyQueues::new(affinities.collect(), threads)
    }

    #[test]
    fn a_thread_steals_only_when_it_has_no_task_of_its_own() {
        let queues = queues(&[(0, false), (1, true)], 2);
        assert_eq!(queues.next_task(1), Some(1));
        queues.end_turn(1, true);
        assert_eq!(queues.next_task(1), Some(0));
        queues.end_turn(0, true);
        assert_eq!(queues.next_task(0), None);
    }

    #[test]
    fn a_source_waits_for_a_busy_task_but_does_not_starve() {
        let queues = queues(&[(0, true), (0, false)], 1);
        let mut turns = 0;
        while queues.next_task(0) == Some(1) && turns < 100 {
            queues.wake_task(1);
            queues.end_turn(1, false);
            turns += 1;
        }
        assert_eq!(turns, SOURCE_DELAY_TURNS - 1);
    }

    #[test]
    fn a_sleeping_thread_takes_the_task_of_a_busy_one() {
        let queues = queues(&[(0, false), (0, false)], 2);
        assert_eq!(queues.next_task(0), Some(0));
        queues.end_turn(0, false);
        assert_eq!(queues.next_task(0), Some(1));
        std::thread::scope(|scope| {
            let thief = scope.spawn(|| queues.next_task(1));
            queues.wake_task(0);
            assert_eq!(thief.join().unwrap(), Some(0));
        });
    }
}
