//! An adapter that lets a source be written as an async loop over its client library.
//!
//! The loop runs on its own thread and pushes [`Item`]s into a [`Feeder`]. The items travel in
//! batches through a bounded channel to an [`AsyncReader`], which is the [`Reader`] that the runner
//! polls. Throughout, `T` is the type of the records and `S` is the type of the source's position.
//!
//! A *batch* here is a vector of items in that channel. A *chunk* is the runner's buffer for the
//! output of one call to `Reader::read`. A job that is *stopped* can resume later, and a job that
//! is *drained* finishes for good.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};

use futures::FutureExt;
use panewise_sdk::source::{Chunk, Read, Reader, Reject};
use panewise_sdk::{Error, ErrorKind, Result};
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::sync::watch;

use super::BackOff;

/// The number of items at which a batch is sent to the reader.
const BATCH_SIZE: usize = 1024;
/// The number of batches that may wait in the channel.
const MAX_QUEUED_BATCHES: usize = 8;

/// A message from the source's loop to the reader.
pub(crate) enum Item<T, S> {
    Record(T),
    /// A record that must be emitted in the same chunk as the record before it, such as the new row
    /// of a database update, which follows the retraction of the old row.
    PairedRecord(T),
    /// A record that could not be decoded (a dead letter).
    Reject(Box<Reject>),
    /// The position after all earlier items. The reader can pause for a checkpoint only here.
    Position(S),
    /// A message for the user.
    Notice(String),
    /// The backlog at the server, in a unit that the source chooses, such as messages or bytes.
    Lag(u64),
    /// A request to take a checkpoint soon.
    RequestCheckpoint,
    /// A report that the server has nothing more for now.
    CaughtUp,
    /// The result of the source's loop, which is the last item.
    End(Result<()>),
}

/// The sending side of the channel, which the source's loop uses.
pub(crate) struct Feeder<T, S> {
    sender: Sender<Vec<Item<T, S>>>,
    /// The items that have not been sent yet.
    batch: Vec<Item<T, S>>,
    /// A signal that changes when the job is stopped or drained, if the server cannot send the
    /// source's records again. It is `None` after [`Self::ignore_stop_signal`].
    stop_signal: Option<watch::Receiver<()>>,
}

fn reader_closed() -> Error {
    Error::new(ErrorKind::OutputClosed, "the reader has been closed")
}

impl<T, S> Feeder<T, S> {
    /// Adds an item to the current batch.
    pub(crate) fn push(&mut self, item: Item<T, S>) {
        self.batch.push(item);
    }

    /// Sends the current batch, waiting for room in the channel.
    pub(crate) async fn flush(&mut self) -> Result<()> {
        let batch = std::mem::take(&mut self.batch);
        self.sender.send(batch).await.map_err(|_| reader_closed())
    }

    /// Lets the loop continue after a stop or a drain has made [`wait`](Self::wait) fail, so that
    /// the loop can emit the records that it has already fetched.
    pub(crate) fn ignore_stop_signal(&mut self) {
        self.stop_signal = None;
    }

    /// Awaits a future. The loop must use this for anything that may take time.
    ///
    /// If the future is not ready at once, the current batch is sent first, ending in
    /// [`Item::CaughtUp`] if `pending_means_caught_up` is set. Fails with the kind `OutputClosed`
    /// if the reader has been dropped or the stop signal has been given.
    pub(crate) async fn wait<O>(
        &mut self,
        pending_means_caught_up: bool,
        future: impl Future<Output = O>,
    ) -> Result<O> {
        if let Some(signal) = &self.stop_signal
            && signal.has_changed().unwrap_or(true)
        {
            return Err(reader_closed());
        }
        if self.batch.len() >= BATCH_SIZE {
            self.flush().await?;
        }
        let mut future = pin!(future);
        let first_poll = poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx))).await;
        if let Poll::Ready(output) = first_poll {
            return Ok(output);
        }
        if pending_means_caught_up {
            self.push(Item::CaughtUp);
        }
        self.flush().await?;
        let mut signal = self.stop_signal.clone();
        // Without a signal this gives `None`, which disables its branch below.
        let stopped = async { Some(signal.as_mut()?.changed().await) };
        tokio::select! {
            output = future => Ok(output),
            Some(_) = stopped => Err(reader_closed()),
            () = self.sender.closed() => Err(reader_closed()),
        }
    }

    /// Tells the user that a connection has failed, and waits until it is time to reconnect. Fails
    /// with the error if it is permanent.
    pub(crate) async fn back_off(&mut self, back_off: &mut BackOff, error: Error) -> Result<()> {
        let (delay, notice) = back_off.next_delay(error)?;
        self.push(Item::Notice(notice));
        self.wait(false, tokio::time::sleep(delay)).await
    }
}

/// Runs `feed` on a new thread, and returns a reader of its items that starts at `position`.
///
/// If `cannot_replay` is set, the server will not send a record twice, so a stop or a drain emits
/// all records that have been fetched.
pub(crate) fn spawn<T: Send + 'static, S: Clone + Send + 'static>(
    position: S,
    cannot_replay: bool,
    feed: impl AsyncFnOnce(&mut Feeder<T, S>) -> Result<()> + Send + 'static,
) -> Result<Box<dyn Reader<T, S>>> {
    let (sender, receiver) = channel(MAX_QUEUED_BATCHES);
    let runtime = super::runtime()?;
    let (stop_sender, stop_receiver) = watch::channel(());
    crate::feed::spawn(move || {
        let mut feeder = Feeder {
            sender,
            batch: Vec::new(),
            stop_signal: Some(stop_receiver),
        };
        // Without `unconstrained`, each ready record would use up some of Tokio's cooperative
        // budget, and an exhausted budget would look as if the server had nothing to send.
        let result =
            Error::catch(|| runtime.block_on(tokio::task::unconstrained(feed(&mut feeder))));
        feeder.push(Item::End(result));
        _ = runtime.block_on(feeder.flush());
    })?;
    Ok(Box::new(AsyncReader {
        receiver,
        items: Vec::new().into_iter(),
        position,
        is_at_position: true,
        is_caught_up: false,
        lag: None,
        cannot_replay,
        is_draining: false,
        stop_signal: stop_sender,
    }))
}

/// The receiving side of the channel, which the runner polls.
struct AsyncReader<T, S> {
    receiver: Receiver<Vec<Item<T, S>>>,
    /// The rest of the current batch.
    items: std::vec::IntoIter<Item<T, S>>,
    /// The latest position that has been received.
    position: S,
    /// Whether no record has been emitted since `position`.
    is_at_position: bool,
    /// Whether the latest batch said that the server has nothing more.
    is_caught_up: bool,
    lag: Option<u64>,
    /// Whether fetched records would be lost unless they are emitted.
    cannot_replay: bool,
    /// Whether the runner has asked the reader to end, for a stop or a drain.
    is_draining: bool,
    /// The sender for [`Feeder::stop_signal`].
    stop_signal: watch::Sender<()>,
}

impl<T: Send, S: Clone + Send> Reader<T, S> for AsyncReader<T, S> {
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        if self.items.len() == 0 {
            let next = pin!(tokio::task::unconstrained(self.receiver.recv()))
                .poll_unpin(&mut Context::from_waker(chunk.waker()));
            // `Read::Pending` says that the reader has caught up with its input, and
            // `Read::Fetching` that more input is on its way. After either, the runner waits for
            // the waker.
            self.items = match next {
                Poll::Ready(Some(batch)) => batch.into_iter(),
                Poll::Ready(None) => return Ok(Read::Done),
                Poll::Pending if self.is_caught_up && !self.is_draining => {
                    return Ok(Read::Pending);
                }
                Poll::Pending => return Ok(Read::Fetching(None)),
            };
            self.is_caught_up = false;
        }
        // A chunk that has no room left still takes every item up to the next `Item::Record`, so
        // that a paired record or a position stays with the record before it.
        while chunk.room() > 0 || !matches!(self.items.as_slice(), [Item::Record(_), ..]) {
            let Some(item) = self.items.next() else { break };
            if matches!(item, Item::Record(_) | Item::Reject(_)) {
                self.is_at_position = false;
            }
            match item {
                Item::Record(record) | Item::PairedRecord(record) => chunk.push(record),
                Item::Reject(reject) => chunk.reject(*reject)?,
                Item::Position(position) => {
                    self.position = position;
                    self.is_at_position = true;
                }
                Item::Notice(notice) => chunk.say(notice),
                Item::Lag(lag) => self.lag = Some(lag),
                Item::RequestCheckpoint => chunk.attempt().ask_for_checkpoint(),
                Item::CaughtUp => self.is_caught_up = true,
                Item::End(Err(error))
                    if error.kind() == ErrorKind::OutputClosed && self.is_draining =>
                {
                    return Ok(Read::Done);
                }
                Item::End(result) => return result.map(|()| Read::Done),
            }
            if self.is_draining && self.is_at_position && !self.cannot_replay {
                return Ok(Read::Done);
            }
        }
        // More items may be ready, so the runner calls again without waiting.
        Ok(Read::More)
    }

    /// Returns the position from which a restored job resumes.
    fn rest(&self) -> S {
        self.position.clone()
    }

    /// Returns whether a checkpoint can be taken now, which needs `rest` to be up to date.
    fn can_pause(&self) -> bool {
        self.is_at_position
    }

    fn lag(&self) -> Option<u64> {
        self.lag
    }

    /// Asks the reader to end, and returns whether it must still be read: to emit records that
    /// would be lost, or to reach a position.
    fn drain(&mut self) -> bool {
        self.is_draining = true;
        if self.cannot_replay {
            self.stop_signal.send_replace(());
        }
        self.cannot_replay || !self.is_at_position
    }
}
