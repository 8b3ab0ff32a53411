//! A reader that is fed by a future, so that a source can be written as a loop over its client.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};

use futures::FutureExt;
use panewise_sdk::source::{Chunk, Read, Reader, Reject};
use panewise_sdk::{Error, ErrorKind, Result};
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::sync::watch;

use super::BackOff;

/// How many items travel together at most, and how many such parcels may wait.
const PARCEL: usize = 1024;
const PARCELS: usize = 8;

pub(crate) enum Item<T, S> {
    Record(T),
    /// A record that must be in the same batch as the one before.
    Companion(T),
    Reject(Box<Reject>),
    /// The position after all that came before. The reader can pause only here.
    Place(S),
    Notice(String),
    Lag(u64),
    WantsCheckpoint,
    /// The server has nothing more for now.
    CaughtUp,
    End(Result<()>),
}

pub(crate) struct Feeder<T, S> {
    sender: Sender<Vec<Item<T, S>>>,
    parcel: Vec<Item<T, S>>,
    /// Changes when a source that forgets is stopped or drained. It is absent once the feeder has taken note.
    winding_down: Option<watch::Receiver<()>>,
}

fn gone() -> Error {
    Error::new(ErrorKind::OutputClosed, "the reader has gone")
}

impl<T, S> Feeder<T, S> {
    pub(crate) fn push(&mut self, item: Item<T, S>) {
        self.parcel.push(item);
    }

    pub(crate) async fn flush(&mut self) -> Result<()> {
        self.sender
            .send(std::mem::take(&mut self.parcel))
            .await
            .map_err(|_| gone())
    }

    /// Lets it go on after [`wait`](Self::wait) has failed for a stop or a drain, to give what it has fetched.
    pub(crate) fn wind_down(&mut self) {
        self.winding_down = None;
    }

    /// Awaits anything that may take time. What has been pushed leaves first, unless more is at hand. It fails if the reader
    /// has gone or is winding down.
    pub(crate) async fn wait<O>(
        &mut self,
        means_caught_up: bool,
        future: impl Future<Output = O>,
    ) -> Result<O> {
        if self
            .winding_down
            .as_ref()
            .is_some_and(|signal| signal.has_changed().unwrap_or(true))
        {
            return Err(gone());
        }
        if self.parcel.len() >= PARCEL {
            self.flush().await?;
        }
        let mut future = pin!(future);
        if let Poll::Ready(output) = poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx))).await {
            return Ok(output);
        }
        self.parcel
            .extend(means_caught_up.then_some(Item::CaughtUp));
        self.flush().await?;
        let mut signal = self.winding_down.clone();
        tokio::select! {
            output = future => Ok(output),
            Some(_) = async { Some(signal.as_mut()?.changed().await) } => Err(gone()),
            () = self.sender.closed() => Err(gone()),
        }
    }

    /// Says that a connection has failed, and waits before the next. An error that will not pass is returned.
    pub(crate) async fn back_off(&mut self, back_off: &mut BackOff, error: Error) -> Result<()> {
        let (delay, notice) = back_off.after(error)?;
        self.push(Item::Notice(notice));
        self.wait(false, tokio::time::sleep(delay)).await
    }
}

/// A reader at `place`, which `feed` fills from a thread of its own. If it `forgets`, a drain gives what has been fetched.
pub(crate) fn reader<T: Send + 'static, S: Clone + Send + 'static>(
    place: S,
    forgets: bool,
    feed: impl AsyncFnOnce(&mut Feeder<T, S>) -> Result<()> + Send + 'static,
) -> Result<Box<dyn Reader<T, S>>> {
    let ((sender, receiver), runtime) = (channel(PARCELS), super::runtime()?);
    let (wind_down, winding_down) = watch::channel(());
    crate::feed::spawn(move || {
        let mut feeder = Feeder {
            sender,
            parcel: Vec::new(),
            winding_down: Some(winding_down),
        };
        // Each record that is at hand would otherwise count against tokio's budget, which then looks like a wait.
        let end = Error::catch(|| runtime.block_on(tokio::task::unconstrained(feed(&mut feeder))));
        feeder.push(Item::End(end));
        _ = runtime.block_on(feeder.flush());
    })?;
    let items = Vec::new().into_iter();
    Ok(Box::new(Fed {
        receiver,
        items,
        place,
        is_at_place: true,
        is_caught_up: false,
        lag: None,
        forgets,
        is_draining: false,
        wind_down,
    }))
}

struct Fed<T, S> {
    receiver: Receiver<Vec<Item<T, S>>>,
    items: std::vec::IntoIter<Item<T, S>>,
    place: S,
    is_at_place: bool,
    is_caught_up: bool,
    lag: Option<u64>,
    forgets: bool,
    is_draining: bool,
    wind_down: watch::Sender<()>,
}

impl<T: Send, S: Clone + Send> Reader<T, S> for Fed<T, S> {
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        if self.items.len() == 0 {
            let next = pin!(tokio::task::unconstrained(self.receiver.recv()))
                .poll_unpin(&mut Context::from_waker(chunk.waker()));
            self.items = match next {
                Poll::Ready(Some(parcel)) => parcel.into_iter(),
                Poll::Ready(None) => return Ok(Read::Done),
                Poll::Pending if self.is_caught_up && !self.is_draining => {
                    return Ok(Read::Pending);
                }
                Poll::Pending => return Ok(Read::Fetching(None)),
            };
            self.is_caught_up = false;
        }
        while chunk.room() > 0 || !matches!(self.items.as_slice(), [Item::Record(_), ..]) {
            let Some(item) = self.items.next() else { break };
            self.is_at_place &= !matches!(item, Item::Record(_) | Item::Reject(_));
            match item {
                Item::Record(record) | Item::Companion(record) => chunk.push(record),
                Item::Reject(reject) => chunk.reject(*reject)?,
                Item::Place(place) => (self.place, self.is_at_place) = (place, true),
                Item::Notice(notice) => chunk.notify(notice),
                Item::Lag(lag) => self.lag = Some(lag),
                Item::WantsCheckpoint => chunk.attempt().ask_for_checkpoint(),
                Item::CaughtUp => self.is_caught_up = true,
                Item::End(Err(error))
                    if error.kind() == ErrorKind::OutputClosed && self.is_draining =>
                {
                    return Ok(Read::Done);
                }
                Item::End(end) => return end.map(|()| Read::Done),
            }
            if self.is_draining && self.is_at_place && !self.forgets {
                return Ok(Read::Done);
            }
        }
        Ok(Read::More)
    }

    fn rest(&self) -> S {
        self.place.clone()
    }

    fn can_pause(&self) -> bool {
        self.is_at_place
    }

    fn lag(&self) -> Option<u64> {
        self.lag
    }

    fn drain(&mut self) -> bool {
        self.is_draining = true;
        if self.forgets {
            self.wind_down.send_replace(());
        }
        self.forgets || !self.is_at_place
    }
}
