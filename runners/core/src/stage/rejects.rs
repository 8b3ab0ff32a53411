//! Writes a sink's *rejects* (dead letters: the records that the sink cannot write) immediately,
//! instead of sending them through the job's queues.
//!
//! A sink's server, such as a database, rejects some records only when the sink commits its output.
//! By then the checkpoint is already durable, and the job's tasks may have finished. So the steps
//! that read the rejects are run on the caller's thread, and their sinks commit before the
//! rejecting sink does. A crash between the two commits repeats those rejects, and loses none.
//!
//! An operator answers each call with a `Flow`: `Ready` if it has processed all its input, `More`
//! if it must be resumed to emit more, and `Pending` if it waits for its waker or its deadline.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::SystemTime;

use futures::executor::block_on;
use panewise_sdk::batch::{AnyBatch, Batch};
use panewise_sdk::checkpoint::{Attempt, Barrier, Guarantee, RejectHandler, Snapshot};
use panewise_sdk::graph::{Graph, Port, StepBody};
use panewise_sdk::operator::{Context, Flow, Operator, OperatorInstance, Tuning};
use panewise_sdk::sink::{Epoch, SinkInfo};
use panewise_sdk::{Error, Result};

/// The barrier with which rejects are flushed. Rejects belong to no checkpoint, so its number is
/// below that of every checkpoint. `closes` makes sinks finish their output, such as open files.
const REJECTS_BARRIER: Barrier = Barrier {
    id: 0,
    closes: true,
    stops: false,
};

/// Returns the context of the attempt (the current run of the job) as one step sees it. A sink with
/// an output for rejects gets a handler that writes them.
pub(crate) fn attempt_for_step(
    graph: &Graph,
    step: usize,
    tuning: Tuning,
    attempt: &Attempt,
) -> Attempt {
    let has_rejects =
        graph.steps()[step].sink().is_some() && !graph.steps()[step].outputs.is_empty();
    let mut rejects: Option<RejectHandler> = None;
    if has_rejects {
        let branch = RejectBranch {
            graph: graph.clone(),
            tuning,
            attempt: attempt.clone(),
        };
        rejects = Some(Arc::new(move |values| {
            let batch = Batch {
                values,
                ..Batch::default()
            };
            branch.send(Port { step, output: 0 }, batch.into())
        }));
    }
    let mut attempt = attempt.clone();
    attempt.rejects = rejects;
    // On a cluster, `remote` sends a step's output back to the submitting program, and so must know
    // the step.
    if let Some(remote) = &mut attempt.remote {
        remote.step = step;
    }
    attempt
}

/// Runs the steps downstream of a sink's rejects. A `Port` is one output of one step, and a sink's
/// rejects are its output 0.
struct RejectBranch {
    graph: Graph,
    tuning: Tuning,
    attempt: Attempt,
}

impl RejectBranch {
    /// Sends a batch through every step that reads `port`, and through all the steps after those.
    fn send(&self, port: Port, batch: AnyBatch) -> Result<()> {
        let consumers = self.graph.consumers(port).collect::<Vec<_>>();
        let Some((&last, others)) = consumers.split_last() else {
            return Ok(());
        };
        // An output that has several consumers has a function that copies its batches.
        if let Some(clone) = self.graph.steps()[port.step].outputs[port.output] {
            for &step in others {
                self.run(step, clone(&batch))?;
            }
        }
        self.run(last, batch)
    }

    /// Runs one step on a batch, and sends on what the step emits.
    fn run(&self, step: usize, batch: AnyBatch) -> Result<()> {
        let outputs = Error::catch(|| self.run_operator(step, batch));
        for (output, batch) in
            outputs.map_err(|error| error.in_step(&self.graph.steps()[step].label))?
        {
            self.send(Port { step, output }, batch)?;
        }
        Ok(())
    }

    /// Runs a new operator for step `index` on one batch, and commits its output if it is a sink.
    /// Returns the emitted batches, each with the number of its output.
    fn run_operator(&self, index: usize, batch: AnyBatch) -> Result<Vec<(usize, AnyBatch)>> {
        let step = &self.graph.steps()[index];
        // A `Fused` step is one that needs no shuffle.
        let (StepBody::Fused(factory) | StepBody::Sink(factory, _)) = &step.body else {
            return Err(Error::failed("this step cannot take the rejects of a sink"));
        };
        let mut attempt = attempt_for_step(&self.graph, index, self.tuning, &self.attempt);
        attempt.guarantee = Guarantee::AtLeastOnce;

        let instance = OperatorInstance {
            index: 0,
            count: 1,
            senders: 0,
            sender: 0,
            step: index,
            tuning: self.tuning,
            counters: Arc::default(),
            attempt: attempt.clone(),
        };
        let at_least_once = step.sink().map(|info| {
            let mut info: SinkInfo = info.clone();
            info.guarantee = Some(Guarantee::AtLeastOnce);
            info
        });
        // The operator has one input. The 0 matters only to an operator that feeds a shuffle.
        let mut setup = step.setup(1, 0, instance);
        setup.sink = at_least_once.as_ref();

        let mut operator = factory(&setup)?;
        operator.open()?;
        let emitted = process(&mut *operator, batch)?;
        operator.finish()?;
        let mut snapshot = Snapshot::new(REJECTS_BARRIER, SystemTime::now().into());
        operator.snapshot(&mut snapshot)?;
        // A sink that publishes only when the job ends lists its staged output in `items`. No
        // checkpoint has these items, so `append` adds them to the output that the sink publishes
        // at the end. The `Epoch` only carries the items to the sink.
        if let StepBody::Sink(_, sink) = &step.body
            && !snapshot.items.is_empty()
        {
            sink.append(&Epoch::new(&attempt, &[], &snapshot.items, false))?;
        }
        Ok(emitted)
    }
}

/// Pushes a batch, resumes the operator until it has processed the batch, and then flushes it.
/// Returns the emitted batches, each with the number of its output.
fn process(operator: &mut dyn Operator, batch: AnyBatch) -> Result<Vec<(usize, AnyBatch)>> {
    let mut input = Some(batch);
    let mut emitted = Vec::new();
    let mut is_flushing = false;
    block_on(poll_fn(|task| {
        let mut cx = Context {
            now: SystemTime::now().into(),
            waker: task.waker(),
            draining: false,
            sampling: false,
            notices: &mut Vec::new(),
            emitted: &mut emitted,
        };
        loop {
            let flow = match input.take() {
                Some(batch) => operator.push(0, batch, &mut cx)?,
                None if is_flushing => operator.flush(REJECTS_BARRIER, &mut cx)?,
                None => operator.resume(&mut cx)?,
            };
            match flow {
                Flow::Pending => return Poll::Pending,
                Flow::Ready if is_flushing => return Poll::Ready(Ok::<(), Error>(())),
                Flow::Ready => is_flushing = true,
                Flow::More => {}
            }
        }
    }))?;
    Ok(emitted)
}
