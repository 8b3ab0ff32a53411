//! Implements [`Runner`] for Flink, and registers the runner under the name `flink`.

use panewise_runner::options::RunOptions;
use panewise_runner::plan::{Placement, Plan};
use panewise_runner::runner::{JobContext, Runner};
use panewise_runner::status::Ending;
use panewise_sdk::Result;
use panewise_sdk::operator::Tuning;

use crate::options::Flink;
use crate::submit;

#[typetag::serde(name = "flink")]
impl Runner for Flink {
    /// Returns that the job runs on a cluster, and whether this program then waits for the job.
    fn placement(&self) -> Placement {
        Placement::Cluster(self.submission())
    }

    /// Returns the settings for operators, such as the batch size, that all cluster runners use.
    fn tuning(&self, options: &RunOptions) -> Tuning {
        panewise_cluster::tuning(options)
    }

    /// Returns 1, because the submitting program only checks and displays its plan (the pipeline
    /// divided into chains of steps). The job is planned again on the cluster, with the cluster's
    /// default parallelism.
    fn default_parallelism(&self) -> usize {
        1
    }

    fn check(&self, plan: &Plan) -> Result<()> {
        self.check_destination(plan.options())?;
        panewise_cluster::check_plan(plan)
    }

    /// Submits the job. This method runs in the program that the user has started.
    fn run_job(&self, job: &JobContext) -> Result<Ending> {
        submit::run_job(self, job)
    }

    /// Runs a part of the job. This method runs in each copy of the program that the cluster
    /// starts. One such copy is the leader, which coordinates the others.
    #[cfg(unix)]
    fn run_worker(&self, plan: &Plan) -> Result<()> {
        panewise_cluster::process::serve(plan, Some(crate::leader::run))
    }
}
