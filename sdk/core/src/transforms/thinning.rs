//! Leaves elements out on purpose: duplicates, and all but a sample.

use std::marker::PhantomData;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use crate::codec;
use crate::connector::source::Watermark;
use crate::element::{Data, Key};
use crate::graph::PCollection;
use crate::model::pane::Pane;
use crate::operators::keyed::{Cell, KeyedFn, KeyedSpec, Outcome, StateTtl, TimeDomain};
use crate::time::{Timestamp, in_micros};

struct FirstOnly<K, T> {
    /// The time that it goes by. Without one, every element is at the same time.
    domain: Option<TimeDomain>,
    horizon: i64,
    lateness: i64,
    types: PhantomData<fn(K, T)>,
}

impl<K: Key, T: Data> KeyedFn for FirstOnly<K, T> {
    type Key = K;
    type Input = T;
    type Output = T;
    /// The times of the elements that were kept, in microseconds and in order.
    type State = Vec<i64>;
    type Path = ();
    type Row = ();
    type Rest = ();

    fn element(&self, cell: &mut Cell<'_, Self>, element: T) -> Outcome<Self> {
        let (time, now) = match self.domain {
            Some(TimeDomain::Event) => (
                cell.call.invocation.time,
                cell.call.watermark.plus(-self.lateness),
            ),
            Some(TimeDomain::Clock) => (cell.call.clock, cell.call.clock),
            None => (Timestamp::EPOCH, Timestamp::MIN),
        };
        let (kept, near) = (
            cell.state.get_or_insert_default(),
            [time.plus(-self.horizon), time.plus(self.horizon)],
        );
        kept.drain(..kept.partition_point(|&other| other < now.plus(-self.horizon).as_micros()));
        let position = kept.partition_point(|&other| other < near[0].as_micros());
        if kept
            .get(position)
            .is_none_or(|&other| other > near[1].as_micros())
        {
            kept.insert(position, time.as_micros());
            cell.call.emit(element);
        }
        Ok(None)
    }
}

impl<T: Data> PCollection<T> {
    /// Leaves out an element if one with the same id and window has been kept, whose event time is at most `horizon` from its
    /// own. The first to arrive is kept, at once.
    ///
    /// An id is remembered until the watermark is more than the horizon and the allowed lateness beyond it, so a copy that
    /// comes later than that passes. A stream without a watermark goes by the clock instead, and a batch without event times
    /// remembers every id. Retractions are refused.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let script = TestStream::new().element((7, 'a'), at("12:00")).element((7, 'b'), at("12:01")).element((7, 'c'), at("14:00"));
    /// let once = pipeline.read(script).deduplicate(hours(1), |&(id, _)| id).values().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(once.take(), ['a', 'c']);
    /// ```
    #[track_caller]
    pub fn deduplicate<K: Key>(
        mut self,
        horizon: Duration,
        id: impl Fn(&T) -> K + Send + Sync + 'static,
    ) -> Self {
        let (_nesting, shape) = (self.pipeline.nest("deduplicate"), self.shape());
        let domain = if shape.timed && shape.watermark != Watermark::None {
            Some(TimeDomain::Event)
        } else {
            (!shape.bounded).then_some(TimeDomain::Clock)
        };
        // A copy that is exactly the horizon away must still find its id.
        let lifetime =
            domain.map(|domain| StateTtl(domain, horizon.saturating_add(Duration::from_micros(1))));
        let keyed_fn = FirstOnly {
            domain,
            horizon: in_micros(horizon),
            lateness: in_micros(shape.strategy.lateness),
            types: PhantomData,
        };
        let spec = KeyedSpec {
            needs_order: [true; 2],
            lifetime,
            ..KeyedSpec::default()
        };
        let (wanted, (handing_over, handed_over)) =
            (self.too_late.take(), std::sync::mpsc::channel());
        let mut by_id = self.key_by(id);
        by_id.too_late = wanted.is_some().then_some(handing_over);
        let firsts = by_id.keyed("first", format!("ids by {domain:?}"), spec, keyed_fn);
        if let Some((wanted, port)) = wanted.zip(handed_over.try_recv().ok()) {
            let too_late =
                PCollection::<Pane<(K, T)>>::at(&firsts.pipeline, port.step, port.output);
            _ = wanted.send(
                too_late
                    .map(|missed| missed.map(|(_, element)| element))
                    .port,
            );
        }
        firsts
    }

    /// Keeps about this fraction of the elements. The choice is a hash of the element, so it is the same in every run, for
    /// equal elements, and for a retraction. For a fixed number, see [`Sample`](crate::combine::Sample).
    #[track_caller]
    pub fn sample(self, fraction: f64) -> Self {
        let sample = self.try_filter(move |element| {
            codec::encode(element)
                .map(|bytes| (xxh3_64(&bytes) >> 11) as f64 / ((1_u64 << 53) as f64) < fraction)
        });
        if !(0.0..=1.0).contains(&fraction) {
            sample.pipeline.builder().refuse(
                sample.port.step,
                "invalid",
                format!("it cannot keep a fraction of {fraction}"),
                "give a number from 0 to 1",
            );
        }
        sample
    }
}
