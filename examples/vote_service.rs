//! An HTTP service that embeds a job. POST requests feed the job, and GET requests are answered
//! from a *live view*, an in-memory table of the job's current results.
//!
//! SIGTERM or Ctrl-C stops the service at a checkpoint that includes every accepted vote. Running
//! the same command again resumes from that checkpoint.
//!
//! ```text
//! cargo run --example vote_service -- --checkpoint-dir votes
//! curl -X POST localhost:8080/votes/red
//! curl localhost:8080/votes/red
//! curl localhost:8080/health
//! ```

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use clap::Parser;
use panewise::futures::SinkExt;
use panewise::futures::channel::mpsc::{Sender, channel};
use panewise::prelude::*;
use panewise::runner::{JobControl, JobStatus};
use panewise::sink::View;
use tokio::net::TcpListener;
use tokio::sync::Mutex;

/// Counts votes that are posted to /votes/CHOICE
#[derive(Parser)]
struct Args {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    #[command(flatten)]
    run: RunOptions,
}

/// The state that all request handlers share.
#[derive(Clone)]
struct Service {
    /// The input of the job. All requests share one sender, because each clone of a sender could
    /// buffer one more vote beyond the channel's limit.
    votes: Arc<Mutex<Sender<String>>>,
    /// The current number of votes for each choice.
    counts: View<String, u64>,
    job: JobControl,
}

/// Handles `POST /votes/CHOICE`. A job that is ending closes its channel, so each vote is either
/// counted or answered with an error.
async fn vote(State(service): State<Service>, Path(choice): Path<String>) -> StatusCode {
    match service.votes.lock().await.feed(choice).await {
        Ok(()) => StatusCode::ACCEPTED,
        Err(_) => StatusCode::SERVICE_UNAVAILABLE,
    }
}

/// Handles `GET /votes/CHOICE`, which returns the number of votes for the choice.
async fn count(
    State(service): State<Service>,
    Path(choice): Path<String>,
) -> Result<String, StatusCode> {
    // The view is not live before it has been restored from the checkpoint, or after the job ends.
    if !service.counts.is_live() {
        return Err(StatusCode::SERVICE_UNAVAILABLE);
    }
    Ok(format!("{}\n", service.counts.latest(&choice).unwrap_or(0)))
}

/// Handles `GET /health`, which succeeds while the job is running.
async fn health(State(service): State<Service>) -> (StatusCode, String) {
    let status = service.job.status();
    let code = if status == JobStatus::Running {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    (code, format!("{status}\n"))
}

/// Starts to listen for SIGTERM and Ctrl-C, and returns a future that waits for either.
#[cfg(unix)]
fn shutdown_signal() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Returns a future that waits for Ctrl-C.
#[cfg(not(unix))]
fn shutdown_signal() -> std::io::Result<impl Future<Output = ()>> {
    Ok(async { _ = tokio::signal::ctrl_c().await })
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let args = Args::parse();
    if args.run.checkpoints.checkpoint_dir.is_none() {
        return Err("give --checkpoint-dir, where the votes are kept".into());
    }
    let shutdown = shutdown_signal()?;
    let listener = TcpListener::bind(args.listen).await?;

    let (votes, received) = channel::<String>(1024);
    let pipeline = Pipeline::new();
    let counts = pipeline
        .read(FromStream::new(received))
        // Each vote fires a new count, which retracts (replaces) the previous count in the view.
        .window_into(Window::global().trigger(AtCount(1).repeat()).retracting())
        .count_per_element()
        .named("counts")
        .view();
    let mut job = pipeline.spawn(&args.run)?;
    job.ready().await?;

    // `votes` must stay open until the job has ended. Closing the channel would end the input, and
    // a job whose input has ended is finished and cannot be resumed.
    let votes = Arc::new(Mutex::new(votes));
    let service = Service {
        votes: Arc::clone(&votes),
        counts,
        job: job.control(),
    };
    let routes = Router::new()
        .route("/votes/{choice}", get(count).post(vote))
        .route("/health", get(health));
    println!("listening at http://{}", listener.local_addr()?);
    let server = tokio::spawn(axum::serve(listener, routes.with_state(service)).into_future());

    let report = tokio::select! {
        report = &mut job => report,
        () = shutdown => {
            job.stop();
            job.await
        }
    };
    server.abort();
    eprintln!("{}", report?.summary());
    Ok(())
}
