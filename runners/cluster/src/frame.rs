//! The messages between a host and its child process.
//!
//! ```text
//! frame = tag (1 byte), int (4 bytes), long (8 bytes), length (4 bytes), payload
//! ```
//!
//! Numbers are big-endian. The tag says what the two numbers and the payload mean. A frame with a
//! `request` number is answered by a [`ChildFrame::Done`] with the same number.
//!
//! The *engine* is the cluster system that runs the job, such as Flink. The *host* is Panewise's
//! code inside the engine, which starts the user's program as child processes. A *worker* is a
//! child process that runs one parallel instance of a stage (a chain of steps between two
//! shuffles). The *leader* is the one process of a cluster job that starts the workers and commits
//! the sinks. The *planner* is a short run of the program that decides how many instances each
//! stage has. The *layout* is the planner's decision.
//!
//! A child has two sockets. The *data socket* carries the child's input and all that the child
//! sends. The *control socket* carries the host's frames that must not wait behind input.

use std::borrow::Cow;
use std::io::{self, ErrorKind, Read, Write};

use crate::messages::Destination;
use crate::worker::WorkerId;

const HEADER_BYTES: usize = 17;
/// The most that is allocated for a payload before its bytes have arrived.
const MAX_PREALLOCATION: usize = 4 << 20;
/// The values of a frame's `int` that stand for the leader and the planner. For a worker, `int` is
/// the position of its stage.
const LEADER: i32 = -1;
const PLANNER: i32 = -2;

/// The first byte of each kind of frame.
mod tag {
    pub(super) const OPEN: u8 = 0;
    pub(super) const RESTORE: u8 = 1;
    pub(super) const RECORD: u8 = 2;
    pub(super) const BARRIER: u8 = 3;
    pub(super) const END: u8 = 4;
    pub(super) const STORED: u8 = 5;
    pub(super) const RESUME: u8 = 6;
    pub(super) const ENTRY: u8 = 7;
    pub(super) const RELAY_ANSWER: u8 = 8;
    pub(super) const DONE: u8 = 9;
    pub(super) const PUT: u8 = 10;
    pub(super) const TRIM: u8 = 11;
    pub(super) const FETCH: u8 = 12;
    pub(super) const WATERMARK: u8 = 13;
    pub(super) const GAUGE: u8 = 14;
    pub(super) const RELAY: u8 = 15;
    pub(super) const FINISH: u8 = 16;
    pub(super) const FAIL: u8 = 17;
}

/// What a child process is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The planner, which decides the job's [`Layout`](crate::Layout), answers with that, and
    /// exits.
    Planner {
        /// The engine's parallelism.
        parallelism: usize,
    },
    /// The job's leader.
    Leader,
    /// A worker.
    Worker(WorkerId),
}

/// A message from the host to its child.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's comment explains its fields")]
pub enum HostFrame {
    /// The first frame on the data socket. `layout` is the job's layout as JSON, or empty for the
    /// planner.
    Open { role: Role, layout: Vec<u8> },
    /// Gives the leader its `state` in the engine's `checkpoint`, which is 0 if none was restored.
    Restore {
        request: i32,
        checkpoint: u64,
        state: Vec<u8>,
    },
    /// A record that another process has sent.
    Record(Vec<u8>),
    /// An aligned barrier. For the leader, `is_savepoint` marks any savepoint. For a worker, it
    /// marks only a savepoint at which the job stops. The leader answers with its state, and a
    /// worker waits for [`Resume`](Self::Resume) after its answer.
    Barrier {
        request: i32,
        checkpoint: u64,
        is_savepoint: bool,
    },
    /// There is no more input.
    End { request: i32 },
    /// A checkpoint is stored. A worker gets this on the control socket. The leader answers with
    /// one byte if the job has ended for good, and otherwise with no bytes.
    Stored { request: i32, checkpoint: u64 },
    /// On the control socket: the engine has its snapshot, and the worker may go on.
    Resume,
    /// On the control socket: one entry of keyed state, in answer to [`ChildFrame::Fetch`].
    Entry { number: u64, entry: Vec<u8> },
    /// On the control socket: all the entries in answer to a `Fetch` have been sent.
    EndOfEntries,
    /// On the control socket: the submitting program's answer to [`ChildFrame::Relay`].
    RelayAnswer(Vec<u8>),
}

/// A message from a child to its host, on the data socket.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's comment explains its fields")]
pub enum ChildFrame<'a> {
    /// A record for the engine to carry.
    Record {
        destination: Destination,
        record: Cow<'a, [u8]>,
    },
    /// Answers a request.
    Done { request: i32, answer: Cow<'a, [u8]> },
    /// Adds a numbered entry to the engine's keyed state for a key group. See
    /// [`KeyedStateStore::put`](crate::KeyedStateStore::put).
    Put {
        key_group: usize,
        number: u64,
        entry: Cow<'a, [u8]>,
    },
    /// Removes a key group's entries whose numbers are below `number`. See
    /// [`KeyedStateStore::remove_below`](crate::KeyedStateStore::remove_below).
    Trim { key_group: usize, number: u64 },
    /// Asks for all of a key group's entries. See
    /// [`KeyedStateStore::fetch`](crate::KeyedStateStore::fetch).
    Fetch { key_group: usize },
    /// The worker's watermark, which only the engine's monitoring uses.
    Watermark { millis: i64 },
    /// The value of a metric, for the engine's monitoring.
    Gauge { name: Cow<'a, str>, value: u64 },
    /// A message from the leader, for the engine to pass on to the submitting program.
    Relay(Cow<'a, [u8]>),
    /// The leader is [finishing](crate::Leader::is_finishing): the job's last output is committed,
    /// so the engine should end every input.
    Finish,
    /// The child has failed. If the error `is_fatal`, a restart would not help.
    Fail {
        is_fatal: bool,
        message: Cow<'a, str>,
    },
}

/// A frame of either direction, as it is laid out.
struct RawFrame<'a> {
    tag: u8,
    int: i32,
    long: u64,
    payload: Cow<'a, [u8]>,
}

fn invalid() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "a frame is not valid")
}

fn index(number: impl TryInto<usize>) -> io::Result<usize> {
    number.try_into().map_err(|_| invalid())
}

fn read_array<const N: usize>(socket: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes)?;
    Ok(bytes)
}

impl<'a> RawFrame<'a> {
    fn new(tag: u8, int: i32, long: u64, payload: &'a [u8]) -> Self {
        Self {
            tag,
            int,
            long,
            payload: payload.into(),
        }
    }

    fn read(socket: &mut impl Read) -> io::Result<Self> {
        let [tag] = read_array(socket)?;
        let int = i32::from_be_bytes(read_array(socket)?);
        let long = u64::from_be_bytes(read_array(socket)?);
        let length = index(i32::from_be_bytes(read_array(socket)?))?;
        let mut payload = Vec::with_capacity(length.min(MAX_PREALLOCATION));
        if socket.take(length as u64).read_to_end(&mut payload)? < length {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(Self {
            tag,
            int,
            long,
            payload: payload.into(),
        })
    }

    /// Fails with [`ErrorKind::FileTooLarge`] if the payload has 2 GiB or more.
    fn write(&self, socket: &mut impl Write) -> io::Result<()> {
        let length = i32::try_from(self.payload.len()).map_err(|_| ErrorKind::FileTooLarge)?;
        let mut header = Vec::with_capacity(HEADER_BYTES);
        header.push(self.tag);
        header.extend(self.int.to_be_bytes());
        header.extend(self.long.to_be_bytes());
        header.extend(length.to_be_bytes());
        socket.write_all(&header)?;
        socket.write_all(&self.payload)
    }
}

impl HostFrame {
    /// Reads one frame.
    pub fn read(socket: &mut impl Read) -> io::Result<Self> {
        let RawFrame {
            tag,
            int,
            long,
            payload,
        } = RawFrame::read(socket)?;
        let payload = payload.into_owned();
        Ok(match tag {
            tag::OPEN => {
                let role = match int {
                    PLANNER => Role::Planner {
                        parallelism: index(long)?,
                    },
                    LEADER => Role::Leader,
                    stage => Role::Worker(WorkerId {
                        stage: index(stage)?,
                        index: index(long)?,
                    }),
                };
                Self::Open {
                    role,
                    layout: payload,
                }
            }
            tag::RESTORE => Self::Restore {
                request: int,
                checkpoint: long,
                state: payload,
            },
            tag::RECORD => Self::Record(payload),
            tag::BARRIER => Self::Barrier {
                request: int,
                checkpoint: long,
                is_savepoint: payload == [1],
            },
            tag::END => Self::End { request: int },
            tag::STORED => Self::Stored {
                request: int,
                checkpoint: long,
            },
            tag::RESUME => Self::Resume,
            tag::ENTRY if int == 0 => Self::EndOfEntries,
            tag::ENTRY => Self::Entry {
                number: long,
                entry: payload,
            },
            tag::RELAY_ANSWER => Self::RelayAnswer(payload),
            _ => return Err(invalid()),
        })
    }

    /// Writes the frame.
    pub fn write(&self, socket: &mut impl Write) -> io::Result<()> {
        let frame = match self {
            Self::Open { role, layout } => match *role {
                Role::Planner { parallelism } => {
                    RawFrame::new(tag::OPEN, PLANNER, parallelism as u64, layout)
                }
                Role::Leader => RawFrame::new(tag::OPEN, LEADER, 0, layout),
                Role::Worker(id) => {
                    RawFrame::new(tag::OPEN, id.stage as i32, id.index as u64, layout)
                }
            },
            Self::Restore {
                request,
                checkpoint,
                state,
            } => RawFrame::new(tag::RESTORE, *request, *checkpoint, state),
            Self::Record(record) => RawFrame::new(tag::RECORD, 0, 0, record),
            Self::Barrier {
                request,
                checkpoint,
                is_savepoint,
            } => RawFrame::new(
                tag::BARRIER,
                *request,
                *checkpoint,
                if *is_savepoint { &[1] } else { &[0] },
            ),
            Self::End { request } => RawFrame::new(tag::END, *request, 0, &[]),
            Self::Stored {
                request,
                checkpoint,
            } => RawFrame::new(tag::STORED, *request, *checkpoint, &[]),
            Self::Resume => RawFrame::new(tag::RESUME, 0, 0, &[]),
            Self::Entry { number, entry } => RawFrame::new(tag::ENTRY, 1, *number, entry),
            Self::EndOfEntries => RawFrame::new(tag::ENTRY, 0, 0, &[]),
            Self::RelayAnswer(answer) => RawFrame::new(tag::RELAY_ANSWER, 0, 0, answer),
        };
        frame.write(socket)
    }
}

impl ChildFrame<'_> {
    /// Reads one frame.
    pub fn read(socket: &mut impl Read) -> io::Result<Self> {
        let RawFrame {
            tag,
            int,
            long,
            payload,
        } = RawFrame::read(socket)?;
        let text = || Cow::Owned(String::from_utf8_lossy(&payload).into_owned());
        Ok(match tag {
            tag::RECORD if int == LEADER => Self::Record {
                destination: Destination::Leader,
                record: payload,
            },
            tag::RECORD => Self::Record {
                destination: Destination::Stage(index(int)?),
                record: payload,
            },
            tag::DONE => Self::Done {
                request: int,
                answer: payload,
            },
            tag::PUT => Self::Put {
                key_group: index(int)?,
                number: long,
                entry: payload,
            },
            tag::TRIM => Self::Trim {
                key_group: index(int)?,
                number: long,
            },
            tag::FETCH => Self::Fetch {
                key_group: index(int)?,
            },
            tag::WATERMARK => Self::Watermark {
                millis: long.cast_signed(),
            },
            tag::GAUGE => Self::Gauge {
                name: text(),
                value: long,
            },
            tag::RELAY => Self::Relay(payload),
            tag::FINISH => Self::Finish,
            tag::FAIL => Self::Fail {
                is_fatal: int == 1,
                message: text(),
            },
            _ => return Err(invalid()),
        })
    }

    /// Writes the frame.
    pub fn write(&self, socket: &mut impl Write) -> io::Result<()> {
        let frame = match self {
            Self::Record {
                destination,
                record,
            } => match *destination {
                Destination::Leader => RawFrame::new(tag::RECORD, LEADER, 0, record),
                Destination::Stage(stage) => RawFrame::new(tag::RECORD, stage as i32, 0, record),
            },
            Self::Done { request, answer } => RawFrame::new(tag::DONE, *request, 0, answer),
            Self::Put {
                key_group,
                number,
                entry,
            } => RawFrame::new(tag::PUT, *key_group as i32, *number, entry),
            Self::Trim { key_group, number } => {
                RawFrame::new(tag::TRIM, *key_group as i32, *number, &[])
            }
            Self::Fetch { key_group } => RawFrame::new(tag::FETCH, *key_group as i32, 0, &[]),
            Self::Watermark { millis } => {
                RawFrame::new(tag::WATERMARK, 0, millis.cast_unsigned(), &[])
            }
            Self::Gauge { name, value } => RawFrame::new(tag::GAUGE, 0, *value, name.as_bytes()),
            Self::Relay(message) => RawFrame::new(tag::RELAY, 0, 0, message),
            Self::Finish => RawFrame::new(tag::FINISH, 0, 0, &[]),
            Self::Fail { is_fatal, message } => {
                RawFrame::new(tag::FAIL, (*is_fatal).into(), 0, message.as_bytes())
            }
        };
        frame.write(socket)
    }
}

/// Returns a list of texts as a host reads it, with a zero byte after each.
pub fn zero_terminated(texts: impl IntoIterator<Item: AsRef<str>>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for text in texts {
        bytes.extend(text.as_ref().as_bytes());
        bytes.push(0);
    }
    bytes
}
