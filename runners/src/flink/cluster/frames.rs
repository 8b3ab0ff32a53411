//! The two sockets to the host. On the first come frames in their order among the input, and on the second those that must not wait.
//!
//! ```text
//! frame = tag (1 byte), a (4 bytes), b (8 bytes), length (4 bytes), payload        numbers are big-endian
//! ```

use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, channel, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use panewise_sdk::{Error, ErrorKind, Result};

use crate::control::{JobControl, lock};

/// The roles that are not the number of a stage.
pub(super) const LEADER: i32 = -1;
pub(super) const PLANNER: i32 = -2;
/// How long the process may take to end once the host has gone.
const GRACE: Duration = Duration::from_millis(800);

/// In the order of the host's `Frame.Tag`. A *request* has a number in `a`, which its `Done` repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tag {
    /// The role `a`, the instance or parallelism `b`, and the layout.
    Open,
    /// A request with the leader's state in Flink's checkpoint `b`, or with nothing.
    Restore,
    /// A record for Flink to carry. From the child it has the receiving role `a`.
    Data,
    /// A request for a snapshot for Flink's checkpoint `b`. The leader is told whether that is a savepoint, and a
    /// worker whether the job stops there.
    Barrier,
    /// A request to finish, since there is no more input.
    End,
    /// A request that says that Flink's checkpoint `b` is durable. The leader's answer has a byte if the job has ended for good.
    Complete,
    /// Flink has its snapshot, and the job goes on.
    Go,
    /// The entry `b` of a log, or if `a` is 0 the end of those.
    Entry,
    /// The letter that answers a `Call`.
    Answer,
    Done,
    /// Adds the entry `b` to the log of key group `a`.
    Put,
    /// Removes the entries below `b` from it.
    Trim,
    /// Asks for all of it.
    Fetch,
    /// The watermark `b`, in milliseconds, for display.
    Watermark,
    /// The value `b` of the metric that the payload names.
    Gauge,
    /// A letter for the post office.
    Call,
    /// The job may end.
    Finish,
    /// An error, which a restart would not mend if `a` is 1.
    Fail,
}

const FROM_HOST: [Tag; 9] = [
    Tag::Open,
    Tag::Restore,
    Tag::Data,
    Tag::Barrier,
    Tag::End,
    Tag::Complete,
    Tag::Go,
    Tag::Entry,
    Tag::Answer,
];

pub(super) struct Frame {
    pub(super) tag: Tag,
    pub(super) a: i32,
    pub(super) b: u64,
    pub(super) payload: Vec<u8>,
}

fn read(socket: &mut impl Read) -> io::Result<Frame> {
    fn bytes<const N: usize>(socket: &mut impl Read) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        socket.read_exact(&mut bytes).map(|()| bytes)
    }
    let tag = *FROM_HOST.get(usize::from(bytes::<1>(socket)?[0])).ok_or(io::ErrorKind::InvalidData)?;
    let (a, b) = (i32::from_be_bytes(bytes(socket)?), u64::from_be_bytes(bytes(socket)?));
    let mut payload = vec![0; u32::from_be_bytes(bytes(socket)?) as usize];
    socket.read_exact(&mut payload).map(|()| Frame { tag, a, b, payload })
}

#[derive(Clone)]
pub(super) struct Outlet {
    socket: Arc<Mutex<UnixStream>>,
    /// Whether a step's error is worth a restart.
    restarts: bool,
}

pub(super) struct Inlet {
    pub(super) input: Receiver<Frame>,
    /// `Go`, `Entry` and `Answer`.
    pub(super) signals: Receiver<Frame>,
    /// A worker's `Complete`.
    pub(super) completions: Receiver<Frame>,
    /// It rings for each frame of input, and is halted when the host has gone.
    pub(super) bell: JobControl,
}

pub(super) fn gone<E>(_: E) -> Error {
    Error::failed("the host has gone")
}

impl Outlet {
    pub(super) fn send(&self, tag: Tag, a: i32, b: u64, payload: &[u8]) -> Result<()> {
        let length = i32::try_from(payload.len()).map_err(|_| {
            Error::failed("a batch or a checkpoint's pending output is over Flink's limit of 2 GiB")
                .help("lower --batch-size or --checkpoint-interval")
        })?;
        let head = [&[tag as u8][..], &a.to_be_bytes(), &b.to_be_bytes(), &length.to_be_bytes()].concat();
        let mut socket = lock(&self.socket);
        socket.write_all(&head).and_then(|()| socket.write_all(payload)).map_err(gone)
    }

    pub(super) fn done(&self, request: &Frame, payload: &[u8]) -> Result<()> {
        self.send(Tag::Done, request.a, 0, payload)
    }

    pub(super) fn fail(&self, error: &Error) {
        let is_hopeless =
            !self.restarts || matches!(error.kind(), ErrorKind::Refused(_) | ErrorKind::Superseded);
        _ = self.send(
            Tag::Fail,
            is_hopeless.into(),
            0,
            format!("{error}\n  kind: {:?}", error.kind()).as_bytes(),
        );
    }
}

pub(super) fn connect(restarts: bool) -> Result<(Outlet, Inlet)> {
    let connect = || UnixStream::connect(std::env::var_os("PANEWISE_FLINK_SOCKET").unwrap_or_default());
    let (data, control, bell) = (connect()?, connect()?, JobControl::default());
    let ((inputs, input), (signal, signals), (complete, completions)) =
        (sync_channel(8), channel(), channel());
    let (mut socket, ring) = (BufReader::new(data.try_clone()?), bell.clone());
    thread::Builder::new().name("panewise-input".into()).spawn(move || {
        while read(&mut socket).is_ok_and(|frame| inputs.send(frame).is_ok()) {
            ring.ring();
        }
    })?;
    let (mut socket, ring) = (BufReader::new(control), bell.clone());
    // It never waits for the worker, so it ends the process even if a closure is stuck.
    thread::Builder::new().name("panewise-control".into()).spawn(move || {
        while let Ok(frame) = read(&mut socket) {
            _ = if frame.tag == Tag::Complete { complete.send(frame) } else { signal.send(frame) };
        }
        drop((signal, complete));
        ring.halt();
        thread::sleep(GRACE);
        std::process::exit(1)
    })?;
    Ok((Outlet { socket: Arc::new(data.into()), restarts }, Inlet { input, signals, completions, bell }))
}
