//! The `deduplicate` transform, which drops an element if its id has been seen recently.
//!
//! The *horizon* is the greatest distance in time at which two elements with the same id count as
//! duplicates.
//!
//! A *keyed function* (`KeyedFn`) is the SDK's internal form of a stateful `DoFn`. It is called
//! with a `key_context`, the context of one key and window: `key_context.state` is its state, and
//! `key_context.call` gives access to times, timers and the output. `call.invocation` describes the
//! element or timer that caused the call. A call returns `Ok(None)` when it has no work left.

use std::marker::PhantomData;
use std::sync::mpsc;
use std::time::Duration;

use smallvec::SmallVec;

use crate::connector::source::Watermark;
use crate::element::{Data, Key};
use crate::graph::PCollection;
use crate::model::pane::Pane;
use crate::operators::keyed::{CallResult, KeyedContext, KeyedFn, KeyedSpec, StateTtl, TimeDomain};
use crate::time::{Timestamp, in_micros};

/// The keyed function that drops duplicates. Its key is the element's id.
struct Deduplicate<K, T> {
    /// The time domain in which the horizon is measured: event time, or processing time (`Clock`).
    /// With `None`, all elements count as having the same time, so ids are never forgotten.
    domain: Option<TimeDomain>,
    horizon_micros: i64,
    allowed_lateness_micros: i64,
    types: PhantomData<fn(K, T)>,
}

impl<K: Key, T: Data> KeyedFn for Deduplicate<K, T> {
    type Key = K;
    type Input = T;
    type Output = T;
    /// The times of the elements that were kept, in microseconds and in ascending order.
    type State = SmallVec<[i64; 2]>;
    type RowKey = ();
    type Row = ();
    type Continuation = ();

    fn element(&self, key_context: &mut KeyedContext<'_, Self>, element: T) -> CallResult<Self> {
        let time = match self.domain {
            Some(TimeDomain::Event) => key_context.call.invocation.time,
            Some(TimeDomain::Clock) => key_context.call.clock,
            None => Timestamp::EPOCH,
        };
        let earliest_expected = match self.domain {
            Some(TimeDomain::Event) => key_context
                .call
                .watermark
                .plus(-self.allowed_lateness_micros),
            Some(TimeDomain::Clock) => key_context.call.clock,
            None => Timestamp::MIN,
        };
        let kept_times = key_context.state.get_or_insert_default();

        // Forget the times that are too old to match any element that is still expected.
        let forget_before = earliest_expected.plus(-self.horizon_micros).as_micros();
        let expired = kept_times.partition_point(|&kept| kept < forget_before);
        if expired > 0 {
            kept_times.drain(..expired);
        }

        let range_start = time.plus(-self.horizon_micros).as_micros();
        let range_end = time.plus(self.horizon_micros).as_micros();
        let position = kept_times.partition_point(|&kept| kept < range_start);
        let is_duplicate = kept_times
            .get(position)
            .is_some_and(|&kept| kept <= range_end);
        if !is_duplicate {
            kept_times.insert(position, time.as_micros());
            key_context.call.emit(element);
        }
        Ok(None)
    }
}

impl<T: Data> PCollection<T> {
    /// Drops duplicate elements. An element is a duplicate if an element with the same `id` and
    /// window has already been kept, and their event times are at most `horizon` apart.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let script = TestStream::new()
    ///     .element((7, 'a'), at("12:00"))
    ///     .element((7, 'b'), at("12:01"))
    ///     .element((7, 'c'), at("14:00"));
    /// let kept = pipeline.read(script).deduplicate(hours(1), |&(id, _)| id).values().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(kept.take(), ['a', 'c']);
    /// ```
    ///
    /// The first element to arrive is kept, and is emitted immediately. The id is remembered until
    /// the watermark passes that element's event time plus the horizon plus the allowed lateness. A
    /// duplicate that arrives after that is not detected.
    ///
    /// For a stream without a watermark, the horizon is measured in processing time. For a bounded
    /// input without event times, every id is remembered.
    ///
    /// The pipeline fails validation if the input has retractions (elements that cancel earlier
    /// elements).
    #[track_caller]
    pub fn deduplicate<K: Key>(
        mut self,
        horizon: Duration,
        id: impl Fn(&T) -> K + Send + Sync + 'static,
    ) -> Self {
        let _nesting = self.pipeline.nest("deduplicate");
        let input = self.info();
        // `timed` means that the elements have event times.
        let domain = if input.timed && input.watermark != Watermark::None {
            Some(TimeDomain::Event)
        } else if !input.bounded {
            Some(TimeDomain::Clock)
        } else {
            None
        };
        // The extra microsecond lets a duplicate that is exactly one horizon away find its id.
        let time_to_live = horizon.saturating_add(Duration::from_micros(1));
        let spec = KeyedSpec {
            // The first duplicate to arrive is kept, so a bounded input must be read in order. The
            // array has a flag for each of the two inputs that a keyed step can have.
            needs_order: [true; 2],
            lifetime: domain.map(|domain| StateTtl {
                domain,
                duration: time_to_live,
            }),
            ..KeyedSpec::default()
        };
        let keyed_fn = Deduplicate {
            domain,
            horizon_micros: in_micros(horizon),
            allowed_lateness_micros: in_micros(input.strategy.lateness),
            types: PhantomData,
        };

        // The user's `with_too_late` call asks for the elements whose window has expired, by
        // putting a channel sender in `self.too_late`. A step answers by sending the port (the step
        // and output number) of its too-late output. The keyed step's too-late output has (id,
        // element) pairs, but the user expects the elements without ids. So receive the keyed
        // step's port on a separate channel, and answer the user with the port of a step that
        // removes the ids.
        let too_late_sender = self.too_late.take();
        let (keyed_sender, keyed_receiver) = mpsc::channel();
        let mut by_id = self.key_by(id);
        if too_late_sender.is_some() {
            by_id.too_late = Some(keyed_sender);
        }
        // `keyed` takes the step's name, and then a description that checkpoints store to identify
        // the transform.
        let output = by_id.keyed("first", format!("ids by {domain:?}"), spec, keyed_fn);
        if let Some(sender) = too_late_sender
            && let Ok(port) = keyed_receiver.try_recv()
        {
            let pairs = PCollection::<Pane<(K, T)>>::at(&output.pipeline, port.step, port.output);
            let elements = pairs.map(|pane| pane.map(|(_, element)| element));
            _ = sender.send(elements.port);
        }
        output
    }
}
