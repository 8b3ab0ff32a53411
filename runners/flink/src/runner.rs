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
    fn placement(&self) -> Placement {
        Placement::Cluster(self.submission())
    }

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

    fn run_job(&self, job: &JobContext) -> Result<Ending> {
        submit::run_job(self, job)
    }

    #[cfg(unix)]
    fn run_worker(&self, plan: &Plan) -> Result<()> {
        panewise_cluster::process::serve(plan, Some(crate::leader::run))
    }
}
