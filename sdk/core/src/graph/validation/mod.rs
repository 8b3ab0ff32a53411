//! The pipelines that are refused before they read any input, because they would lose data, count it
//! twice or never answer. Each rule says what would go wrong and how to mend it.

mod groupings;
mod keyed;
mod views;

use super::{Graph, Kind, Port, Step};
use crate::connector::sink::OutputFiles;
use crate::connector::source::SourceInfo;
use crate::error::{Error, Result};
use crate::model::trigger::Trigger;
use crate::model::window::Window;
use groupings::{chained, grouping, statements};
use views::{changes, finals, sink, upserts};

/// The first refusal of each step, in the order of the steps.
pub(super) fn of(graph: &Graph) -> Vec<Error> {
    let steps = graph.steps.iter().enumerate();
    steps
        .filter_map(|(index, step)| {
            check(graph, index, step)
                .err()
                .map(|error| error.in_step(&step.label))
        })
        .collect()
}

fn refuse_if(condition: bool, code: &'static str, cause: &str, help: &str) -> Result<()> {
    if condition {
        Err(Error::refused(code, cause).help(help))
    } else {
        Ok(())
    }
}

fn check(graph: &Graph, index: usize, step: &Step) -> Result<()> {
    refuse_if(
        step.takes_rejects
            && !(matches!(step.kind, Kind::Map(_))
                || step.sink().is_some_and(|sink| !sink.needs_retractions)),
        "rejects_need_sink",
        "it reads the rejects of a sink, which can come after the job's last checkpoint, when no step can keep state",
        "let only element-wise steps, such as `map` and `filter`, come between `rejects` and its `write`",
    )?;
    match &step.kind {
        Kind::Window(window) => {
            settings(window)?;
            refuse_if(
                step.input.has_copies && window.function.is_some() && !window.keeps_copies,
                "rewindow_sliding",
                "its input has a copy of each element in each of several sliding windows, so the new windows would count \
                 elements several times",
                "group the elements first, or branch off before the sliding windows; if the copies are wanted, call \
                 `keeping_copies()` on this `Window`, or on one in between",
            )?;
        }
        Kind::Grouping => {
            grouping(&step.input)?;
            step.input
                .origins
                .iter()
                .try_for_each(|origin| chained(origin, &step.input))?;
            statements(&step.input, step.outputs.len() > 1)?;
        }
        Kind::Retime { bound } => refuse_if(
            bound.is_none() && !step.input.bounded,
            "unbounded_time_shift",
            "it could move a stream's elements behind the watermark, where they would be too late",
            "use `with_timestamps_within`, which holds the watermark back by a bound that you state, or set the \
             time at the source with `event_time`",
        )?,
        Kind::Keyed(spec, keeps_too_late) => keyed::keyed(spec, *keeps_too_late, step)?,
        Kind::Side { is_list } => keyed::side(*is_list, step)?,
        Kind::Async | Kind::Stamp => keyed::plain(&step.input)?,
        Kind::Finals => finals(&step.input)?,
        Kind::Upserts => upserts(&step.input)?,
        Kind::Changes => changes(&step.input)?,
        Kind::Sink(info) => {
            sink(info, &step.input, &graph.steps[..index])?;
            info.files
                .as_ref()
                .map_or(Ok(()), |files| own_output(graph, files))?;
        }
        _ => {}
    }
    let Some(output) = (0..step.outputs.len()).find(|&output| {
        graph
            .consumers(Port {
                step: index,
                output,
            })
            .next()
            .is_none()
    }) else {
        return Ok(());
    };
    let which = if step.outputs.len() == 1 {
        "its output".into()
    } else {
        format!("its output number {}", output + 1)
    };
    Err(Error::refused(
        "unused_output",
        format_args!("nothing reads {which}, so those elements would be lost"),
    )
    .help("send the collection to `write`, `collect` or `for_each`, or call `discard` if it is not wanted"))
}

/// Refuses a sink whose files are among the job's inputs, or would be on the next run.
fn own_output(graph: &Graph, files: &OutputFiles) -> Result<()> {
    for step in &graph.steps {
        if let Some(SourceInfo {
            target: Some(pattern),
            would_read: Some(would_read),
            ..
        }) = step.source()
            && would_read(pattern, files)
        {
            let cause = format!(
                "its output would be among the job's own inputs, which {} reads",
                step.label
            );
            return Err(Error::refused("reads_own_output", cause).help("write to another path"));
        }
    }
    Ok(())
}

fn settings(window: &Window) -> Result<()> {
    let invalid = |what: &str, fault| {
        Error::refused("invalid", format_args!("the {what} is not valid: {fault}"))
            .help(format_args!("correct the {what} where this step states it"))
    };
    window
        .function
        .iter()
        .try_for_each(|function| function.validate())
        .map_err(|fault| invalid("window", fault))?;
    window
        .trigger
        .iter()
        .try_for_each(Trigger::validate)
        .map_err(|fault| invalid("trigger", fault))
}
