//! A pipeline as a runner sees it: steps in order, what is known about each collection, and the means to
//! build each step's operators.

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

use crate::connector::sink::{Publish, SinkInfo};
use crate::connector::source::SourceInfo;
use crate::error::{Result, StepLabel};
use crate::graph::keyed_spec::KeyedSpec;
use crate::graph::operator::{Operator, OperatorInstance};
use crate::graph::status::KeyInspector;
use crate::metrics::Metrics;
use crate::model::batch::AnyBatch;
use crate::model::window::{Mode, Window, WindowFn};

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

/// What a [`OperatorFactory`] is told.
pub struct OperatorSetup<'a> {
    /// The step's input.
    pub input: &'a CollectionInfo,
    /// Each of its inputs, if it tells them apart.
    pub sides: &'a [CollectionInfo],
    /// For a router: which of those it carries.
    pub side: usize,
    /// What later steps need of its output.
    pub needs: DownstreamNeeds,
    /// How many inputs this instance has.
    pub inputs: usize,
    /// How many outputs the step has.
    pub outputs: usize,
    /// What the step says of itself, if it is a sink.
    pub sink: Option<&'a SinkInfo>,
    /// Which instance it is.
    pub instance: OperatorInstance,
}

/// One output of one step, which is to say a collection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Port {
    /// The position of the step in the graph.
    pub step: usize,
    /// The number of the output.
    pub output: usize,
}

/// What a step means, as far as inference and validation care.
#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Source(SourceInfo),
    /// Each output derives from one input element, and keeps its time, window, pane and sign.
    Map(Mapping),
    /// Gives elements new times, at most `bound` earlier than their old ones.
    Retime {
        bound: Option<Duration>,
    },
    /// Turns panes and retractions into plain records.
    Changelog,
    /// The same, as upserts and deletes by key and window.
    Upserts,
    /// Turns plain records into insertions and retractions.
    Changes,
    /// Passes on an input that has no retractions, and wants only each window's last pane.
    Finals,
    Flatten,
    Window(Window),
    Reshuffle,
    Grouping,
    /// Keeps state by key. For each input, whether its too-late elements go to output 1.
    Keyed(KeyedSpec, [bool; 2]),
    /// Maps its first input with a view of its second.
    Side {
        is_list: bool,
    },
    /// As a map whose results may come later and in another order, and may differ each time.
    Async,
    /// Gives elements the processing time as their event time, with a watermark to match.
    Stamp,
    Sink(SinkInfo),
}

/// What an element-wise step does, beyond which the planner assumes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mapping {
    /// Changes the value of each pair, and nothing else.
    Values,
    /// The same, by the window too.
    ValuesByWindow,
    /// Leaves some elements out.
    Filter,
    /// Anything that depends on the element alone.
    Any,
    /// Anything that depends on the element, its time, window and pane.
    WithInfo,
    /// As `WithInfo`, for a later step that goes by the order of arrival.
    InOrder,
}

/// How a step runs.
#[derive(Clone)]
pub enum StepBody {
    /// It has no input, and begins a stage.
    Source(Arc<dyn AnySource>),
    /// It runs wherever its input is.
    Fused(OperatorFactory),
    /// It begins a stage.
    Shuffled {
        /// Runs wherever the input is. Its outputs are the instances of `operator`.
        router: OperatorFactory,
        /// Takes what the routers send.
        operator: OperatorFactory,
        /// Encodes that. Only a reshuffle that the planner has added lacks it.
        batch_codec: Option<BatchCodec>,
    },
    /// It runs wherever its input is, and its output is published with checkpoints or at the end.
    Sink(OperatorFactory, Arc<dyn Publish>),
}

/// One step of a [`Graph`].
#[derive(Clone)]
pub struct Step {
    /// Its name and place.
    pub label: StepLabel,
    /// The collections that it reads, all of which come from earlier steps.
    pub inputs: Vec<Port>,
    /// For each output, the way to copy its batches if it has several consumers.
    pub outputs: Vec<Option<Cloner>>,
    /// How it runs.
    pub body: StepBody,
    /// What is known about its input, or about all of them together.
    pub input: CollectionInfo,
    /// What is known about each, if it is not a flatten.
    pub sides: Vec<CollectionInfo>,
    /// How many instances the user wants of it.
    pub parallelism: Option<usize>,
    /// What its state is, if it has any and is not a source, a grouping or a sink.
    pub state: Option<StateInfo>,
    /// What later steps need of its output.
    pub needs: DownstreamNeeds,
    /// Its name without the numbers that tell unnamed steps apart, and with the parts that the user chose
    /// in quotes. Steps that share this may swap their names when the program is edited.
    pub family: String,
    /// More about it, if it is a grouping.
    pub grouping: Option<GroupingInfo>,
    /// The means to look at its data, if it goes by key.
    pub peek: Option<KeyInspector>,
    /// Whether its input comes from a sink's [rejects](crate::sink::Written::rejects).
    pub takes_rejects: bool,
    /// A hash of the text that [describes](crate::Pipeline::described_by) it, if there is one.
    pub description: Option<u64>,
    pub(crate) kind: Kind,
}

/// What gives a step's state its meaning.
#[derive(Clone)]
pub struct StateInfo {
    /// What sort of step it is.
    pub kind: &'static str,
    /// What a restore must find unchanged.
    pub settings: Vec<(&'static str, String)>,
    /// Whether the windows of its inputs are among that.
    pub has_windows: bool,
    /// The table whose records, which are in key group 0, every instance restores.
    pub shared_table: Option<usize>,
}

/// What checkpoints need to know about a grouping, besides its input.
#[derive(Clone)]
pub struct GroupingInfo {
    /// The [name](crate::combine::CombineFn::name) of its combiner.
    pub combiner: String,
    /// The means to sample its input and output.
    pub sampler: Sampler,
}

impl Step {
    /// What to tell a factory of this step, for an instance with this many inputs. `side` is for a router.
    pub fn setup(
        &self,
        inputs: usize,
        side: usize,
        instance: OperatorInstance,
    ) -> OperatorSetup<'_> {
        OperatorSetup {
            input: &self.input,
            sides: &self.sides,
            side,
            needs: self.needs,
            inputs,
            outputs: self.outputs.len(),
            sink: self.sink(),
            instance,
        }
    }

    /// Whether all that one earlier firing sends to an instance of this step must reach it in one piece,
    /// lest an update show as a dip.
    pub fn takes_whole_firings(&self) -> bool {
        match self.kind {
            Kind::Grouping => {
                self.input.arrives_in_firings() && self.input.strategy.is_multi_pane()
            }
            _ => self.input.has_several_panes(),
        }
    }

    /// Whether it waits for the watermark of an input, so that reading that ahead of the others only adds to its state.
    pub fn keeps_pace_with(&self, side: usize) -> bool {
        side == 0
            || match &self.kind {
                Kind::Keyed(spec, _) => !spec.waits_for_table && !spec.retracts,
                _ => !self.sides[side].strategy.window.is_global(),
            }
    }

    /// The windows that it states, or else those of its input.
    pub fn window(&self) -> &Arc<dyn WindowFn> {
        match &self.kind {
            Kind::Window(Window {
                function: Some(function),
                ..
            }) => function,
            _ => &self.input.strategy.window,
        }
    }

    /// Whether it states windows, and leaves it to the next grouping to assign them.
    pub fn defers_windows(&self) -> bool {
        let is_stated = |window: &Window| {
            window.function.as_ref().is_some_and(|function| {
                !function.is_global() && function.typetag_name() != "sessions_by"
            })
        };
        !self.needs.windows && matches!(&self.kind, Kind::Window(window) if is_stated(window))
    }

    /// Whether it is a grouping whose panes are retracted later.
    pub fn retracts(&self) -> bool {
        let CollectionInfo {
            strategy, bounded, ..
        } = &self.input;
        self.grouping.is_some()
            && !bounded
            && strategy.is_multi_pane()
            && strategy.mode == Some(Mode::Retracting)
    }

    /// What the step says of itself, if it is a source.
    pub fn source(&self) -> Option<&SourceInfo> {
        match &self.kind {
            Kind::Source(info) => Some(info),
            _ => None,
        }
    }

    /// What the step says of itself, if it is a sink.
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
}

impl Graph {
    /// The steps, each after those that it reads.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The user's own metrics.
    pub fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    /// The steps that read a collection, once for each time that they do.
    pub fn consumers(&self, port: Port) -> impl Iterator<Item = usize> {
        let steps = self.steps.iter().enumerate();
        steps.flat_map(move |(index, step)| {
            step.inputs
                .iter()
                .filter(move |&&input| input == port)
                .map(move |_| index)
        })
    }

    /// The steps that a step's elements come from, directly or not, latest first.
    pub fn upstream(&self, step: usize) -> impl Iterator<Item = usize> + use<> {
        let mut feeds = vec![false; step + 1];
        feeds[step] = true;
        for index in (0..=step).rev() {
            if feeds[index] {
                self.steps[index]
                    .inputs
                    .iter()
                    .for_each(|port| feeds[port.step] = true);
            }
        }
        (0..step).rev().filter(move |&index| feeds[index])
    }

    /// Whether every source ends by itself.
    pub fn is_bounded(&self) -> bool {
        self.steps.iter().all(|step| step.input.bounded)
    }

    /// Inserts a reshuffle just after a source, so that the steps that follow run in parallel although
    /// the source cannot. Later steps move up by one.
    pub fn spread(&mut self, source: usize) {
        let StepBody::Source(erased) = &self.steps[source].body else {
            return;
        };
        let (body, elements) = (
            erased.reshuffle(),
            Port {
                step: source,
                output: 0,
            },
        );
        for input in self.steps.iter_mut().flat_map(|step| &mut step.inputs) {
            input.step += usize::from(input.step > source || *input == elements);
        }
        let mut step = Step {
            inputs: vec![elements],
            body,
            kind: Kind::Reshuffle,
            ..self.steps[source].clone()
        };
        (step.sides, step.parallelism) = (vec![step.input.clone()], None);
        step.label.name.push_str("/spread");
        step.outputs.truncate(1);
        self.steps.insert(source + 1, step);
    }
}
