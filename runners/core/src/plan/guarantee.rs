//! What a job can promise of each output, given its sources, its sinks and its options.

use std::fmt;

use panewise_sdk::checkpoint::Guarantee;
use panewise_sdk::graph::{Graph, Step};
use panewise_sdk::sink::{Delivery, SinkInfo};
use panewise_sdk::source::{Rereading, SourceInfo};
use panewise_sdk::{Error, Result, StepLabel};

use super::Placement;
use crate::options::RunOptions;

/// What one sink's output is like after a crash. It prints as the sentence that a job starts with.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Promise {
    /// The sink.
    pub step: StepLabel,
    /// What it can really give. `None` means that a crash may both lose and repeat elements.
    pub guarantee: Option<Guarantee>,
    /// Why that is less than was asked for.
    pub reasons: Vec<String>,
    pub index: usize,
    /// What it is run for.
    pub aim: Guarantee,
    /// Whether it commits its own output, which it must be told to finish when the job stops.
    pub commits_early: bool,
}

impl fmt::Display for Promise {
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

fn promise(
    graph: &Graph,
    index: usize,
    sink: &SinkInfo,
    run: &RunOptions,
    is_durable: bool,
) -> Result<Promise> {
    let source = |is_it: &dyn Fn(&SourceInfo) -> bool| {
        graph
            .upstream(index)
            .map(|step| &graph.steps()[step])
            .find(|step| step.source().is_some_and(is_it))
    };
    let step = graph.steps()[index].label.clone();
    let options = &run.checkpoints;
    let (mut aim, mut reasons) = (sink.aim(options.guarantee), Vec::new());
    if !is_durable
        && sink.guarantee.unwrap_or(options.guarantee) != Guarantee::AtMostOnce
        && let Some(Step { label, .. }) =
            source(&|source| source.rereading == Rereading::Redelivery)
    {
        let cause = format!(
            "without checkpoints {label} acknowledges each message on receipt, so a stop or a crash would lose those that have \
             not been written yet"
        );
        let help = "give --checkpoint-dir, or accept such losses with --guarantee at-most-once";
        return Err(Error::refused("needs_checkpoints", cause)
            .help(help)
            .in_step(&step));
    }
    if !is_durable && aim == Guarantee::ExactlyOnce && sink.delivery == Delivery::Staged {
        if let Some(Step { label, .. }) =
            source(&|source| !source.finite && source.rereading != Rereading::Never)
        {
            let cause = format!(
                "{label} never ends, so without checkpoints nothing would ever be committed"
            );
            let help = "give --checkpoint-dir, or accept duplicates after a crash with --guarantee at-least-once";
            return Err(Error::refused("needs_checkpoints", cause)
                .help(help)
                .in_step(&step));
        } else if source(&|source| !source.finite).is_some() {
            aim = Guarantee::AtMostOnce;
        }
    }

    let mut repeats = aim == Guarantee::AtLeastOnce;
    if repeats && sink.guarantee.unwrap_or(options.guarantee) == Guarantee::ExactlyOnce {
        reasons.push("it cannot hold its output back for a checkpoint".into());
    }
    if aim == Guarantee::AtMostOnce
        && !is_durable
        && source(&|source| !source.forgets(false)).is_some()
    {
        repeats = true;
        reasons.push("without --checkpoint-dir each run reads its input from the start".into());
    }
    let mut loses = aim == Guarantee::AtMostOnce && !repeats;
    if let Some(Step { label, .. }) = source(&|source| source.forgets(is_durable)) {
        loses = true;
        reasons.push(format!("{label} cannot read its input again"));
    }
    if let Some(Step { label, .. }) =
        source(&|source| is_durable && source.rereading == Rereading::Redelivery)
    {
        repeats = true;
        reasons.push(format!("{label} may be sent a message again"));
    }
    if graph.steps()[index].takes_rejects && is_durable {
        repeats = true;
        reasons.push("a server may reject a record again".into());
    }
    if sink.may_lose {
        loses = true;
        reasons.push("nothing confirms what it sends".into());
    }
    let guarantee = match (loses, repeats) {
        (false, false) => Some(Guarantee::ExactlyOnce),
        (false, true) => Some(Guarantee::AtLeastOnce),
        (true, false) => Some(Guarantee::AtMostOnce),
        (true, true) => None,
    };
    let commits_early = aim != Guarantee::ExactlyOnce && sink.delivery == Delivery::Staged;
    Ok(Promise {
        step,
        guarantee,
        reasons,
        index,
        aim,
        commits_early,
    })
}

/// The promise of each sink that has an output, or every reason why the job cannot be run so.
pub(super) fn promises(
    graph: &Graph,
    options: &RunOptions,
    placement: Placement,
) -> Result<Vec<Promise>> {
    let (mut promises, mut errors) = (Vec::new(), Vec::new());
    for (index, step) in graph.steps().iter().enumerate() {
        // On a cluster a restart is a new run of the program.
        if options.checkpoints.restarts > 0
            && !placement.is_cluster()
            && step.source().is_some_and(|source| {
                matches!(source.rereading, Rereading::InNewRun | Rereading::Never)
            })
        {
            let help = "leave out --restarts and run the program again when it fails, or use `FromIter::repeatable` for an iterator";
            errors.push(
                Error::refused(
                    "cannot_restart",
                    "it cannot go back to a checkpoint within one run",
                )
                .help(help)
                .in_step(&step.label),
            );
        }
        match step
            .sink()
            .filter(|sink| !sink.discards)
            .map(|sink| promise(graph, index, sink, options, placement.is_durable(options)))
        {
            Some(Ok(promise)) => promises.push(promise),
            Some(Err(error)) => errors.push(error),
            None => {}
        }
    }
    Error::all(errors).map(|()| promises)
}
