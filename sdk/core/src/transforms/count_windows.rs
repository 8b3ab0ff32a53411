//! Count windows: groups of a fixed number of a key's consecutive values.
//!
//! A count window is emitted as a `Vec`. A count window is separate from the event-time window that
//! `window_into` assigns: values are counted per key and event-time window.
//!
//! A *keyed function* (`KeyedFn`) is the SDK's internal form of a stateful `DoFn`. It is called
//! with a `key_context`, the context of one key and window: `key_context.state` is a small state
//! value, `key_context.rows` is a sorted map for state that may be large, and `key_context.call`
//! gives access to times, timers and the output. A call returns `Ok(None)` when it has no work
//! left.

use std::marker::PhantomData;

use crate::connector::source::Watermark;
use crate::element::{Data, Key};
use crate::graph::PCollection;
use crate::operators::keyed::{CallResult, KeyedContext, KeyedFn, KeyedSpec, Order};

/// The keyed function that buffers values and emits each count window when it has `size` values.
struct CountWindows<K, V> {
    /// The number of values in a full window.
    size: u64,
    /// The number of values from the start of one window to the start of the next.
    step: u64,
    types: PhantomData<fn(K, V)>,
}

impl<K: Key, V: Data> CountWindows<K, V> {
    /// Emits all buffered values as one window.
    fn emit_window(key_context: &mut KeyedContext<'_, Self>) {
        let key = key_context.call.key.clone();
        let values = key_context
            .rows
            .range(..)
            .map(|(_, value)| value.clone())
            .collect();
        key_context.call.emit((key, values));
    }
}

impl<K: Key, V: Data> KeyedFn for CountWindows<K, V> {
    type Key = K;
    type Input = V;
    type Output = (K, Vec<V>);
    /// The number of values seen so far, and the number seen when the last window was emitted.
    type State = (u64, u64);
    /// A buffered value's index among the key's values.
    type RowKey = u64;
    type Row = V;
    type Continuation = ();

    fn element(&self, key_context: &mut KeyedContext<'_, Self>, value: V) -> CallResult<Self> {
        let (index, mut seen_at_last_emit) = key_context.state.unwrap_or_default();
        // If `step` is larger than `size`, the values between two count windows are skipped.
        if index % self.step < self.size {
            key_context.rows.insert(index, value);
        }
        let seen = index + 1;
        if let Some(window_start) = seen.checked_sub(self.size)
            && window_start % self.step == 0
        {
            Self::emit_window(key_context);
            // Remove the values that come before the start of the next window.
            while let Some((&oldest, _)) = key_context.rows.first()
                && oldest - window_start < self.step
            {
                key_context.rows.pop_first();
            }
            seen_at_last_emit = seen;
        }
        // If nothing is buffered and the next value starts a window, counting can restart from
        // zero, so the key needs no state.
        let next_starts_window = seen % self.step == 0;
        *key_context.state = if key_context.rows.is_empty() && next_starts_window {
            None
        } else {
            Some((seen, seen_at_last_emit))
        };
        Ok(None)
    }

    /// Runs when the input or the event-time window ends. Emits the earliest incomplete count
    /// window, if it has a value that has not been emitted yet.
    fn expire(&self, key_context: &mut KeyedContext<'_, Self>) -> CallResult<Self> {
        if let Some((_, seen_at_last_emit)) = *key_context.state
            && key_context.rows.range(seen_at_last_emit..).next().is_some()
        {
            Self::emit_window(key_context);
        }
        Ok(None)
    }
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Groups each key's values into tumbling count windows of `size` values.
    ///
    /// This is [`sliding_windows_of`](Self::sliding_windows_of) with `step` equal to `size`. That
    /// method describes the order of counting, lateness and incomplete windows.
    #[track_caller]
    pub fn windows_of(self, size: usize) -> PCollection<(K, Vec<V>)> {
        self.add_count_windows("windows_of", size, size)
    }

    /// Groups each key's values into sliding count windows of `size` values. A new window starts
    /// every `step` values.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let numbers = pipeline.create((1..=6).map(|n| ((), n)));
    /// let windows = numbers.sliding_windows_of(3, 2).values().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(windows.take(), [vec![1, 2, 3], vec![3, 4, 5], vec![5, 6]]);
    /// ```
    ///
    /// A full count window has the event time of its last value. When the input or the key's
    /// event-time window ends, the earliest incomplete count window is emitted, if it has a value
    /// that was in no full count window. Its event time is the last instant of the event-time
    /// window.
    ///
    /// Values are counted in event-time order. Each value is buffered until the watermark passes
    /// its event time plus the allowed lateness, and a value that arrives after that is
    /// [too late](Self::with_too_late). If the input has no event times or no watermark, values are
    /// counted in order of arrival.
    ///
    /// Each key keeps fewer than `size` counted values in state, until its event-time window
    /// expires. The pipeline fails validation if the input has retractions (elements that cancel
    /// earlier elements).
    #[track_caller]
    pub fn sliding_windows_of(self, size: usize, step: usize) -> PCollection<(K, Vec<V>)> {
        self.add_count_windows("sliding_windows_of", size, step)
    }

    /// Returns the order in which values are counted: by event time if the input has event times
    /// and a watermark, and otherwise by arrival.
    pub(super) fn counting_order(&self) -> Order {
        let input = self.info();
        if input.timed && input.watermark != Watermark::None {
            Order::EventTime
        } else {
            Order::Arrival
        }
    }

    /// Adds a pipeline step with the given name, which emits count windows.
    #[track_caller]
    fn add_count_windows(self, name: &str, size: usize, step: usize) -> PCollection<(K, Vec<V>)> {
        let spec = KeyedSpec {
            order: self.counting_order(),
            emits_on_expiry: true,
            // The result depends on arrival order, so a bounded input must be read in order. The
            // array has a flag for each of the two inputs that a keyed step can have.
            needs_order: [true; 2],
            ..KeyedSpec::default()
        };
        let keyed_fn = CountWindows {
            size: size as u64,
            step: step as u64,
            types: PhantomData,
        };
        // `keyed` takes the step's name, and then a description that checkpoints store to identify
        // the transform.
        let windows = self.keyed(
            name,
            format!("windows of {size} every {step}"),
            spec,
            keyed_fn,
        );
        if size == 0 || step == 0 {
            windows.pipeline.builder().add_validation_error(
                windows.port.step,
                "invalid",
                "the window size or step is zero",
                "use a size and a step of at least 1",
            );
        }
        windows
    }
}
