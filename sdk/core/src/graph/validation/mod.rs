//! Validates a pipeline before it reads any input. A pipeline fails validation if it would lose
//! data, count data twice or never produce a result.
//!
//! Each error says what would go wrong and how to fix it. An error is printed after the name of its
//! step, so "it" in a message means that step.
//!
//! `Error::refused` creates a validation error from a code and a cause. A *grouping* is a step that
//! groups or combines by key and window. A sink's *rejects* are the records that it could not
//! write.

mod groupings;
mod keyed;
mod views;

use super::{Graph, Kind, Port, Step};
use crate::connector::sink::OutputFiles;
use crate::connector::source::SourceInfo;
use crate::error::{Error, Result};
use crate::model::window::Window;

/// Returns the first validation error of each step, in the order of the steps.
pub(super) fn validate(graph: &Graph) -> Vec<Error> {
    let steps = graph.steps.iter().enumerate();
    steps
        .filter_map(|(index, step)| {
            check(graph, index, step)
                .err()
                .map(|error| error.in_step(&step.label))
        })
        .collect()
}

/// Returns a validation error if `condition` is true.
fn refuse_if(condition: bool, code: &'static str, cause: &str, help: &str) -> Result<()> {
    if condition {
        Err(Error::refused(code, cause).help(help))
    } else {
        Ok(())
    }
}

/// Applies the rules for the step's kind, and checks that all the step's outputs are read.
fn check(graph: &Graph, index: usize, step: &Step) -> Result<()> {
    refuse_if(
        // Rejects may pass only through element-wise steps, to a sink that does not keep each pane
        // until it is retracted.
        step.takes_rejects
            && !(matches!(step.kind, Kind::Map(_))
                || step.sink().is_some_and(|sink| !sink.needs_retractions)),
        "rejects_need_sink",
        "it reads the rejects of a sink, which can come after the job's last checkpoint, when no step can keep state",
        "let only element-wise steps, such as `map` and `filter`, come between `rejects` and its `write`",
    )?;
    match &step.kind {
        Kind::Window(window) => {
            check_window(window)?;
            refuse_if(
                step.input.has_sliding_copies && window.function.is_some() && !window.keeps_copies,
                "rewindow_sliding",
                "its input has a copy of each element in each of several sliding windows, so the new windows would count \
                 elements several times",
                "group the elements first, or branch off before the sliding windows; if the copies are wanted, call \
                 `keeping_copies()` on this `Window`, or on one in between",
            )?;
        }
        Kind::Grouping => {
            groupings::check_strategy(&step.input)?;
            for origin in &step.input.origins {
                groupings::check_chained(origin, &step.input)?;
            }
            // A grouping's second output, if it has one, holds its too-late elements.
            groupings::check_required_settings(&step.input, step.outputs.len() > 1)?;
        }
        // `bound` is how far back the step may move an element's event time.
        Kind::Retime { bound } => refuse_if(
            bound.is_none() && !step.input.bounded,
            "unbounded_time_shift",
            "it could move a stream's elements behind the watermark, where they would be too late",
            "use `with_timestamps_within`, which holds the watermark back by a bound that you state, or set the \
             time at the source with `event_time`",
        )?,
        Kind::Keyed {
            spec,
            keeps_too_late,
        } => keyed::check_keyed_step(spec, *keeps_too_late, step)?,
        Kind::Side { is_list, .. } => keyed::check_side_input(*is_list, step)?,
        Kind::Async | Kind::ProcessingTimeStamps => keyed::check_no_retractions(&step.input)?,
        // `final_values` keeps each window's final result, `upserts` turns panes into upserts and
        // deletes, and `FromChanges` turns change records into insertions and retractions.
        Kind::FinalValues => views::check_final_values(&step.input)?,
        Kind::Upserts => views::check_upserts(&step.input)?,
        Kind::FromChanges => views::check_changes(&step.input)?,
        Kind::Sink(info) => {
            views::check_sink(info, &step.input, &graph.steps[..index])?;
            if let Some(files) = &info.files {
                check_output_is_not_input(graph, files)?;
            }
        }
        _ => {}
    }
    check_outputs_are_read(graph, index, step)
}

/// Checks that some step reads each output of `step`.
fn check_outputs_are_read(graph: &Graph, index: usize, step: &Step) -> Result<()> {
    let is_unread = |&output: &usize| {
        let port = Port {
            step: index,
            output,
        };
        graph.consumers(port).next().is_none()
    };
    let Some(output) = (0..step.outputs.len()).find(is_unread) else {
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

/// Checks that a sink's files are not among the job's inputs, and would not become inputs when the
/// job is run again.
fn check_output_is_not_input(graph: &Graph, files: &OutputFiles) -> Result<()> {
    // `pattern` is the path or glob that a file source reads, and `would_read` returns whether it
    // matches the sink's files.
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

/// Checks the window function and the trigger that a `window_into` step sets.
fn check_window(window: &Window) -> Result<()> {
    let invalid = |what: &str, problem| {
        Error::refused(
            "invalid",
            format_args!("the {what} is not valid: {problem}"),
        )
        .help(format_args!("correct the {what} where this step states it"))
    };
    if let Some(function) = &window.function {
        function
            .validate()
            .map_err(|problem| invalid("window", problem))?;
    }
    if let Some(trigger) = &window.trigger {
        trigger
            .validate()
            .map_err(|problem| invalid("trigger", problem))?;
    }
    Ok(())
}
