//! Works out the delivery guarantee of each sink, from the job's sources, sinks and options.
//!
//! A source's `Rereading` says whether it can read its input again: `Always`, `InNewRun` (only when
//! the program is run again), by `Redelivery` of unacknowledged messages, or `Never`. A sink with
//! `Delivery::Staged` publishes its output only when it commits. A sink with `Delivery::Whole`
//! publishes only when the job ends for good. `is_durable` says whether the job has checkpoints. A
//! source is `finite` if it ends, whether it is processed in batch mode (bounded) or as a stream. A
//! source `cannot_replay` if its input is gone for good once it has been read. `Error::refused`
//! makes a validation error with the given code.

use std::fmt;

use panewise_sdk::checkpoint::Guarantee;
use panewise_sdk::graph::{Graph, Step};
use panewise_sdk::sink::{Delivery, SinkInfo};
use panewise_sdk::source::{Rereading, SourceInfo};
use panewise_sdk::{Error, Result, StepLabel};

use super::Placement;
use crate::options::RunOptions;

/// The guarantee that one sink's output has after a crash. Its `Display` form is the sentence that
/// the job prints when it starts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SinkGuarantee {
    /// The sink.
    pub step: StepLabel,
    /// The guarantee that the sink really gives. `None` means that a crash may both lose and repeat
    /// elements.
    pub guarantee: Option<Guarantee>,
    /// The reasons why `guarantee` is weaker than the guarantee that was asked for.
    pub reasons: Vec<String>,
    /// The position of the sink's step in the graph.
    pub index: usize,
    /// The guarantee that the sink tries to give, which decides when it writes and commits.
    pub target_guarantee: Guarantee,
    /// Whether the sink commits its own output without waiting for a checkpoint. Such a sink must
    /// be told to finish when the job stops.
    pub commits_early: bool,
}

impl fmt::Display for SinkGuarantee {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.guarantee {
            Some(guarantee) => write!(f, "step {} writes {guarantee}", self.step)?,
            None => write!(
                f,
                "step {} may lose or repeat elements after a crash",
                self.step
            )?,
        }
        if self.reasons.is_empty() {
            Ok(())
        } else {
            write!(f, ", because {}", self.reasons.join(" and "))
        }
    }
}

/// Returns the guarantee of the sink at step `index`, or a validation error if the sink needs
/// checkpoints and the job has none.
fn sink_guarantee(
    graph: &Graph,
    index: usize,
    sink: &SinkInfo,
    run: &RunOptions,
    is_durable: bool,
) -> Result<SinkGuarantee> {
    let upstream_source = |predicate: &dyn Fn(&SourceInfo) -> bool| {
        graph
            .upstream(index)
            .map(|step| &graph.steps()[step])
            .find(|step| step.source().is_some_and(predicate))
    };
    let step = graph.steps()[index].label.clone();
    let options = &run.checkpoints;
    let requested = sink.guarantee.unwrap_or(options.guarantee);
    // `target` is the guarantee that the sink tries to give. It differs from the requested
    // guarantee if the sink's `Delivery` cannot give that one.
    let mut target = sink.effective_guarantee(options.guarantee);
    let mut reasons = Vec::new();
    if !is_durable
        && requested != Guarantee::AtMostOnce
        && let Some(Step { label, .. }) =
            upstream_source(&|source| source.rereading == Rereading::Redelivery)
    {
        let cause = format!(
            "without checkpoints {label} acknowledges each message on receipt, so a stop or a \
             crash would lose those that have not been written yet"
        );
        let help = "give --checkpoint-dir, or accept such losses with --guarantee at-most-once";
        return Err(Error::refused("needs_checkpoints", cause)
            .help(help)
            .in_step(&step));
    }
    if !is_durable && target == Guarantee::ExactlyOnce && sink.delivery == Delivery::Staged {
        if let Some(Step { label, .. }) =
            upstream_source(&|source| !source.finite && source.rereading != Rereading::Never)
        {
            let cause = format!(
                "{label} never ends, so without checkpoints nothing would ever be committed"
            );
            let help = "give --checkpoint-dir, or accept duplicates after a crash with --guarantee \
                        at-least-once";
            return Err(Error::refused("needs_checkpoints", cause)
                .help(help)
                .in_step(&step));
        } else if upstream_source(&|source| !source.finite).is_some() {
            // The source never ends and cannot be read again, and no checkpoint will commit the
            // output. So the sink commits by itself.
            target = Guarantee::AtMostOnce;
        }
    }

    let mut may_repeat = target == Guarantee::AtLeastOnce;
    if may_repeat && requested == Guarantee::ExactlyOnce {
        reasons.push("it cannot hold its output back for a checkpoint".into());
    }
    if target == Guarantee::AtMostOnce
        && !is_durable
        && upstream_source(&|source| !source.cannot_replay(false)).is_some()
    {
        may_repeat = true;
        reasons.push("without --checkpoint-dir each run reads its input from the start".into());
    }
    let mut may_lose = target == Guarantee::AtMostOnce && !may_repeat;
    if let Some(Step { label, .. }) = upstream_source(&|source| source.cannot_replay(is_durable)) {
        may_lose = true;
        reasons.push(format!("{label} cannot read its input again"));
    }
    if let Some(Step { label, .. }) =
        upstream_source(&|source| is_durable && source.rereading == Rereading::Redelivery)
    {
        may_repeat = true;
        reasons.push(format!("{label} may be sent a message again"));
    }
    // A sink that `takes_rejects` writes the records that the other sink could not write.
    if graph.steps()[index].takes_rejects && is_durable {
        may_repeat = true;
        reasons.push("a server may reject a record again".into());
    }
    // A sink `may_lose` output if its server does not acknowledge writes.
    if sink.may_lose {
        may_lose = true;
        reasons.push("nothing confirms what it sends".into());
    }
    let guarantee = match (may_lose, may_repeat) {
        (false, false) => Some(Guarantee::ExactlyOnce),
        (false, true) => Some(Guarantee::AtLeastOnce),
        (true, false) => Some(Guarantee::AtMostOnce),
        (true, true) => None,
    };
    let commits_early = target != Guarantee::ExactlyOnce && sink.delivery == Delivery::Staged;
    Ok(SinkGuarantee {
        step,
        guarantee,
        reasons,
        index,
        target_guarantee: target,
        commits_early,
    })
}

/// Validates a job that stops by itself once a source has read all the input that is new since the
/// last run. Fails if such a job has no checkpoints to resume from, or writes a single file, which
/// would appear only when the job ends for good.
fn check_resumable_runs(graph: &Graph, is_durable: bool) -> Result<()> {
    let stops_job = |step: &&Step| step.source().is_some_and(|info| info.stops_when_caught_up);
    let Some(source) = graph.steps().iter().find(stops_job) else {
        return Ok(());
    };
    if !is_durable {
        let cause = "it reads what is new since the last run, which only a checkpoint can record";
        return Err(Error::refused("needs_checkpoints", cause)
            .help("give the same --checkpoint-dir to every run")
            .in_step(&source.label));
    }
    let is_single_file = |sink: &SinkInfo| sink.delivery == Delivery::Whole && sink.files.is_some();
    let mut errors = Vec::new();
    for step in graph.steps() {
        if step.sink().is_some_and(is_single_file) {
            let cause = format!(
                "a single file appears when the job ends for good, and with {} each run only stops",
                source.label
            );
            let help =
                "write a folder of part files with `parts()`, or `parts: true` in a job file";
            errors.push(
                Error::refused("invalid", cause)
                    .help(help)
                    .in_step(&step.label),
            );
        }
    }
    Error::all(errors)
}

/// Returns the delivery guarantee of each sink that does not discard its elements, or an error that
/// lists every reason why the job cannot run with these options.
pub(super) fn promises(
    graph: &Graph,
    options: &RunOptions,
    placement: Placement,
) -> Result<Vec<SinkGuarantee>> {
    check_resumable_runs(graph, placement.is_durable(options))?;
    let mut promises = Vec::new();
    let mut errors = Vec::new();
    for (index, step) in graph.steps().iter().enumerate() {
        // On a cluster, a restart runs the program again in new processes, so this check applies
        // only to local jobs.
        if options.checkpoints.restarts > 0
            && !placement.is_cluster()
            && step.source().is_some_and(|source| {
                matches!(source.rereading, Rereading::InNewRun | Rereading::Never)
            })
        {
            let help = "leave out --restarts and run the program again when it fails, or use \
                        `FromIter::repeatable` for an iterator";
            errors.push(
                Error::refused(
                    "cannot_restart",
                    "it cannot go back to a checkpoint within one run",
                )
                .help(help)
                .in_step(&step.label),
            );
        }
        if let Some(sink) = step.sink()
            && !sink.discards
        {
            match sink_guarantee(graph, index, sink, options, placement.is_durable(options)) {
                Ok(sink_guarantee) => promises.push(sink_guarantee),
                Err(error) => errors.push(error),
            }
        }
    }
    Error::all(errors)?;
    Ok(promises)
}
