//! An HTTP service around a job. Requests feed the job, and a live view answers queries.
//!
//! SIGTERM or Ctrl-C stops it at a checkpoint that has every vote it has accepted, and the same command resumes it.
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
    /// The address to listen at
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    #[command(flatten)]
    run: RunOptions,
}

#[derive(Clone)]
struct Service {
    /// Requests share one sender, since each clone of it would have room for a vote beyond the channel's limit.
    votes: Arc<Mutex<Sender<String>>>,
    counts: View<String, u64>,
    job: JobControl,
}

/// A job that is ending closes its channel, so a vote is either counted or refused.
async fn vote(State(service): State<Service>, Path(choice): Path<String>) -> StatusCode {
    match service.votes.lock().await.feed(choice).await {
        Ok(()) => StatusCode::ACCEPTED,
        Err(_) => StatusCode::SERVICE_UNAVAILABLE,
    }
}

async fn count(
    State(service): State<Service>,
    Path(choice): Path<String>,
) -> Result<String, StatusCode> {
    if !service.counts.is_live() {
        return Err(StatusCode::SERVICE_UNAVAILABLE);
    }
    Ok(format!("{}\n", service.counts.latest(&choice).unwrap_or(0)))
}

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
        .window_into(Window::global().trigger(AtCount(1).repeat()).retracting())
        .count_per_element()
        .named("counts")
        .view();
    let mut job = pipeline.spawn(&args.run)?;
    job.ready().await?;

    // `votes` stays open until the job has ended. A closed channel is the end of the input, which finishes a job for good.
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
