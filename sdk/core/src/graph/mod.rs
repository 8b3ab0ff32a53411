//! A pipeline as a runner sees it: the steps in topological order, the properties of each
//! collection, and the factories that build each step's operators.
//!
//! An *operator* is the code that runs a step, in one or more parallel instances. A *batch* is a
//! group of elements that moves between operators as a unit. A *stage* is a chain of operators
//! between two shuffles. A *router* is the operator on the sending side of a shuffle, which picks
//! the receiving instance for each element.
//!
//! The *planner* divides the graph into stages. A *grouping* is a step that groups or combines by
//! key and window. A *retraction* is a flagged copy of an earlier pane, which cancels that pane,
//! and a *firing* is a new pane together with the retractions of the panes that it replaces. *Plain
//! records* are elements that later steps treat as independent data. *Rejects* are records that a
//! source cannot decode or a sink cannot write (dead letters).

mod any_source;
mod batch_codec;
pub(crate) mod builder;
mod collection;
mod collection_info;
mod describe;
pub(crate) mod keyed_spec;
mod needs;
pub mod operator;
mod pipeline;
pub(crate) mod sampler;
pub mod status;
mod validation;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::checkpoint::StateRevision;
use crate::connector::sink::{Publish, SinkInfo};
use crate::connector::source::SourceInfo;
use crate::error::{Result, StepLabel};
use crate::graph::keyed_spec::KeyedSpec;
use crate::graph::operator::{Operator, OperatorInstance};
use crate::graph::status::KeyInspector;
use crate::metrics::Metrics;
use crate::model::batch::AnyBatch;
use crate::model::window::{Mode, Window, WindowFn};

pub(crate) use crate::model::batch::Mapping;
pub use any_source::AnySource;
pub use batch_codec::BatchCodec;
pub use collection::PCollection;
pub use collection_info::CollectionInfo;
pub use describe::{Description, StepDescription};
pub use needs::DownstreamNeeds;
pub use pipeline::Pipeline;
pub use sampler::Sampler;

/// Builds one instance of an operator.
pub type OperatorFactory =
    Arc<dyn Fn(&OperatorSetup<'_>) -> Result<Box<dyn Operator>> + Send + Sync>;

/// Copies a batch of a collection that has several consumers.
pub type Cloner = fn(&AnyBatch) -> AnyBatch;

/// The arguments of an [`OperatorFactory`].
pub struct OperatorSetup<'a> {
    /// The properties of the step's inputs, combined.
    pub input: &'a CollectionInfo,
    /// The properties of each input, for a step that tells its inputs apart.
    pub input_infos: &'a [CollectionInfo],
    /// For a router, the index in `input_infos` of the input that it routes.
    pub side: usize,
    /// The requirements of later steps on this step's output.
    pub needs: DownstreamNeeds,
    /// The number of inputs of this instance.
    pub inputs: usize,
    /// The number of outputs of the step.
    pub outputs: usize,
    /// The properties of the sink, if the step is a sink.
    pub sink: Option<&'a SinkInfo>,
    /// The instance to build.
    pub instance: OperatorInstance,
}

/// One output of one step. A port identifies a collection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Port {
    /// The position of the step in the graph.
    pub step: usize,
    /// The number of the output.
    pub output: usize,
}

/// What a step does, in enough detail to infer the properties of its output and to validate it.
#[derive(Clone, Debug)]
pub(crate) enum Kind {
    /// Reads a source. Output 1, if present, holds the rejects.
    Source(SourceInfo),
    /// Derives each output element from one input element, keeping its time, window, pane and
    /// retraction flag. The `Mapping` says what the function reads and changes.
    Map(Mapping),
    /// Gives elements new times, at most `bound` earlier than their old ones.
    Retime { bound: Option<Duration> },
    /// Turns panes and retractions into plain records that describe them, as `with_panes` does.
    ToChangelog,
    /// Turns panes and retractions into upserts and deletes by key and window.
    Upserts,
    /// Turns plain records that describe changes into insertions and retractions, as
    /// `apply_changes` does.
    FromChanges,
    /// The `final_values` transform on an input without retractions. It tells the upstream grouping
    /// that only each window's last pane is needed, and sets each pane's event time to the last
    /// instant of its window.
    FinalValues,
    /// Merges several collections into one.
    Flatten,
    /// Changes the window settings.
    Window(Window),
    /// Redistributes elements among parallel instances.
    Reshuffle,
    /// Groups or combines by key and window. Output 1, if present, holds the *too-late* elements,
    /// which arrived after their window had expired.
    Grouping,
    /// Runs a function with state and timers for each key, as a stateful `DoFn` or a join does.
    Keyed {
        spec: KeyedSpec,
        /// Whether each input's too-late elements go to output 1, indexed by input number.
        keeps_too_late: [bool; 2],
    },
    /// Maps the first input with a view (as in Beam) of the second, which is the side input.
    Side {
        /// Whether the view is a list of all the side input's elements, so that no element replaces
        /// another.
        is_list: bool,
        /// Whether the side input must be read in order.
        needs_order: bool,
    },
    /// Like `Map`, but results may come later and out of order, and may differ between runs.
    Async,
    /// Gives elements the processing time as their event time, with a watermark to match.
    ProcessingTimeStamps,
    /// Writes to a sink. The output, if present, holds the rejects.
    Sink(SinkInfo),
}

/// The way that a step runs.
#[derive(Clone)]
pub enum StepBody {
    /// The step has no input, and begins a stage.
    Source(Arc<dyn AnySource>),
    /// The step runs in the same stage as its input.
    Fused(OperatorFactory),
    /// The step follows a shuffle, and begins a stage.
    Shuffled {
        /// The sending side, which runs in the input's stage. It has one output for each instance
        /// of `operator`.
        router: OperatorFactory,
        /// The receiving side, which takes the batches that the routers send.
        operator: OperatorFactory,
        /// The codec for those batches. It is `None` only for a reshuffle that the planner has
        /// added.
        batch_codec: Option<BatchCodec>,
    },
    /// The step runs in the same stage as its input, and its output is published at checkpoints or
    /// at the end of the job. The factory builds the operators that write, and `Publish` commits
    /// what they have written.
    Sink(OperatorFactory, Arc<dyn Publish>),
}

/// One step of a [`Graph`].
#[derive(Clone)]
pub struct Step {
    /// The step's name and source location.
    pub label: StepLabel,
    /// The collections that the step reads, all of which come from earlier steps.
    pub inputs: Vec<Port>,
    /// For each output, the function that copies its batches if it has several consumers.
    pub outputs: Vec<Option<Cloner>>,
    /// The way that the step runs.
    pub body: StepBody,
    /// The properties of the step's inputs, combined.
    pub input: CollectionInfo,
    /// The properties of each input. A flatten does not use them.
    pub input_infos: Vec<CollectionInfo>,
    /// The number of instances that the user has asked for.
    pub parallelism: Option<usize>,
    /// A description of the step's state, if the step has state and is not a source, a grouping or
    /// a sink.
    pub state: Option<StateInfo>,
    /// The requirements of later steps on this step's output.
    pub needs: DownstreamNeeds,
    /// The step's name without the numbers that tell repeated default names apart, and with the
    /// parts that the user chose in quotes. For example, the steps `map` and `map-2` both have the
    /// family `map`. Steps of one family may swap names when the program is edited, because the
    /// numbers follow the order in which the steps are added.
    pub family: String,
    /// The details of the grouping, if the step is a grouping.
    pub grouping: Option<GroupingInfo>,
    /// The functions that show the step's keys and values in status reports, if its input is keyed.
    pub key_inspector: Option<KeyInspector>,
    /// Whether the step's input comes from a sink's [rejects](crate::sink::Written::rejects).
    pub takes_rejects: bool,
    /// A hash of the text that [describes](crate::Pipeline::described_by) the step, if the step is
    /// defined by a text, as in a pipeline that is written in YAML.
    pub description: Option<u64>,
    pub(crate) kind: Kind,
}

/// A description of a step's state, which a restore uses to check that stored state is compatible.
#[derive(Clone)]
pub struct StateInfo {
    /// The kind of step.
    pub kind: &'static str,
    /// The names and values of the settings that must be unchanged at a restore.
    pub settings: Vec<(&'static str, String)>,
    /// Whether the windows of the step's inputs must also be unchanged.
    pub has_windows: bool,
    /// The number of the state table (one of the step's maps of keyed state) that every instance
    /// restores in full, if the step has such a table, as a step with a side input does.
    /// Checkpoints store that table's records in key group 0.
    pub shared_table: Option<usize>,
}

/// The details of a grouping that checkpoints need, besides the properties of its input.
#[derive(Clone)]
pub struct GroupingInfo {
    /// The [name](crate::combine::CombineFn::name) of the grouping's combiner.
    pub combiner: String,
    /// The functions that sample the grouping's input and output, so that a restore can detect that
    /// the user's closures between two groupings have changed.
    pub sampler: Sampler,
}

impl Step {
    /// Returns the arguments for one of this step's factories, for an instance with `inputs`
    /// inputs. For a router, `side` is the input that it routes.
    pub fn setup(
        &self,
        inputs: usize,
        side: usize,
        instance: OperatorInstance,
    ) -> OperatorSetup<'_> {
        OperatorSetup {
            input: &self.input,
            input_infos: &self.input_infos,
            side,
            needs: self.needs,
            inputs,
            outputs: self.outputs.len(),
            sink: self.sink(),
            instance,
        }
    }

    /// Returns whether an upstream firing must reach each instance of this step in one piece. If
    /// the firing were divided, a retraction could be seen without its replacement, and a result
    /// such as a sum would briefly lack that pane's value.
    pub fn takes_whole_firings(&self) -> bool {
        match self.kind {
            // The input must be the panes of a grouping of an unbounded collection, and this
            // grouping must be able to fire more than once for a window.
            Kind::Grouping => {
                self.input.arrives_in_firings() && self.input.strategy.is_multi_pane()
            }
            _ => self.input.has_several_panes(),
        }
    }

    /// Returns whether the step waits for the watermark of input `side`. If so, reading that input
    /// ahead of the others only adds to the step's state.
    pub fn keeps_pace_with(&self, side: usize) -> bool {
        side == 0
            || match &self.kind {
                // A join with a lookup table does not wait for its second input's watermark, and
                // nor does a step that emits retractions.
                Kind::Keyed { spec, .. } => !spec.waits_for_lookup_side && !spec.retracts,
                _ => !self.input_infos[side].strategy.window.is_global(),
            }
    }

    /// Returns the window function that the step sets, or else the window function of its input.
    pub fn window(&self) -> &Arc<dyn WindowFn> {
        match &self.kind {
            Kind::Window(Window {
                function: Some(function),
                ..
            }) => function,
            _ => &self.input.strategy.window,
        }
    }

    /// Returns whether the step sets a window function but leaves window assignment to the next
    /// grouping.
    pub fn defers_windows(&self) -> bool {
        // `sessions_by` is the session window whose gap depends on the element. Its windows cannot
        // be assigned from the event time alone. `needs.windows` is whether a later step other than
        // a grouping can observe the windows.
        let is_stated = |window: &Window| {
            window.function.as_ref().is_some_and(|function| {
                !function.is_global() && function.typetag_name() != "sessions_by"
            })
        };
        !self.needs.windows && matches!(&self.kind, Kind::Window(window) if is_stated(window))
    }

    /// Returns whether the step is a grouping that can retract its panes.
    pub fn retracts(&self) -> bool {
        let CollectionInfo {
            strategy, bounded, ..
        } = &self.input;
        self.grouping.is_some()
            && !bounded
            && strategy.is_multi_pane()
            && strategy.mode == Some(Mode::Retracting)
    }

    /// Returns the properties of the source, if the step is a source.
    pub fn source(&self) -> Option<&SourceInfo> {
        match &self.kind {
            Kind::Source(info) => Some(info),
            _ => None,
        }
    }

    /// Returns the properties of the sink, if the step is a sink.
    pub fn sink(&self) -> Option<&SinkInfo> {
        match &self.kind {
            Kind::Sink(info) => Some(info),
            _ => None,
        }
    }
}

/// A pipeline that has passed validation.
#[derive(Clone)]
pub struct Graph {
    steps: Vec<Step>,
    metrics: Metrics,
    state_revision: StateRevision,
}

impl Graph {
    /// Returns the steps in topological order.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// Returns the version of the rules by which the job's steps derive keys and stored values. A
    /// restore must set it to the version that the checkpoint holds.
    pub fn state_revision(&self) -> &StateRevision {
        &self.state_revision
    }

    /// Returns the user-defined metrics.
    pub fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    /// Returns the indexes of the steps that read a collection. A step that reads it twice is
    /// listed twice.
    pub fn consumers(&self, port: Port) -> impl Iterator<Item = usize> {
        let steps = self.steps.iter().enumerate();
        steps.flat_map(move |(index, step)| {
            step.inputs
                .iter()
                .filter(move |&&input| input == port)
                .map(move |_| index)
        })
    }

    /// Returns the indexes of all steps that feed `step`, directly or indirectly, in descending
    /// order.
    pub fn upstream(&self, step: usize) -> impl Iterator<Item = usize> + use<> {
        let mut feeds = vec![false; step + 1];
        feeds[step] = true;
        for index in (0..=step).rev() {
            if feeds[index] {
                for port in &self.steps[index].inputs {
                    feeds[port.step] = true;
                }
            }
        }
        (0..step).rev().filter(move |&index| feeds[index])
    }

    /// Returns whether every source is bounded.
    pub fn is_bounded(&self) -> bool {
        self.steps.iter().all(|step| step.input.bounded)
    }

    /// Inserts a reshuffle just after a source, so that the following steps run in parallel even
    /// though the source cannot. `source` is the index of the source's step. The index of each
    /// later step increases by one.
    pub fn spread(&mut self, source: usize) {
        let StepBody::Source(erased) = &self.steps[source].body else {
            return;
        };
        let body = erased.reshuffle();
        let elements = Port {
            step: source,
            output: 0,
        };
        for input in self.steps.iter_mut().flat_map(|step| &mut step.inputs) {
            if input.step > source || *input == elements {
                input.step += 1;
            }
        }
        let mut step = Step {
            inputs: vec![elements],
            body,
            kind: Kind::Reshuffle,
            ..self.steps[source].clone()
        };
        step.input_infos = vec![step.input.clone()];
        step.parallelism = None;
        step.label.name.push_str("/spread");
        step.outputs.truncate(1);
        self.steps.insert(source + 1, step);
    }
}
