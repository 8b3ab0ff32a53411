//! Infers what later steps require of each step's output, from the sinks backwards.
//!
//! A *grouping* is a step that groups or combines by key and window. A `side` is the number of one
//! of a step's inputs.

use super::{Kind, Mapping, Step};

/// The requirements that later steps place on a collection.
#[derive(Clone, Copy, Debug, Default)]
pub struct DownstreamNeeds {
    /// Whether a later step depends on the order of arrival, so that the input must be read and
    /// kept in order.
    pub order: bool,
    /// Whether a later step, such as a grouping, uses the watermark. The watermark must then be
    /// held back for panes that are still to come.
    pub progress: bool,
    /// Whether a later step has user timers, which are timers set by user code. When the input
    /// ends, those timers fire as usual up to the greatest event time of any element, so the
    /// sources must report the greatest event time that they have read.
    pub(crate) greatest_time: bool,
    /// Whether a later step other than a grouping can observe the elements' windows.
    pub(crate) windows: bool,
    /// Whether a later step can observe a window's panes before the last.
    pub(super) every_pane: bool,
    /// Whether a later step wants only each window's last pane.
    pub(super) last_pane: bool,
}

/// Returns what a step requires of input number `side`, given what is required of its output.
fn of_input(kind: &Kind, side: usize, output: DownstreamNeeds) -> DownstreamNeeds {
    // These are the requirements of a step that observes every window and every pane, as a sink
    // does, or a step that turns panes into change records (`ToChangelog`, `Upserts`).
    let observes_all = DownstreamNeeds {
        windows: true,
        every_pane: true,
        last_pane: false,
        ..output
    };
    match kind {
        Kind::Grouping => DownstreamNeeds {
            progress: true,
            every_pane: true,
            greatest_time: output.greatest_time,
            ..DownstreamNeeds::default()
        },
        Kind::ToChangelog | Kind::Upserts | Kind::Sink(_) | Kind::Source(_) => observes_all,
        Kind::Keyed { spec, .. } => DownstreamNeeds {
            order: spec.needs_order[side],
            progress: true,
            greatest_time: output.greatest_time || spec.has_user_timers,
            ..observes_all
        },
        // Input 0 is the main input, and input 1 is the side input.
        Kind::Side { needs_order, .. } => DownstreamNeeds {
            order: if side == 0 {
                output.order
            } else {
                *needs_order
            },
            progress: true,
            ..observes_all
        },
        Kind::Async | Kind::ProcessingTimeStamps => observes_all,
        // This step turns records into insertions and retractions (which cancel earlier
        // insertions), and these must stay in order.
        Kind::FromChanges => DownstreamNeeds {
            order: true,
            ..observes_all
        },
        // This step keeps only each window's final result.
        Kind::FinalValues => DownstreamNeeds {
            every_pane: false,
            last_pane: true,
            ..observes_all
        },
        // The next two arms are element-wise steps that can read an element's window or time. An
        // `InOrder` map also feeds a step that depends on the order of arrival.
        Kind::Map(Mapping::InOrder) => DownstreamNeeds {
            order: true,
            windows: true,
            ..output
        },
        Kind::Map(Mapping::WithInfo | Mapping::ValuesByWindow) | Kind::Retime { .. } => {
            DownstreamNeeds {
                windows: true,
                ..output
            }
        }
        Kind::Window(window) => DownstreamNeeds {
            windows: output.windows || window.function.is_some(),
            ..output
        },
        Kind::Map(_) | Kind::Flatten | Kind::Reshuffle => output,
    }
}

/// Fills in the `needs` of each step.
pub(super) fn infer(steps: &mut [Step]) {
    for index in (0..steps.len()).rev() {
        for (side, port) in steps[index].inputs.clone().into_iter().enumerate() {
            let needed = of_input(&steps[index].kind, side, steps[index].needs);
            let Step { kind, needs, .. } = &mut steps[port.step];
            // A grouping's output 1 holds its too-late elements, which are not panes.
            let carries_panes = !matches!(kind, Kind::Grouping) || port.output == 0;
            needs.order |= needed.order;
            needs.progress |= needed.progress;
            needs.greatest_time |= needed.greatest_time;
            needs.windows |= needed.windows;
            needs.every_pane |= needed.every_pane && carries_panes;
            needs.last_pane |= needed.last_pane && carries_panes;
        }
    }
}
