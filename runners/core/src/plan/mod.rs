//! The plan of a job: its graph, divided into stages of fused steps.
//!
//! A *stage* begins at a source or just after a shuffle, and takes in every step that can be
//! reached from there without crossing another shuffle. A step after a flatten is therefore copied
//! into the stage of each input. A stage's first step is its *root*. A *router* is the operator
//! that sends a stage's elements into a shuffle, and so to the root of a later stage.
//!
//! An *instance* is one parallel copy of a stage. A local runner runs the instances on threads of
//! one process, and a cluster runs each instance in a process of its own. A *batch* is a group of
//! elements that moves between steps as a unit, like a Beam bundle. A *test script* is a test input
//! that lists elements and watermark advances in order.
//!
//! To *stop* a job is to end it with its windows open. To *halt* a job is to end all its instances
//! at once, without a last checkpoint. A source has *caught up* when it has read all the input that
//! is new since the job's last run.
//!
//! A *finite* source is any source that ends. A finite source is either *bounded*, which means that
//! it is processed in batch mode, or is processed as a stream, as when a recorded file is replayed
//! with a watermark.

mod fusion;
mod guarantee;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use panewise_sdk::checkpoint::{Attempt, Notifier};
use panewise_sdk::graph::{Description, Graph, OperatorFactory, Step, StepBody};
use panewise_sdk::operator::Tuning;
use panewise_sdk::sink::Reach;
use panewise_sdk::source::SplitRequest;
use panewise_sdk::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::environment::Environment;
use crate::metrics::JobMetrics;
use crate::options::RunOptions;
use crate::status::Ending;
pub use guarantee::SinkGuarantee;

/// How long a stop waits for a sink that passes its elements to the user's own program, or that
/// writes to standard output. Whoever consumes such output may have stopped reading it.
const UNREAD_STREAM_TIMEOUT: Duration = Duration::from_secs(2);

/// The default memory limit of each process on a cluster. Such a process shares its machine with an
/// unknown number of others.
const CLUSTER_PROCESS_MEMORY: u64 = 1 << 30;

/// The job's memory limit is divided by this size to give the greatest number of threads.
const MEMORY_PER_THREAD: u64 = 32 << 20;
/// The number of threads that are allowed, however low the memory limit is.
const MIN_THREAD_LIMIT: u64 = 2;

/// Where a runner executes a plan's stages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// The stages run in the process that has built the pipeline.
    InProcess,
    /// The stages run in other processes, each of which builds the pipeline again. Such a job
    /// always has checkpoints.
    Cluster(Submission),
}

/// What the program does with a job that runs on a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Submission {
    /// The program starts the job, and stays to receive its output and metrics.
    Attached,
    /// The program starts the job, and leaves it to the cluster.
    Detached,
    /// The program only writes the job to a file, for another tool to start.
    PackageOnly,
}

impl Placement {
    /// Returns whether the stages run in other processes.
    pub fn is_cluster(self) -> bool {
        self != Self::InProcess
    }

    /// Returns whether a job with these options stores its state.
    pub fn is_durable(self, options: &RunOptions) -> bool {
        self.is_cluster() || options.checkpoints.checkpoint_dir.is_some()
    }
}

/// A validated pipeline, divided into stages for a runner.
pub struct Plan {
    pub(crate) graph: Graph,
    pub(crate) stages: Vec<StagePlan>,
    /// The runner's settings for operators, such as the batch size.
    pub(crate) tuning: Tuning,
    pub(crate) options: RunOptions,
    pub(crate) metrics: JobMetrics,
    placement: Placement,
    /// Whether each stage processes the entries of a test script in the script's order, even if
    /// they arrive from different upstream instances.
    pub(crate) follows_script_order: bool,
    /// The delivery guarantee of each sink that does not discard its elements.
    promises: Vec<SinkGuarantee>,
    /// The parallelism of the steps that do not set their own.
    parallelism: usize,
}

/// One stage of a [`Plan`].
pub struct StagePlan {
    /// How many instances of the stage run.
    pub instances: usize,
    /// The stage's operators. The first is the root, and each comes after the operators that feed
    /// it.
    pub nodes: Vec<PlannedOperator>,
}

/// One operator (or *node*) of a stage. The operator either runs a step, or is a router.
pub struct PlannedOperator {
    /// The position of the operator's step in the graph. A router is not a step of its own, so for
    /// a router this is the position of the step that receives its elements: the root of
    /// `target_stage`.
    pub step: usize,
    /// The function that creates the operator for one instance of the stage.
    pub(crate) factory: OperatorFactory,
    /// The output that feeds each of the operator's inputs in this stage.
    pub(crate) inputs: Vec<NodeOutput>,
    /// The stage that a router sends to, or `None` if the operator is not a router.
    pub target_stage: Option<usize>,
    /// For a router, the index of the receiving step's input that the router feeds. A step can have
    /// several inputs, as a join does. The value is 0 for other operators.
    pub(crate) target_input: usize,
}

/// One output of one operator of a stage.
#[derive(Clone, Copy)]
pub(crate) struct NodeOutput {
    /// The operator's position in its stage.
    pub(crate) node: usize,
    /// The index of the output among that operator's outputs.
    pub(crate) output: usize,
}

/// A [`Plan`] as serializable data, which works with any self-describing serde format, such as
/// JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlanDescription {
    /// The steps, with their windows and triggers.
    #[serde(flatten)]
    pub pipeline: Description,
    /// The stages, each after those that feed it.
    pub stages: Vec<StageDescription>,
}

/// One stage of a [`PlanDescription`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StageDescription {
    /// How many instances of the stage run.
    pub parallelism: usize,
    /// The names of the steps that are fused in the stage.
    pub steps: Vec<String>,
    /// The positions of the stages that this stage sends to.
    pub feeds: Vec<usize>,
}

impl Plan {
    /// Divides a graph into stages, and validates it against the options.
    ///
    /// `readers` maps the position of a source's step to the number of instances that read the
    /// source. If `readers` is `None`, each source is divided into splits now, which decides that
    /// number. Otherwise a source is divided only when its operators are created. A source that is
    /// not in `readers` gets the full parallelism.
    pub fn new(
        mut graph: Graph,
        parallelism: usize,
        mut tuning: Tuning,
        options: &RunOptions,
        placement: Placement,
        readers: Option<&BTreeMap<usize, usize>>,
    ) -> Result<Self> {
        let stages = fusion::plan_stages(&mut graph, parallelism, options, placement, readers)?;
        let promises = guarantee::promises(&graph, options, placement)?;
        let mut options = options.clone();
        if placement.is_cluster() {
            options.memory_limit.get_or_insert(CLUSTER_PROCESS_MEMORY);
        } else {
            options.fit_batches_in_memory(parallelism);
            tuning.batch_size = tuning.batch_size.min(options.batch_size);
        }
        Ok(Self {
            graph,
            stages,
            tuning,
            options,
            metrics: JobMetrics::default(),
            placement,
            follows_script_order: false,
            promises,
            parallelism,
        })
    }

    /// Returns the number of threads for a local runner, which is normally the job's parallelism. A
    /// low memory limit reduces the number, because allocators keep some memory for each thread.
    pub fn threads(&self) -> usize {
        let limit = self.options.memory_limit.unwrap_or(u64::MAX);
        let affordable = (limit / MEMORY_PER_THREAD).max(MIN_THREAD_LIMIT);
        affordable.min(self.parallelism as u64) as usize
    }

    /// Returns the graph of the pipeline's steps.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Returns the stages, each after those that feed it.
    pub fn stages(&self) -> &[StagePlan] {
        &self.stages
    }

    /// Returns the options that the plan was made with.
    pub fn options(&self) -> &RunOptions {
        &self.options
    }

    /// Returns where the stages run.
    pub fn placement(&self) -> Placement {
        self.placement
    }

    /// Returns whether the job stores its state in checkpoints.
    pub fn is_durable(&self) -> bool {
        self.placement.is_durable(&self.options)
    }

    /// Returns the counts and statuses that the job's stages publish.
    pub fn metrics(&self) -> &JobMetrics {
        &self.metrics
    }

    /// Plans the same pipeline again, with metrics of its own. `readers` has the same meaning as in
    /// `new`.
    pub fn replan(
        &self,
        parallelism: usize,
        readers: Option<&BTreeMap<usize, usize>>,
    ) -> Result<Self> {
        Self::new(
            self.graph.clone(),
            parallelism,
            self.tuning,
            &self.options,
            self.placement,
            readers,
        )
    }

    /// Keeps operators from using random seeds that affect the order of work, so that a run can be
    /// repeated exactly. The test kit needs that when it runs a job with simulated crashes from one
    /// seed.
    pub fn make_repeatable(&mut self) {
        self.tuning.repeatable = true;
    }

    /// Makes each stage process the entries of a test script in the script's order, even if they
    /// arrive from different upstream instances.
    pub fn follow_script_order(&mut self) {
        self.follows_script_order = true;
    }

    /// Returns the job's default parallelism, or the number of instances of its widest stage if
    /// that is higher.
    pub fn parallelism(&self) -> usize {
        self.stages
            .iter()
            .map(|stage| stage.instances)
            .fold(self.parallelism, usize::max)
    }

    /// Returns how many batches may queue between two instances.
    pub fn buffer(&self) -> usize {
        self.options.buffer
    }

    /// Returns the delivery guarantee, such as exactly once, of each sink that does not discard its
    /// elements.
    pub fn promises(&self) -> &[SinkGuarantee] {
        &self.promises
    }

    /// Returns the plan as serializable data.
    pub fn describe(&self) -> PlanDescription {
        let stages = self.stages.iter().map(|stage| {
            let fused = stage
                .nodes
                .iter()
                .filter(|node| node.target_stage.is_none());
            StageDescription {
                parallelism: stage.instances,
                steps: fused
                    .map(|node| self.graph.steps()[node.step].label.name.clone())
                    .collect(),
                feeds: stage.target_stages().collect(),
            }
        });
        PlanDescription {
            pipeline: self.graph.describe(),
            stages: stages.collect(),
        }
    }

    /// Returns the context of an attempt (one run of the job between restarts) in this process. The
    /// caller must set `Attempt::number`, from which the attempt's checkpoints are numbered
    /// upwards.
    pub fn new_attempt(&self, environment: &dyn Environment, notify: &Notifier) -> Attempt {
        let budget = environment.budget(&self.options, notify);
        let mut attempt = Attempt::new(environment.disk(), budget, Arc::clone(notify));
        // The token is a random id that tells this process's run of the job from any other run.
        attempt.token = environment.token();
        attempt.is_durable = self.is_durable();
        let mut sources = self.graph.steps().iter().filter_map(Step::source);
        // `is_batch` means that the whole job runs in batch mode, as opposed to streaming.
        attempt.is_batch = sources.all(|source| source.bounded);
        attempt.guarantee = self.options.checkpoints.guarantee;
        attempt.allows_duplicates = self.options.checkpoints.allow_duplicates;
        attempt.allows_data_loss = self.options.checkpoints.allow_data_loss;
        attempt
    }

    /// Returns the first step of a stage.
    pub fn root(&self, stage: usize) -> &Step {
        &self.graph.steps()[self.stages[stage].nodes[0].step]
    }

    /// Returns one entry for each *sender* to `stage`. A sender is one router in one instance of an
    /// earlier stage. The entry is the index of the input of `stage`'s root that the sender feeds.
    pub(crate) fn senders(&self, stage: usize) -> Vec<usize> {
        let instances = self
            .stages
            .iter()
            .flat_map(|other| std::iter::repeat_n(&other.nodes, other.instances));
        instances
            .flatten()
            .filter(|node| node.target_stage == Some(stage))
            .map(|node| node.target_input)
            .collect()
    }

    /// Returns a router's index among all the senders to its target stage. The router is the
    /// operator at `position` in instance `index` of `stage`. Senders are ordered by stage, then by
    /// instance, then by position. Returns 0 if the operator is not a router.
    pub fn sender_number(&self, stage: usize, index: usize, position: usize) -> usize {
        let nodes = &self.stages[stage].nodes;
        let Some(target_stage) = nodes[position].target_stage else {
            return 0;
        };
        let count_routers = |nodes: &[PlannedOperator]| {
            nodes
                .iter()
                .filter(|node| node.target_stage == Some(target_stage))
                .count()
        };
        let in_earlier_stages: usize = self.stages[..stage]
            .iter()
            .map(|other| other.instances * count_routers(&other.nodes))
            .sum();
        in_earlier_stages + index * count_routers(nodes) + count_routers(&nodes[..position])
    }

    /// Returns the request with which the source at step `source` is divided into splits.
    pub fn split_request(&self, source: usize) -> SplitRequest {
        // `stated` is the parallelism that the user has set on a step of the source's stage, if
        // any. Its field `workers` is the number of instances.
        let stated = fusion::stated_parallelism(&self.graph, source)
            .ok()
            .flatten();
        fusion::split_request(
            &self.graph.steps()[source],
            stated.map_or(self.parallelism, |stated| stated.workers),
            &self.options,
            self.placement,
        )
    }

    /// Returns whether the job stops by itself once its sources have caught up.
    pub(crate) fn stops_when_caught_up(&self) -> bool {
        let mut sources = self.graph.steps().iter().filter_map(Step::source);
        sources.any(|source| source.stops_when_caught_up)
    }

    /// Returns whether the job's sources have [read all of this run's input](Self::has_read_all).
    pub(crate) fn has_caught_up(&self) -> bool {
        let metrics = self.metrics.lock();
        if self.placement.is_cluster() {
            // Only the leader, which is the process that coordinates a cluster job, knows how many
            // instances each source has. The leader reports the answer with its metrics.
            return metrics.remote.has_caught_up;
        }
        self.has_read_all(|step| metrics.finished_readers(step))
    }

    /// Returns whether every finite source has ended, and every source that stops the job on
    /// catching up has caught up. Given a source's step, `finished_readers` returns how many of its
    /// instances have ended or caught up.
    pub fn has_read_all(&self, finished_readers: impl Fn(usize) -> usize) -> bool {
        self.stages.iter().all(|stage| {
            let root = stage.nodes[0].step;
            let source = self.graph.steps()[root].source();
            let is_awaited = source.is_some_and(|info| info.finite || info.stops_when_caught_up);
            !is_awaited || finished_readers(root) >= stage.instances
        })
    }

    /// Returns whether the job has state to save, or output to publish, before it stops. A job
    /// without checkpoints has such output only if a sink `commits_early`, which means that the
    /// sink commits its output without waiting for a checkpoint. Such a sink must commit the rest
    /// at a stop.
    fn saves_at_stop(&self) -> bool {
        self.is_durable()
            || self
                .promises
                .iter()
                .any(|sink_guarantee| sink_guarantee.commits_early)
    }

    /// Returns whether any source's input is gone for good once it has been read. Before the job
    /// stops, it processes what such a source has already read.
    pub(crate) fn has_unrepeatable_input(&self) -> bool {
        self.graph
            .steps()
            .iter()
            .filter_map(Step::source)
            .any(|source| source.cannot_replay(self.is_durable()))
    }

    /// Returns whether a stop sends a last barrier through the job, instead of halting the job at
    /// once.
    pub(crate) fn stops_at_barrier(&self) -> bool {
        self.saves_at_stop() || self.has_unrepeatable_input()
    }

    /// Returns how long a stop waits for its barrier. If the job has input that cannot be read
    /// again, the wait starts over for as long as elements keep moving.
    pub fn stop_timeout(&self) -> Duration {
        let mut sinks = self.graph.steps().iter().filter_map(Step::sink);
        // `waits_for_host` marks a sink that passes its elements to the user's own program, and
        // `Reach::Console` marks a sink that writes to standard output.
        let waits_for_consumer =
            sinks.any(|sink| sink.waits_for_host || sink.reach == Reach::Console);
        if self.saves_at_stop() || (self.has_unrepeatable_input() && !waits_for_consumer) {
            self.options.checkpoints.stop_timeout
        } else if self.has_unrepeatable_input() {
            // Whoever stops a job has often stopped reading the output of such a sink.
            UNREAD_STREAM_TIMEOUT
        } else {
            Duration::ZERO
        }
    }

    /// Returns the result of a job that was halted before its last barrier had passed. The result
    /// is an error if the job had something to save.
    pub fn result_after_halt(&self) -> Result<Ending> {
        if !self.saves_at_stop() {
            return Ok(Ending::Stopped);
        }
        let loss = if self.has_unrepeatable_input() {
            ", so the input since the previous checkpoint is lost, as it cannot be read again"
        } else {
            ""
        };
        let cause = format!("the job was stopped before it could finish its last checkpoint{loss}");
        Err(Error::failed(cause).help(
            "a new run starts as after a crash; look for a step, sink or store that is stuck, or \
             raise --stop-timeout",
        ))
    }

    /// Tells the sources and the sinks that the job has ended.
    pub fn close_connectors(&self) {
        for step in self.graph.steps() {
            // An error here is ignored, since the job already has its result.
            _ = Error::catch(|| {
                match &step.body {
                    StepBody::Source(source) => source.job_ended(),
                    StepBody::Sink(_, sink) => sink.close(),
                    StepBody::Fused(_) | StepBody::Shuffled { .. } => {}
                }
                Ok(())
            });
        }
    }
}

impl StagePlan {
    /// Returns the stage that each of this stage's routers sends to.
    pub fn target_stages(&self) -> impl Iterator<Item = usize> {
        self.nodes.iter().filter_map(|node| node.target_stage)
    }
}
