//! Runs a [`Worker`], which is one instance of a stage (a chain of steps between two shuffles), on
//! the frames (messages) from the host.
//!
//! The *host* is Panewise's code inside the engine, which starts the user's program as child
//! processes. The *engine* is the cluster system that runs the job, such as Flink. The *client* is
//! the program that submitted the job. The engine stores a worker's keyed state as numbered
//! *entries* for each key group.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, Write, stdout};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::task::{Wake, Waker};
use std::thread;

use panewise_runner::control::ControlHandle;
use panewise_runner::environment::LocalEnvironment;
use panewise_runner::plan::Plan;
use panewise_sdk::Result;
use panewise_sdk::checkpoint::Encoded;

use super::connection::{HostReceiver, HostSender, host_gone, unexpected_frame};
use crate::client::JobEvent;
use crate::frame::{ChildFrame, HostFrame};
use crate::messages::WorkerReport;
use crate::state_log::KeyedStateStore;
use crate::worker::{CommitCallbacks, Input, Progress, Worker, WorkerId};

/// Works until the host has gone.
pub(super) fn run(
    plan: Arc<Plan>,
    id: WorkerId,
    sender: &HostSender,
    receiver: HostReceiver,
) -> Result<()> {
    // `data` has the records, the barriers and the end of the input. `control` has the host's
    // answers, and `stored` has its notices that a checkpoint is stored. `wakeups` is woken for
    // each frame on `data`, and is halted when the host has gone.
    let HostReceiver {
        data,
        control,
        stored,
        wakeups,
    } = receiver;
    let control = Rc::new(control);
    let store = Box::new(HostStateStore {
        sender: sender.clone(),
        control: Rc::clone(&control),
    });
    let environment = Arc::new(LocalEnvironment::default());
    let mut worker = Worker::new(plan, id, environment, Arc::new(sender.clone()), store);
    start_callback_thread(worker.commit_callbacks(), stored, sender.clone())?;
    // The runtime serves timers and the I/O of users' futures.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()?;
    let _runtime = runtime.enter();
    let mut printed = CapturedStdout::start()?;

    let waker = Waker::from(Arc::new(WakeWorker(wakeups.clone())));
    // The number of the barrier or end-of-input request that the worker has yet to answer.
    let mut open_request = 0;
    while !wakeups.is_halted() {
        let progress = worker.work(&waker)?;
        if matches!(progress, Progress::BarrierPassed | Progress::Ended) {
            stdout().flush()?;
            printed.forward(sender)?;
            sender.answer(open_request, &[])?;
            if progress == Progress::BarrierPassed {
                // The host sends `Resume` once the engine has its snapshot.
                control.recv().map_err(host_gone)?;
            }
            continue;
        }
        printed.forward(sender)?;
        if worker.accepts_input()
            && let Ok(frame) = data.try_recv()
        {
            let input = match frame {
                HostFrame::Record(record) => Input::Record(record),
                HostFrame::Barrier {
                    request,
                    checkpoint,
                    is_savepoint,
                } => {
                    open_request = request;
                    Input::Barrier {
                        checkpoint,
                        stops: is_savepoint,
                    }
                }
                HostFrame::End { request } => {
                    open_request = request;
                    Input::End
                }
                _ => return Err(unexpected_frame()),
            };
            worker.receive(input)?;
        } else if progress == Progress::Idle {
            wakeups.wait(worker.idle_time());
        }
    }
    Ok(())
}

/// Runs the commit callbacks, such as acknowledgements to a broker, on a thread of their own,
/// because the worker may be waiting at a barrier.
fn start_callback_thread(
    callbacks: CommitCallbacks,
    notices: Receiver<HostFrame>,
    sender: HostSender,
) -> Result<()> {
    thread::Builder::new()
        .name("panewise-callbacks".into())
        .spawn(move || {
            while let Ok(HostFrame::Stored {
                request,
                checkpoint,
            }) = notices.recv()
            {
                if let Err(error) = callbacks
                    .checkpoint_stored(checkpoint)
                    .and_then(|()| sender.answer(request, &[]))
                {
                    sender.fail(&error);
                    return;
                }
            }
        })?;
    Ok(())
}

/// Ends the worker's wait for input.
struct WakeWorker(ControlHandle);

impl Wake for WakeWorker {
    fn wake(self: Arc<Self>) {
        self.0.wake_coordinator();
    }
}

/// The engine's keyed state, reached through the host.
struct HostStateStore {
    sender: HostSender,
    control: Rc<Receiver<HostFrame>>,
}

impl KeyedStateStore for HostStateStore {
    fn put(&self, key_group: usize, number: u64, entry: &[u8]) -> Result<()> {
        self.sender.send_frame(&ChildFrame::Put {
            key_group,
            number,
            entry: entry.into(),
        })
    }

    fn remove_below(&self, key_group: usize, number: u64) -> Result<()> {
        self.sender
            .send_frame(&ChildFrame::Trim { key_group, number })
    }

    fn fetch(&self, key_group: usize) -> Result<BTreeMap<u64, Vec<u8>>> {
        self.sender.send_frame(&ChildFrame::Fetch { key_group })?;
        let mut entries = BTreeMap::new();
        while let HostFrame::Entry { number, entry } = self.control.recv().map_err(host_gone)? {
            entries.insert(number, entry);
        }
        Ok(entries)
    }
}

/// A temporary file that takes this process's standard output, so that what closures print can be
/// sent to the client in order with the worker's other records.
struct CapturedStdout(File);

impl CapturedStdout {
    fn start() -> io::Result<Self> {
        let file = tempfile::Builder::new()
            .append(true)
            .tempfile()?
            .into_file();
        stdout().flush()?;
        rustix::stdio::dup2_stdout(&file)?;
        Ok(Self(file))
    }

    /// Sends on what has been printed since the last call.
    fn forward(&mut self, sender: &HostSender) -> Result<()> {
        if self.0.metadata()?.len() == 0 {
            return Ok(());
        }
        // The lock keeps other threads from printing between the read and the truncation.
        let _lock = stdout().lock();
        let mut text = Vec::new();
        self.0.rewind()?;
        self.0.read_to_end(&mut text)?;
        self.0.set_len(0)?;
        // The report goes to the job's leader process, which passes it on to the client.
        WorkerReport::Event(JobEvent::Printed(Encoded(text))).send(sender)
    }
}
