//! The console of a running [Panewise](https://docs.rs/panewise) job: its diagnosis, status line,
//! web page and Prometheus metrics.
//!
//! ```text
//! samples of the stages -> live statistics -> diagnosis -> report, status line, log
//!                                                       -> server: page, JSON, Prometheus
//! ```
//!
//! The console only observes. The job's stages publish to the plan's metrics, and do not depend on
//! the console.
//!
//! The *diagnosis* explains what delays the job's output or drops its input. A *sample* records
//! which step a stage (a chain of steps between two shuffles) is running at one moment. The *status
//! line* shows the job's progress on a terminal.

mod diagnosis;
mod live;
mod monitor;
mod prometheus;
mod server;
mod state;
mod status_line;
mod trace;

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;

use futures::future::LocalBoxFuture;
use panewise_runner::control::ControlHandle;
use panewise_runner::job::Observer;
use panewise_runner::plan::Plan;
use panewise_runner::terminal;
use panewise_runner::worker_process::worker_payload;
use panewise_sdk::Result;
use panewise_sdk::checkpoint::Notifier;

use monitor::Monitor;
use server::Server;

/// The console of one job. It runs beside the job as the job's [`Observer`].
pub struct Console {
    /// The part that samples the job, and keeps its statistics and its diagnosis.
    monitor: Arc<Monitor>,
    /// The server, if `--ui` is given.
    server: Option<Arc<Server>>,
    /// Whether the job was started with `run_main`, as the main work of a command-line program, and
    /// so may write to the terminal.
    owns_process: bool,
}

impl Console {
    /// Attaches a console to a plan (a validated pipeline) that is about to run, and binds the
    /// address of `--ui`.
    pub fn new(plan: &Arc<Plan>, owns_process: bool) -> Result<Self> {
        let mut server = None;
        // The worker processes of a cluster serve no page. Only those processes have a
        // `worker_payload`.
        if let Some(address) = &plan.options().ui
            && worker_payload().is_none()
        {
            let new_server = Server::bind(address)?;
            let mut totals = plan.metrics().lock();
            totals.page = Some(new_server.address);
            totals.page_url = Some(new_server.url());
            server = Some(Arc::new(new_server));
        }
        Ok(Self {
            monitor: Arc::new(Monitor::new(plan)),
            server,
            owns_process,
        })
    }

    /// Announces the page's URL and runs the server. Without a server, the future stays pending.
    async fn serve(&self, control: &ControlHandle) -> Result<Infallible> {
        let Some(server) = self.server.clone() else {
            return pending().await;
        };
        // The page's access token is only for whoever has started the job, and stays out of the
        // log.
        tracing::info!("the job's page is at http://{}/", server.address);
        if self.owns_process {
            terminal::print_line(&format!("the job's page is at {}", server.url()));
        }
        server.serve(&self.monitor, control).await
    }
}

impl Observer for Console {
    fn observe<'a>(
        &'a self,
        control: &'a ControlHandle,
        notify: &'a Notifier,
    ) -> LocalBoxFuture<'a, Result<Infallible>> {
        Box::pin(async move {
            tokio::select! {
                failure = self.serve(control) => failure,
                never = self.monitor.watch(control, notify) => match never {},
                never = status_line::show(&self.monitor), if self.owns_process => match never {},
            }
        })
    }

    fn job_ended(self: Box<Self>) {
        self.monitor.refresh();
    }
}
