//! Describes a graph as plain data, without its closures.

use serde::{Deserialize, Serialize};

use super::{Graph, Kind, Port};
use crate::error::StepLabel;
use crate::model::window::Strategy;

/// The serializable part of a pipeline. A description can be printed, stored and compared.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    /// The steps, in topological order.
    pub steps: Vec<StepDescription>,
}

/// One step of a [`Description`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepDescription {
    /// The step's name and source location.
    #[serde(flatten)]
    pub label: StepLabel,
    /// The kind of step, such as `source`, `map`, `grouping` or `sink`.
    pub kind: String,
    /// The collections that the step reads, each as the position of a step and the number of one of
    /// that step's outputs.
    pub inputs: Vec<Port>,
    /// Whether the step's input is bounded.
    pub bounded: bool,
    /// The window, trigger and other settings, if the step is a grouping (groups or combines by key
    /// and window).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strategy: Option<Strategy>,
}

impl Graph {
    /// Returns the graph as plain data.
    pub fn describe(&self) -> Description {
        let steps = self.steps.iter().map(|step| {
            let kind = match step.kind {
                Kind::Source(_) => "source",
                Kind::Map(_) => "map",
                Kind::Retime { .. } => "timestamps",
                Kind::ToChangelog | Kind::Upserts => "changelog",
                Kind::FromChanges => "changes",
                Kind::FinalValues => "final_values",
                Kind::Flatten => "flatten",
                Kind::Window(_) => "window",
                Kind::Reshuffle => "reshuffle",
                Kind::Grouping => "grouping",
                Kind::Keyed { .. } => "keyed",
                Kind::Side { .. } => "side_input",
                Kind::Async => "async",
                Kind::ProcessingTimeStamps => "timestamps",
                Kind::Sink(_) => "sink",
            };
            StepDescription {
                label: step.label.clone(),
                kind: kind.into(),
                inputs: step.inputs.clone(),
                bounded: step.input.bounded,
                strategy: matches!(step.kind, Kind::Grouping).then(|| step.input.strategy.clone()),
            }
        });
        Description {
            steps: steps.collect(),
        }
    }
}
