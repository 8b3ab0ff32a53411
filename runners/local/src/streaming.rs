//! The runner `streaming`. It runs each instance of a stage as a long-lived task, on a pool of
//! threads that belongs to the job.
//!
//! A task handles each element as it arrives. Under load a task takes all the input that has
//! queued, so the batches of elements that it processes grow with the load.
//!
//! A *stage* is a chain of steps between two shuffles, like an operator chain in Flink. A *turn* is
//! one short piece of a task's work. A task's *home thread* runs the task, unless another thread
//! has nothing else to do and takes a turn of it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;

use panewise_runner::runner::{Execution, Runner};
use panewise_runner::task::{Task, Turn};
use panewise_sdk::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::ready_queues::{Affinity, ReadyQueues};

/// The runner `streaming`, which has no options of its own.
#[derive(Serialize, Deserialize)]
struct Streaming;

/// The waker of one task.
struct TaskWaker {
    queues: Arc<ReadyQueues>,
    task: usize,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.queues.wake_task(self.task);
    }
}

/// Gives turns to the ready tasks until every task is done.
fn run_thread(thread: usize, queues: &ReadyQueues, tasks: &[(Mutex<Task>, Waker)]) {
    while let Some(number) = queues.next_task(thread) {
        let (task, waker) = &tasks[number];
        let turn = task
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .poll_turn(&mut Context::from_waker(waker));
        if turn == Poll::Ready(Turn::Worked) {
            queues.wake_task(number);
        }
        queues.end_turn(number, turn == Poll::Ready(Turn::Done));
    }
}

#[typetag::serde(name = "streaming")]
impl Runner for Streaming {
    fn run(&self, execution: Execution) -> Result<()> {
        let threads = execution.plan().threads();
        let mut tasks = Vec::new();
        let mut affinities = Vec::new();
        for stage in execution.into_tasks()? {
            for (instance, task) in stage.into_iter().enumerate() {
                affinities.push(Affinity {
                    home_thread: instance % threads,
                    reads_source: task.reads_source(),
                });
                tasks.push(task);
            }
        }
        let queues = Arc::new(ReadyQueues::new(affinities, threads));
        let wakers = (0..).map(|task| {
            let queues = Arc::clone(&queues);
            Waker::from(Arc::new(TaskWaker { queues, task }))
        });
        let tasks: Vec<_> = tasks.into_iter().map(Mutex::new).zip(wakers).collect();

        let (queues, tasks) = (&*queues, &tasks[..]);
        thread::scope(|scope| {
            let mut handles = Vec::new();
            for thread in 0..threads {
                let work = move || {
                    catch_unwind(AssertUnwindSafe(|| run_thread(thread, queues, tasks)))
                        .inspect_err(|_| queues.abort())
                };
                let builder = thread::Builder::new().name("panewise-worker".into());
                handles.push(builder.spawn_scoped(scope, work).map_err(|error| {
                    queues.abort();
                    Error::failed(format_args!("cannot start {threads} threads: {error}"))
                })?);
            }
            for handle in handles {
                if !matches!(handle.join(), Ok(Ok(()))) {
                    return Err(Error::failed("a worker panicked"));
                }
            }
            Ok(())
        })
    }
}
