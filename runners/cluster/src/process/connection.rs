//! A child process's two connections to its host.
//!
//! The *data socket* carries the frames that must keep their order among the records. The *control
//! socket* carries the frames from the host that must not wait behind records.
//!
//! The *host* is Panewise's code inside the engine, which starts the user's program as child
//! processes. The *engine* is the cluster system that runs the job, such as Flink. A *frame* is one
//! message to or from the host. A *record* is data that the engine carries between the job's
//! processes. The *worker* is the loop in this process that handles the frames.

use std::io::{self, BufReader};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, channel, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use panewise_runner::control::ControlHandle;
use panewise_runner::sync::lock;
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, ErrorKind, Result};

use crate::frame::{ChildFrame, HostFrame};
use crate::messages::{Destination, Transport};

/// The environment variable that holds the path of the host's Unix socket. A child connects to it
/// twice: first for the data socket, and then for the control socket.
pub const SOCKET_VARIABLE: &str = "PANEWISE_WORKER_SOCKET";
/// How long the process may take to end once the host has gone.
const EXIT_GRACE: Duration = Duration::from_millis(800);
/// How many frames are read ahead from the data socket.
const QUEUED_FRAMES: usize = 8;

/// Sends frames to the host. Clones share the socket.
#[derive(Clone)]
pub struct HostSender {
    socket: Arc<Mutex<UnixStream>>,
    /// Whether the user has asked for restarts after a step's error, with `--restarts`.
    restarts_after_errors: bool,
}

/// The frames that come from the host.
pub struct HostReceiver {
    /// The frames of the data socket.
    pub data: Receiver<HostFrame>,
    /// The frames of the control socket, except for notices of stored checkpoints.
    pub control: Receiver<HostFrame>,
    /// The notices of stored checkpoints that come on the control socket.
    pub(super) stored: Receiver<HostFrame>,
    /// The handle on which the worker's loop waits. The handle is woken for each frame of the data
    /// socket. When the host has gone, the handle is halted, which ends that loop.
    pub(super) wakeups: ControlHandle,
}

/// Returns the error for a closed connection to the host.
pub fn host_gone<E>(_cause: E) -> Error {
    Error::failed("the host has gone")
}

/// Returns the error for a frame that the protocol does not allow at this point.
pub fn unexpected_frame() -> Error {
    Error::failed("the host has sent an unexpected frame")
}

impl HostSender {
    /// Sends a frame.
    pub fn send_frame(&self, frame: &ChildFrame<'_>) -> Result<()> {
        frame.write(&mut *lock(&self.socket)).map_err(|error| {
            if error.kind() != io::ErrorKind::FileTooLarge {
                return host_gone(error);
            }
            Error::failed(
                "a batch or a checkpoint's pending output is over the cluster's limit of 2 GiB",
            )
            .help("lower --batch-size or --checkpoint-interval")
        })
    }

    /// Answers a request.
    pub fn answer(&self, request: i32, answer: &[u8]) -> Result<()> {
        self.send_frame(&ChildFrame::Done {
            request,
            answer: answer.into(),
        })
    }

    /// Reports the error that ends this process. The last line of the message has the error's kind.
    pub(super) fn fail(&self, error: &Error) {
        // A restart cannot help after a validation error (`Refused`), or after another copy of the
        // job has taken over (`Superseded`).
        let is_fatal = !self.restarts_after_errors
            || matches!(error.kind(), ErrorKind::Refused(_) | ErrorKind::Superseded);
        let message = format!("{error}\n  kind: {:?}", error.kind()).into();
        _ = self.send_frame(&ChildFrame::Fail { is_fatal, message });
    }
}

impl Transport for HostSender {
    fn send(&self, destination: Destination, record: &[u8]) -> Result<()> {
        self.send_frame(&ChildFrame::Record {
            destination,
            record: record.into(),
        })
    }

    fn show_watermark(&self, watermark: Timestamp) -> Result<()> {
        let millis = if watermark == Timestamp::MAX {
            i64::MAX
        } else {
            watermark.as_millis()
        };
        self.send_frame(&ChildFrame::Watermark { millis })
    }

    fn show_metric(&self, name: &str, value: u64) -> Result<()> {
        self.send_frame(&ChildFrame::Gauge {
            name: name.into(),
            value,
        })
    }
}

/// Connects to the host, and starts a thread to read each socket.
pub(super) fn connect(restarts_after_errors: bool) -> Result<(HostSender, HostReceiver)> {
    let path = std::env::var_os(SOCKET_VARIABLE).unwrap_or_default();
    let data_socket = UnixStream::connect(&path)?;
    let control_socket = UnixStream::connect(&path)?;
    let wakeups = ControlHandle::default();

    let (send_data, data) = sync_channel(QUEUED_FRAMES);
    let mut socket = BufReader::new(data_socket.try_clone()?);
    let worker_loop = wakeups.clone();
    thread::Builder::new()
        .name("panewise-input".into())
        .spawn(move || {
            while let Ok(frame) = HostFrame::read(&mut socket)
                && send_data.send(frame).is_ok()
            {
                worker_loop.wake_coordinator();
            }
        })?;

    let (send_control, control) = channel();
    let (send_stored, stored) = channel();
    let mut socket = BufReader::new(control_socket);
    let worker_loop = wakeups.clone();
    // This thread never waits for the worker, so it can end the process when the host has gone,
    // even if a user's closure is stuck.
    thread::Builder::new()
        .name("panewise-control".into())
        .spawn(move || {
            while let Ok(frame) = HostFrame::read(&mut socket) {
                _ = match frame {
                    HostFrame::Stored { .. } => send_stored.send(frame),
                    _ => send_control.send(frame),
                };
            }
            drop(send_control);
            drop(send_stored);
            worker_loop.halt();
            thread::sleep(EXIT_GRACE);
            std::process::exit(1)
        })?;
    let sender = HostSender {
        socket: Arc::new(Mutex::new(data_socket)),
        restarts_after_errors,
    };
    Ok((
        sender,
        HostReceiver {
            data,
            control,
            stored,
            wakeups,
        },
    ))
}
