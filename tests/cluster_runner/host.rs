//! A small cluster engine: one child process for each instance of a stage, with the leader in this
//! process.
//!
//! It aligns a barrier by pausing the stages one after another, and stores each checkpoint as one
//! file.

use std::collections::BTreeMap;
use std::fs;
use std::io::BufReader;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;

use panewise::checkpoint::Encoded;
use panewise::prelude::*;
use panewise::runner::{Plan, Runner, Tuning};
use panewise::runner_api::cluster::frame::{ChildFrame, HostFrame, Role};
use panewise::runner_api::cluster::{
    self, Client, Destination, EngineCheckpoint, Layout, Leader, Transport, WorkerId,
};
use panewise::runner_api::environment::LocalEnvironment;
use panewise::runner_api::{JobContext, Placement, RunnerFlags, Submission, worker_process};
use panewise::{Error, Result};
use serde::{Deserialize, Serialize};

#[derive(clap::Args, Default, Serialize, Deserialize)]
#[serde(default)]
struct ChildProcesses {
    /// Kill a worker after this checkpoint
    #[arg(long = "children-kill-after")]
    kill_after: Option<u64>,
}

panewise::runner_api::inventory::submit!(RunnerFlags::of::<ChildProcesses>("children"));

#[typetag::serde(name = "children")]
impl Runner for ChildProcesses {
    fn placement(&self) -> Placement {
        Placement::Cluster(Submission::Attached)
    }

    fn tuning(&self, options: &RunOptions) -> Tuning {
        cluster::tuning(options)
    }

    fn check(&self, plan: &Plan) -> Result<()> {
        cluster::check_plan(plan)
    }

    fn run_job(&self, job: &JobContext) -> Result<Ending> {
        let client = Arc::new(Client::new(
            Arc::clone(&job.plan),
            job.control.clone(),
            &job.notify,
        ));
        let mut restarts = 0;
        loop {
            match Attempt::start(job, &client).and_then(|attempt| attempt.run(job, self.kill_after))
            {
                Err(error) if restarts < job.plan.options().checkpoints.restarts => {
                    (job.notify)(&format!("restarting after: {error}"));
                    restarts += 1;
                }
                Err(error) => return Err(error),
                Ok(()) => return Ok(client.ending().unwrap_or(Ending::Stopped)),
            }
        }
    }

    fn run_worker(&self, plan: &Plan) -> Result<()> {
        cluster::process::serve(plan, None)
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Checkpoint {
    id: u64,
    leader_state: Encoded,
    /// The entries of keyed state, by stage and key group.
    keyed_state: BTreeMap<(usize, usize), BTreeMap<u64, Encoded>>,
}

/// A frame from the worker with this number, or `None` if that worker has gone.
type Incoming = (usize, Option<ChildFrame<'static>>);

/// Puts the leader's records into the same queue as the workers'.
struct LeaderTransport(Sender<Incoming>);

impl Transport for LeaderTransport {
    fn send(&self, destination: Destination, record: &[u8]) -> Result<()> {
        let frame = ChildFrame::Record {
            destination,
            record: record.to_vec().into(),
        };
        self.0.send((0, Some(frame))).map_err(Error::failed)
    }
}

struct WorkerProcess {
    id: WorkerId,
    process: Child,
    data: UnixStream,
    control: UnixStream,
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

struct Attempt {
    plan: Arc<Plan>,
    leader: Leader,
    workers: Vec<WorkerProcess>,
    incoming: Receiver<Incoming>,
    /// The latest checkpoint, with the keyed state as it is now.
    checkpoint: Checkpoint,
    file: PathBuf,
}

impl Attempt {
    fn start(job: &JobContext, client: &Arc<Client>) -> Result<Self> {
        let options = job.plan.options();
        let folder = Path::new(options.checkpoints.checkpoint_dir.as_ref().unwrap());
        fs::create_dir_all(folder)?;
        let file = folder.join("latest");
        let checkpoint: Checkpoint = if file.exists() {
            Encoded(fs::read(&file)?).decode()?
        } else {
            Checkpoint::default()
        };
        let layout = Layout::new(&job.plan, job.plan.parallelism())?;
        let plan = Arc::new(layout.apply(&job.plan)?);

        let scratch = tempfile::tempdir()?;
        let manifest = scratch.path().join("manifest");
        fs::write(&manifest, &job.worker_manifest)?;
        let socket = scratch.path().join("socket");
        let listener = UnixListener::bind(&socket)?;
        let (sender, incoming) = channel();
        let mut workers = Vec::new();
        for (number, id) in WorkerId::all(&plan).enumerate() {
            let process = Command::new(std::env::current_exe()?)
                .args(options.workers.arguments.iter().flatten())
                .env(worker_process::MANIFEST_VARIABLE, &manifest)
                .env(
                    worker_process::PARENT_VARIABLE,
                    std::process::id().to_string(),
                )
                .env(cluster::process::SOCKET_VARIABLE, &socket)
                .stdout(Stdio::null())
                .spawn()?;
            let mut worker = WorkerProcess {
                id,
                process,
                data: listener.accept()?.0,
                control: listener.accept()?.0,
            };
            HostFrame::Open {
                role: Role::Worker(id),
                layout: serde_json::to_vec(&layout).unwrap(),
            }
            .write(&mut worker.data)?;
            let mut frames = BufReader::new(worker.data.try_clone()?);
            let sender = sender.clone();
            std::thread::spawn(move || {
                while let Ok(frame) = ChildFrame::read(&mut frames) {
                    _ = sender.send((number, Some(frame)));
                }
                _ = sender.send((number, None));
            });
            workers.push(worker);
        }

        let restored = EngineCheckpoint {
            id: checkpoint.id,
            leader_state: &checkpoint.leader_state.0,
        };
        let leader = Leader::start(
            Arc::clone(&plan),
            Arc::new(LocalEnvironment::default()),
            Arc::new(LeaderTransport(sender)),
            client.clone(),
            (checkpoint.id > 0).then_some(restored),
        )?;
        Ok(Self {
            plan,
            leader,
            workers,
            incoming,
            checkpoint,
            file,
        })
    }

    fn run(mut self, job: &JobContext, kill_after: Option<u64>) -> Result<()> {
        while !self.leader.has_ended() {
            let due = Instant::now() + self.plan.options().checkpoints.checkpoint_interval;
            while Instant::now() < due && !self.leader.wants_checkpoint() {
                if let Ok(incoming) = self.incoming.recv_timeout(millis(10)) {
                    self.handle(incoming)?;
                }
                self.leader.tick()?;
            }
            // The leader's commands must reach the workers before the barrier does.
            for incoming in self.incoming.try_iter().collect::<Vec<_>>() {
                self.handle(incoming)?;
            }
            if self.leader.is_finishing() {
                self.ask_each_worker(&HostFrame::End { request: 0 })?;
                self.leader.end_input();
            }
            let stops = job.control.is_stopping();
            self.take_checkpoint(stops)?;
            if stops {
                break;
            } else if kill_after == Some(self.checkpoint.id) {
                self.workers.last_mut().unwrap().process.kill()?;
            }
        }
        Ok(())
    }

    fn take_checkpoint(&mut self, stops: bool) -> Result<()> {
        self.checkpoint.id += 1;
        let checkpoint = self.checkpoint.id;
        self.ask_each_worker(&HostFrame::Barrier {
            request: 0,
            checkpoint,
            is_savepoint: stops,
        })?;
        self.checkpoint.leader_state = Encoded(self.leader.snapshot(checkpoint, stops)?);
        let temporary = self.file.with_extension("tmp");
        fs::write(&temporary, Encoded::new(&self.checkpoint)?.0)?;
        fs::rename(&temporary, &self.file)?;
        self.leader.checkpoint_stored(checkpoint)?;
        for number in 0..self.workers.len() {
            HostFrame::Stored {
                request: 0,
                checkpoint,
            }
            .write(&mut self.workers[number].control)?;
            self.wait_for_answer()?;
        }
        if !stops {
            for worker in &mut self.workers {
                HostFrame::Resume.write(&mut worker.control)?;
            }
        }
        Ok(())
    }

    /// Asks each worker once all that send to it have answered.
    fn ask_each_worker(&mut self, request: &HostFrame) -> Result<()> {
        for number in 0..self.workers.len() {
            request.write(&mut self.workers[number].data)?;
            self.wait_for_answer()?;
        }
        Ok(())
    }

    fn wait_for_answer(&mut self) -> Result<()> {
        loop {
            match self.incoming.recv().map_err(Error::failed)? {
                (_, Some(ChildFrame::Done { .. })) => return Ok(()),
                incoming => self.handle(incoming)?,
            }
        }
    }

    fn handle(&mut self, (number, frame): Incoming) -> Result<()> {
        let stage = self.workers[number].id.stage;
        let state = &mut self.checkpoint.keyed_state;
        match frame.ok_or_else(|| Error::failed("a worker has gone"))? {
            ChildFrame::Record {
                destination: Destination::Leader,
                record,
            } => self.leader.receive(record.into())?,
            ChildFrame::Record {
                destination: Destination::Stage(stage),
                record,
            } => {
                let index =
                    cluster::receiver_of(&record, self.plan.stages()[stage].instances).unwrap();
                let receiver = self
                    .workers
                    .iter_mut()
                    .find(|worker| worker.id == WorkerId { stage, index });
                HostFrame::Record(record.into()).write(&mut receiver.unwrap().data)?;
            }
            ChildFrame::Put {
                key_group,
                number,
                entry,
            } => {
                state
                    .entry((stage, key_group))
                    .or_default()
                    .insert(number, Encoded(entry.into()));
            }
            ChildFrame::Trim { key_group, number } => {
                state
                    .entry((stage, key_group))
                    .or_default()
                    .retain(|&kept, _| kept >= number);
            }
            ChildFrame::Fetch { key_group } => {
                let control = &mut self.workers[number].control;
                for (&number, entry) in state.entry((stage, key_group)).or_default().iter() {
                    HostFrame::Entry {
                        number,
                        entry: entry.0.clone(),
                    }
                    .write(control)?;
                }
                HostFrame::EndOfEntries.write(control)?;
            }
            ChildFrame::Fail { message, .. } => return Err(Error::failed(message)),
            _ => {}
        }
        Ok(())
    }
}
