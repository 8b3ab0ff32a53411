//! What each step's consumers need of it, which is inferred from the sinks backwards.

use super::{Kind, Mapping, Step};

/// What the steps after a collection need of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct DownstreamNeeds {
    /// A step goes by the order of arrival, so the input must be read in order and stay so.
    pub order: bool,
    /// A grouping follows, so the watermark must be held back for panes that are still to come.
    pub progress: bool,
    /// A step has timers of the user's, which at the end of the input go by its greatest event time.
    pub(crate) greatest_time: bool,
    /// A step other than a grouping can tell whether windows have been assigned.
    pub(crate) windows: bool,
    /// A step can tell a window's earlier panes from their absence.
    pub(super) every_pane: bool,
    /// A step wants only each window's last pane.
    pub(super) last_pane: bool,
}

/// What a step needs of its input, given what is needed of its output.
fn of_input(kind: &Kind, side: usize, output: DownstreamNeeds) -> DownstreamNeeds {
    let whole = DownstreamNeeds {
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
        Kind::Changelog | Kind::Upserts | Kind::Sink(_) | Kind::Source(_) => whole,
        Kind::Keyed(spec, _) => DownstreamNeeds {
            order: spec.needs_order[side],
            progress: true,
            greatest_time: output.greatest_time || spec.has_user_timers,
            ..whole
        },
        Kind::Side { .. } => DownstreamNeeds {
            order: output.order && side == 0,
            progress: true,
            ..whole
        },
        Kind::Async | Kind::Stamp => whole,
        Kind::Changes => DownstreamNeeds {
            order: true,
            ..whole
        },
        Kind::Finals => DownstreamNeeds {
            every_pane: false,
            last_pane: true,
            ..whole
        },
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

/// Fills in the needs of each step.
pub(super) fn infer(steps: &mut [Step]) {
    for index in (0..steps.len()).rev() {
        for (side, port) in steps[index].inputs.clone().into_iter().enumerate() {
            let needed = of_input(&steps[index].kind, side, steps[index].needs);
            let Step { kind, needs, .. } = &mut steps[port.step];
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
