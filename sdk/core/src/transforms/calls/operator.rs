//! Keeps some calls under way while it takes more input.
//!
//! Elements and marks stand in one line. A mark leaves when all before it have. A call that finishes wakes the stage, which
//! then finds this operator's deadline passed.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{self, Poll, Wake, Waker};
use std::time::Duration;

use futures::future::{AbortHandle, Abortable, BoxFuture, abortable};
use futures::stream::FuturesUnordered;
use futures::task::AtomicWaker;
use futures::{FutureExt, StreamExt};

use super::{Calls, DeadLetter};
use crate::checkpoint::Barrier;
use crate::element::Element;
use crate::error::{BoxError, Error, Result};
use crate::graph::OperatorSetup;
use crate::graph::operator::{Context, Flow, Operator};
use crate::model::batch::{AnyBatch, Batch, ControlMessage, Cursor, Facts};
use crate::time::Timestamp;

pub(super) type Start<T, U> =
    Arc<dyn Fn(T) -> BoxFuture<'static, Result<U, BoxError>> + Send + Sync>;
type Try<U> = Abortable<BoxFuture<'static, (usize, Result<U, BoxError>)>>;

/// How many places the line has for each call at once. Results and marks wait in them behind a slow call.
const PLACES: usize = 16;

/// How often it asks to be resumed while calls are under way. A longer gap means that the job was held up and nothing was
/// polled, so that time does not count against them.
const TICK: Duration = Duration::from_millis(50);

enum Place<T, U> {
    ControlMessage(ControlMessage),
    Open(Open<T>),
    Done(Result<U, DeadLetter<T>>, Facts),
    /// Its result has left ahead of its turn.
    Gone,
}

struct Open<T> {
    element: T,
    facts: Facts,
    tries: u32,
    /// When the try times out, or if there is none, when the next begins.
    alarm: Timestamp,
    running: Option<AbortHandle>,
}

#[derive(Default)]
struct Bell {
    has_rung: AtomicBool,
    stage: AtomicWaker,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, SeqCst);
        self.stage.wake();
    }
}

pub(super) struct Calling<T, U> {
    start: Start<T, U>,
    calls: Calls,
    input: Cursor<T>,
    line: VecDeque<Place<T, U>>,
    /// The number of the first place.
    first: usize,
    /// One for each open place.
    alarms: BTreeSet<(Timestamp, usize)>,
    tries: FuturesUnordered<Try<U>>,
    bell: Arc<Bell>,
    /// When it was last resumed, and for how many microseconds it has been held up. Alarms go by the time less that.
    resumed: Timestamp,
    lost: i64,
    has_ended: bool,
    results: Batch<U>,
    /// `None` if a dead letter fails the job.
    dead_letters: Option<Batch<DeadLetter<T>>>,
    batch_size: usize,
}

impl<T: Element + Clone, U: Element> Calling<T, U> {
    pub(super) fn new(start: Start<T, U>, calls: Calls, setup: &OperatorSetup<'_>) -> Self {
        let (input, line, alarms, tries, bell, results) = Default::default();
        let (dead_letters, batch_size) = (
            (setup.outputs > 1).then(Batch::default),
            setup.instance.tuning.batch_size,
        );
        Self {
            start,
            calls,
            input,
            line,
            first: 0,
            alarms,
            tries,
            bell,
            resumed: Timestamp::MAX,
            lost: 0,
            has_ended: false,
            results,
            dead_letters,
            batch_size,
        }
    }

    fn now(&self) -> Timestamp {
        self.resumed.plus(-self.lost)
    }

    /// Takes what input there is room for. Returns whether it took any.
    fn admit(&mut self, now: Timestamp) -> bool {
        let before = self.line.len();
        while self.line.len() < self.calls.concurrency * PLACES {
            if let Some(mark) = self.input.take_mark() {
                self.has_ended |= mark == ControlMessage::Watermark(Timestamp::MAX);
                self.line.push_back(Place::ControlMessage(mark));
            } else if self.alarms.len() < self.calls.concurrency
                && let (facts, Some(element)) = (
                    self.input.columns.facts(self.input.row()),
                    self.input.values.next(),
                )
            {
                self.alarms.insert((now, self.first + self.line.len()));
                self.line.push_back(Place::Open(Open {
                    element,
                    facts,
                    tries: 0,
                    alarm: now,
                    running: None,
                }));
            } else {
                break;
            }
        }
        self.line.len() > before
    }

    /// Moves a call on: ends its try with this outcome, or without one begins the next.
    fn advance(
        &mut self,
        number: usize,
        outcome: Option<Result<U, BoxError>>,
        cx: &mut Context<'_>,
    ) -> Result<()> {
        let (now, place) = (self.now(), &mut self.line[number - self.first]);
        let Place::Open(mut open) = std::mem::replace(place, Place::Gone) else {
            return Ok(());
        };
        self.alarms.remove(&(open.alarm, number));
        open.running.take().inspect(AbortHandle::abort);
        let result = match outcome {
            Some(Ok(result)) => Ok(result),
            Some(Err(error)) if open.tries > self.calls.retries && self.dead_letters.is_none() => {
                let help = "raise `timeout` or `retries`, or keep such elements with `map_async_with_dead_letters`";
                return Err(Error::from(error)
                    .context(format_args!("a call failed at try {}", open.tries))
                    .help(help));
            }
            Some(Err(error)) if open.tries > self.calls.retries => Err(DeadLetter {
                element: open.element,
                cause: error.to_string(),
                tries: open.tries,
            }),
            outcome => {
                let mut wait = self
                    .calls
                    .back_off
                    .saturating_mul(2_u32.saturating_pow(open.tries.saturating_sub(1)));
                if outcome.is_none() {
                    let (call, handle) = abortable(
                        (self.start)(open.element.clone())
                            .map(move |result| (number, result))
                            .boxed(),
                    );
                    self.tries.push(call);
                    (open.running, open.tries, wait) =
                        (Some(handle), open.tries + 1, self.calls.timeout);
                }
                open.alarm = now + wait;
                self.alarms.insert((open.alarm, number));
                *place = Place::Open(open);
                return Ok(());
            }
        };
        if self.calls.is_ordered {
            *place = Place::Done(result, open.facts)
        } else {
            self.give(result, open.facts, cx)
        }
        Ok(())
    }

    fn give(&mut self, result: Result<U, DeadLetter<T>>, facts: Facts, cx: &mut Context<'_>) {
        if !self.results.fits(facts)
            || self
                .dead_letters
                .as_ref()
                .is_some_and(|letters| !letters.fits(facts))
        {
            self.emit(cx);
        }
        match result {
            Ok(result) => self.results.push(result, facts),
            Err(letter) => self
                .dead_letters
                .iter_mut()
                .zip([letter])
                .for_each(|(letters, letter)| letters.push(letter, facts)),
        }
    }

    fn emit(&mut self, cx: &mut Context<'_>) {
        cx.emit(0, std::mem::take(&mut self.results));
        self.dead_letters
            .iter_mut()
            .for_each(|letters| cx.emit(1, std::mem::take(letters)));
    }

    /// Does what can be done without waiting. Returns whether anything was.
    fn turn(&mut self, cx: &mut Context<'_>) -> Result<bool> {
        let (mut has_moved, waker) = (self.admit(self.now()), Waker::from(Arc::clone(&self.bell)));
        // A call that has finished is taken before its time-out, which may be due only because the job was held up.
        while let Poll::Ready(Some(finished)) = self
            .tries
            .poll_next_unpin(&mut task::Context::from_waker(&waker))
        {
            finished.map_or(Ok(()), |(number, outcome)| {
                self.advance(number, Some(outcome), cx)
            })?;
            has_moved = true;
        }
        while let Some(&(_, number)) = self
            .alarms
            .first()
            .filter(|&&(alarm, _)| alarm <= self.now())
        {
            let is_running = matches!(&self.line[number - self.first], Place::Open(open) if open.running.is_some());
            let timeout = || {
                Err(format!(
                    "it took longer than {}",
                    humantime::format_duration(self.calls.timeout)
                )
                .into())
            };
            self.advance(number, is_running.then(timeout), cx)?;
            has_moved = true;
        }
        while !matches!(self.line.front(), None | Some(Place::Open(_))) {
            match self.line.pop_front() {
                Some(Place::Done(result, facts)) => self.give(result, facts, cx),
                Some(Place::ControlMessage(mark)) => {
                    self.results.push_control_message(mark);
                    self.dead_letters
                        .iter_mut()
                        .for_each(|letters| letters.push_control_message(mark));
                }
                _ => {}
            }
            (self.first, has_moved) = (self.first + 1, true);
        }
        Ok(has_moved)
    }
}

impl<T: Element + Clone, U: Element> Operator for Calling<T, U> {
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        self.input = batch.typed()?.into();
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        let expected = std::mem::replace(&mut self.resumed, cx.now) + 2 * TICK;
        self.lost += if self.alarms.is_empty() {
            0
        } else {
            cx.now
                .as_micros()
                .saturating_sub(expected.as_micros())
                .max(0)
        };
        self.bell.stage.register(cx.waker);
        self.bell.has_rung.store(false, SeqCst);
        let mut is_full = false;
        while !is_full && self.turn(cx)? {
            is_full = self.results.values.len() >= self.batch_size;
        }
        self.emit(cx);
        let waits = self.input.values.len() > 0
            || self.input.at_mark()
            || (self.has_ended && !self.line.is_empty());
        Ok(match (is_full, waits) {
            (true, _) => Flow::More,
            (_, true) => Flow::Pending,
            _ => Flow::Ready,
        })
    }

    fn deadline(&self) -> Option<Timestamp> {
        if self.bell.has_rung.load(SeqCst) {
            Some(Timestamp::MIN)
        } else {
            self.alarms
                .first()
                .map(|&(alarm, _)| alarm.plus(self.lost).min(self.resumed + TICK))
        }
    }

    fn flush(&mut self, _: Barrier, cx: &mut Context<'_>) -> Result<Flow> {
        self.resume(cx).map(|flow| {
            if flow == Flow::Ready && !self.line.is_empty() {
                Flow::Pending
            } else {
                flow
            }
        })
    }
}
