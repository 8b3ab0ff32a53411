//! Maps input 0 with a view of input 1, and keeps elements waiting until their window of that is ready.
//!
//! Every instance holds the whole side input, and the first stores it, as table 2. The elements that wait are table 3.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::views::{Rivals, SideView, Windows};
use crate::checkpoint::{Encoded, KeyGroups, RecordWriter, RestoredState, Snapshot};
use crate::codec;
use crate::element::{Data, Element};
use crate::error::{BoxError, Result};
use crate::graph::OperatorSetup;
use crate::graph::operator::{Context, Flow, Operator, OperatorInstance};
use crate::graph::status::OperatorStatus;
use crate::model::batch::{AnyBatch, Batch, ControlMessage, Cursor, Facts};
use crate::model::pane::holds::Holds;
use crate::model::window::{Interval, Strategy, TooLate};
use crate::operators::keyed::too_late;
use crate::operators::progress::Progress;
use crate::operators::watermark_merger::WatermarkMerger;
use crate::state::{Backing, Entries, Entry, Slot, Store};
use crate::time::{Timestamp, in_micros};

type Expand<T, V, I> = Arc<dyn Fn(T, &V) -> Result<I, BoxError> + Send + Sync>;
/// The elements that wait for one window. Its head is the last number that was given, and their least time.
type Waiting<T> = Entry<(u64, Option<Timestamp>), (), (), (T, Facts)>;

/// The item of one instance.
#[derive(Serialize, Deserialize)]
struct Reached {
    /// For each input: its watermark, and that less its lateness.
    watermarks: [(Timestamp, Timestamp); 2],
    /// Whether a side input in the global window is ready.
    is_ready: bool,
}

pub(super) struct Beside<T, V: SideView, I: Iterator> {
    expand: Expand<T, V, I>,
    strategies: [Strategy; 2],
    side: Windows<V>,
    watermarks: [(Timestamp, Timestamp); 2],
    /// Whether the side input is a stream in the global window, whether it has caught up, and whether it is ready.
    is_live: bool,
    has_caught_up: bool,
    is_ready: bool,
    is_side_idle: bool,

    waiting: Entries<u32, Waiting<T>>,
    /// A key that this instance owns. That of the first is the first's at any parallelism.
    key: u32,
    /// The entries of `waiting`, by the end of their window.
    pending: BTreeSet<(Timestamp, Slot)>,
    holds: Holds,

    merger: WatermarkMerger,
    progress: Progress,
    clock: Option<Timestamp>,
    input: Cursor<T>,
    /// What is left of the results of one element.
    rest: Option<(I, Facts)>,
    output: Batch<I::Item>,
    assigned: Vec<Interval>,
    instance: OperatorInstance,
}

/// The least number that is in one of these key groups.
fn key_in(groups: KeyGroups) -> u32 {
    (0..)
        .find(|key| codec::key_group(key).is_ok_and(|group| groups.0 >> group & 1 == 1))
        .unwrap_or(0)
}

impl<T: Data, V: SideView, I: Iterator<Item: Element>> Beside<T, V, I> {
    pub(super) fn new(setup: &OperatorSetup<'_>, expand: Expand<T, V, I>) -> Self {
        let (side, instance, mut merger) = (
            &setup.sides[1],
            setup.instance.clone(),
            WatermarkMerger::new(2, None),
        );
        merger.ignore_clock(1);
        merger.ignore_watermark(1);
        let rivals = match (
            side.has_retractions(),
            side.changes() || side.has_several_panes(),
        ) {
            (true, _) => Rivals::Stay,
            (_, true) => Rivals::Replace,
            _ => Rivals::Fail,
        };
        Self {
            expand,
            strategies: [0, 1].map(|input| setup.sides[input].strategy.clone()),
            side: Windows::new(
                key_in(KeyGroups(1)),
                Backing {
                    is_durable: instance.attempt.is_durable && instance.index == 0,
                    ..Backing::of(&instance.attempt, 2)
                },
                rivals,
            ),
            watermarks: [(Timestamp::MIN, Timestamp::MIN); 2],
            is_live: !side.bounded && side.strategy.window.is_global(),
            has_caught_up: false,
            is_ready: false,
            is_side_idle: false,
            waiting: Entries::new(Backing::of(&instance.attempt, 3)),
            key: key_in(if instance.index == 0 {
                KeyGroups(1)
            } else {
                KeyGroups::of_instance(instance.index, instance.count)
            }),
            pending: BTreeSet::new(),
            holds: Holds::default(),
            merger,
            progress: Progress::new(setup),
            clock: None,
            input: Cursor::default(),
            rest: None,
            output: Batch::default(),
            assigned: Vec::new(),
            instance,
        }
    }

    fn advance(&mut self, input: usize, to: Timestamp) {
        let ((watermark, horizon), lateness) = (
            &mut self.watermarks[input],
            in_micros(self.strategies[input].lateness),
        );
        (*watermark, *horizon) = (
            to.max(*watermark),
            to.plus(if to == Timestamp::MAX { 0 } else { -lateness })
                .max(*horizon),
        );
    }

    /// Whether an element's window has expired, in which case it has been counted or has failed the job.
    fn is_turned_away(&self, input: usize, facts: Facts) -> Result<bool> {
        let (watermark, horizon) = self.watermarks[input];
        if self.strategies[1].window.is_global() || facts.window().end > horizon {
            return Ok(false);
        } else if self.strategies[input].too_late != Some(TooLate::Drop) || facts.is_retraction {
            return Err(too_late(facts.time(), watermark));
        }
        self.instance.counters.late.add(1);
        self.instance.counters.dropped.add(1);
        Ok(true)
    }

    /// The side windows that end by this have no reader left. One that is not ready may have readers waiting at another
    /// instance, which after a restore get it from what the first has stored.
    fn floor(&self) -> Timestamp {
        let ready = if self.is_ready {
            Timestamp::MAX
        } else {
            self.watermarks[1].0
        };
        self.pending
            .first()
            .map_or(ready, |(end, _)| end.plus(-1).min(ready))
            .min(self.watermarks[0].1)
    }

    fn take_side(&mut self, batch: Batch<V::Item>) -> Result<()> {
        let mut input = Cursor::from(batch);
        loop {
            for (row, item) in input.run().zip(&mut input.values) {
                let facts = input.columns.facts(row);
                let window = if self.strategies[1].window.is_global() {
                    Interval::GLOBAL
                } else {
                    facts.window()
                };
                if !self.is_turned_away(1, facts)? && window.end > self.floor() {
                    self.side
                        .apply(window, &item, facts.time(), facts.is_retraction)?;
                }
            }
            match input.take_mark() {
                Some(ControlMessage::Watermark(watermark)) => self.advance(1, watermark),
                Some(ControlMessage::Idle(is_idle)) => self.is_side_idle = is_idle,
                Some(mark) => self.has_caught_up |= mark == ControlMessage::CaughtUp,
                None => break,
            }
        }
        self.is_ready |= self.is_live
            && self.has_caught_up
            && (V::FORM != "value" || self.side.has(Interval::GLOBAL));
        Ok(())
    }

    fn is_ready_until(&self, end: Timestamp) -> bool {
        self.is_ready || end <= self.watermarks[1].0
    }

    fn begin(&mut self, element: T, facts: Facts, window: Interval) -> Result<()> {
        self.rest = Some(((self.expand)(element, self.side.view(window))?, facts));
        Ok(())
    }

    fn take_main(&mut self) -> Result<()> {
        let facts = self.input.columns.facts(self.input.row());
        let Some(element) = self.input.values.next() else {
            return Ok(());
        };
        if self.is_turned_away(0, facts)? {
            return Ok(());
        }
        self.strategies[1]
            .window
            .assign_checked(facts.window().last(), &mut self.assigned)?;
        let window = self.assigned.first().copied().unwrap_or(facts.window());
        if self.is_ready_until(window.end) {
            return self.begin(element, facts, window);
        }
        let (slot, _) = self.waiting.slot((self.key, window))?;
        if let Some((
            _,
            Entry {
                head: (number, least),
                queue,
                ..
            },
        )) = self.waiting.change(slot)
        {
            *number += 1;
            queue.insert((0, 0, *number), (element, facts));
            let mut held = least.unwrap_or(Timestamp::MAX);
            let time = held.min(facts.time()).min(Timestamp::END);
            self.holds.replace(&mut held, time);
            *least = Some(held);
        }
        self.pending.insert((window.end, slot));
        Ok(())
    }

    /// Begins on the next element that has waited long enough. Returns false if there is none.
    fn release(&mut self) -> Result<bool> {
        let Some(&(_, slot)) = self
            .pending
            .first()
            .filter(|&&(end, _)| self.is_ready_until(end))
        else {
            return Ok(false);
        };
        let Some((&(_, window), entry)) = self.waiting.change(slot) else {
            return Ok(false);
        };
        if let Some((_, (element, facts))) = entry.queue.pop_first() {
            return self.begin(element, facts, window).map(|()| true);
        }
        self.holds
            .replace(&mut entry.head.1.unwrap_or(Timestamp::MAX), Timestamp::MAX);
        self.waiting.remove(slot);
        self.pending.pop_first();
        Ok(true)
    }

    fn emit(&mut self, last: Option<ControlMessage>, cx: &mut Context<'_>) {
        self.side.forget_until(self.floor());
        let (held, has_elements) = (self.holds.earliest(), !self.output.values.is_empty());
        self.output
            .columns
            .control_messages
            .extend(self.progress.wake(has_elements).map(|mark| (0, mark)));
        let control_messages = self.progress.control_messages(
            self.watermarks[0].0.min(held),
            self.clock,
            held != Timestamp::MAX,
            cx,
        );
        control_messages
            .into_iter()
            .chain([last])
            .flatten()
            .for_each(|mark| self.output.push_control_message(mark));
        cx.emit(0, std::mem::take(&mut self.output));
    }
}

impl<T: Data, V: SideView, I: Iterator<Item: Element> + Send> Operator for Beside<T, V, I> {
    fn push(&mut self, input: usize, mut batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        if input == 1 {
            let control_messages = AnyBatch::of_control_messages(
                batch.columns.control_messages.iter().map(|&(_, mark)| mark),
            );
            self.take_side(std::mem::replace(&mut batch, control_messages).typed()?)?;
        }
        self.merger.merge_input(input, &mut batch, cx.now);
        self.input = batch.typed()?.into();
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        let size = self.instance.tuning.batch_size;
        for _ in 0..size.max(256) * 4 {
            if let Some((mut results, facts)) = self.rest.take() {
                if !self.output.fits(facts) {
                    self.rest = Some((results, facts));
                    break;
                }
                let room = size - self.output.values.len();
                results
                    .by_ref()
                    .take(room)
                    .for_each(|result| self.output.push(result, facts));
                if self.output.values.len() == size {
                    self.rest = Some((results, facts));
                    break;
                }
            } else if self.release()? {
            } else if !self.input.run().is_empty() {
                self.take_main()?;
            } else {
                match self.input.take_mark() {
                    Some(ControlMessage::Watermark(watermark)) => self.advance(0, watermark),
                    Some(ControlMessage::Clock(clock)) => self.clock = Some(clock),
                    step @ Some(ControlMessage::Step(_)) => {
                        self.emit(step, cx);
                        return Ok(Flow::More);
                    }
                    Some(mark) => self.progress.note(mark),
                    None => {
                        let waits = !self.pending.is_empty()
                            && (self.strategies[1].window.is_global() || self.is_side_idle);
                        self.progress.explain(
                            waits.then_some(
                                "elements wait for its side input, which is idle or has not been loaded",
                            ),
                            cx,
                        );
                        self.progress.finish_input();
                        self.emit(Some(ControlMessage::Settled), cx);
                        return Ok(Flow::Ready);
                    }
                }
            }
        }
        self.emit(None, cx);
        Ok(Flow::More)
    }

    fn report_status(&mut self, status: &mut OperatorStatus) {
        (status.input_watermark, status.watermark) =
            (Some(self.watermarks[0].0), Some(self.progress.watermark()));
        status.add_hold(
            self.holds.earliest(),
            "an element that waits for the side input",
        );
        status.add_state(self.waiting.size());
    }

    fn snapshot(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        let (id, tuning) = (snapshot.barrier.id, self.instance.tuning);
        let side = self.side.save(
            id,
            tuning.batch_size,
            RecordWriter::new(&mut snapshot.records, 2, tuning.checked),
        )?;
        let waiting = self.waiting.save(
            id,
            tuning.batch_size,
            RecordWriter::new(&mut snapshot.records, 3, tuning.checked),
        )?;
        (snapshot.needs_since, snapshot.watermark) =
            (side.min(waiting), Some(self.watermarks[0].0));
        snapshot.keep(&Reached {
            watermarks: self.watermarks,
            is_ready: self.is_ready,
        })
    }

    fn restore(&mut self, saved: &RestoredState<'_>) -> Result<()> {
        (saved.replay)(
            KeyGroups(saved.groups.0 | 1),
            &mut |record| match record.table {
                2 => self.side.load(record),
                _ if saved.groups.0 >> record.group & 1 == 1 => self.waiting.load_entry(record),
                _ => Ok(()),
            },
        )?;
        for Reached {
            watermarks,
            is_ready,
        } in Encoded::decode_all(saved.items)?
        {
            (self.watermarks, self.is_ready) = (watermarks, self.is_ready || is_ready);
        }
        for slot in self.waiting.slots() {
            let Some(&(
                (_, window),
                Entry {
                    head: (_, least), ..
                },
            )) = self.waiting.get(slot)
            else {
                continue;
            };
            // Elements that were ready have left. Their records can outlast them in pieces that the side input still needs.
            if self.is_ready_until(window.end) {
                self.waiting.remove(slot);
            } else {
                self.pending.insert((window.end, slot));
                self.holds
                    .replace(&mut { Timestamp::MAX }, least.unwrap_or(Timestamp::MAX));
            }
        }
        self.side.restored()?;
        Store::restored(&mut self.waiting, |waiting| waiting, |_, _| Ok(()))
    }
}
