//! Emitters: the buffers into which a `DoFn` or closure writes its output elements.
//!
//! An emitter records which input row produced each value. When the emitter is flushed, each value
//! gets the event time, window and pane of that row.
//!
//! A *row* is an element's index in its batch, the group of elements that moves between steps as a
//! unit. A batch's `Columns` hold each row's event time, window and pane, and the *control
//! messages*, such as watermarks, between the rows.

use std::ops::Range;

use crate::element::Element;
use crate::graph::operator::Context;
use crate::graph::{PCollection, Pipeline};
use crate::model::batch::{Batch, Columns};

/// A buffer for the outputs of the current input element. Each output keeps that element's event
/// time, window and pane.
#[derive(Debug)]
pub struct Emitter<T> {
    values: Vec<T>,
    /// For each value, the row of the input batch that produced it.
    input_rows: Vec<u32>,
    /// The row of the input element that is being processed.
    current_row: u32,
}

impl<T> Emitter<T> {
    /// Emits a value.
    #[inline]
    pub fn emit(&mut self, value: T) {
        self.values.push(value);
        self.input_rows.push(self.current_row);
    }
}

impl<T> Extend<T> for Emitter<T> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, values: I) {
        for value in values {
            self.emit(value);
        }
    }
}

/// The outputs of a [`DoFn`](super::DoFn): one [`Emitter`], or a tuple or array of emitters.
pub trait Emitters: Outputs + Send + 'static {
    /// The output collections: one collection, or a tuple or array that mirrors the emitters.
    type Collections;

    /// Returns the output collections of the step with index `step`.
    #[doc(hidden)]
    fn collections(pipeline: &Pipeline, step: usize) -> Self::Collections;
}

/// The methods of [`Emitters`] that operators call. This trait is not exported, so users cannot
/// implement `Emitters`.
#[allow(unreachable_pub)]
pub trait Outputs {
    /// The number of emitters.
    const COUNT: usize;

    /// Creates empty emitters.
    fn new() -> Self;

    /// Sets the input row that the following outputs come from.
    fn set_current_row(&mut self, row: usize);

    /// Returns the number of values emitted since the last flush.
    fn buffered(&self) -> usize;

    /// Sends each emitter's values downstream as a batch, together with the given range of the
    /// input's control messages. The emitters write to consecutive outputs of the step, starting at
    /// the number `first_output`.
    fn flush(
        &mut self,
        input: &Columns,
        control_messages: Range<usize>,
        first_output: usize,
        cx: &mut Context<'_>,
    );
}

impl<T: Element> Outputs for Emitter<T> {
    const COUNT: usize = 1;

    fn new() -> Self {
        Self {
            values: Vec::new(),
            input_rows: Vec::new(),
            current_row: 0,
        }
    }

    #[inline]
    fn set_current_row(&mut self, row: usize) {
        self.current_row = row as u32;
    }

    #[inline]
    fn buffered(&self) -> usize {
        self.values.len()
    }

    fn flush(
        &mut self,
        input: &Columns,
        control_messages: Range<usize>,
        output: usize,
        cx: &mut Context<'_>,
    ) {
        let columns =
            input.select_with(&self.input_rows, &input.control_messages[control_messages]);
        // Expect the next batch to be about as large as this batch, and reserve an eighth more.
        let next_buffer = Vec::with_capacity(self.values.len() + self.values.len() / 8);
        let values = std::mem::replace(&mut self.values, next_buffer);
        self.input_rows.clear();
        cx.emit(output, Batch { values, columns });
    }
}

impl<T: Element> Emitters for Emitter<T> {
    type Collections = PCollection<T>;

    fn collections(pipeline: &Pipeline, step: usize) -> PCollection<T> {
        PCollection::at(pipeline, step, 0)
    }
}

impl<T: Element, const N: usize> Outputs for [Emitter<T>; N] {
    const COUNT: usize = N;

    fn new() -> Self {
        std::array::from_fn(|_| Emitter::new())
    }

    fn set_current_row(&mut self, row: usize) {
        for emitter in self {
            emitter.set_current_row(row);
        }
    }

    fn buffered(&self) -> usize {
        self.iter().map(Emitter::buffered).sum()
    }

    fn flush(
        &mut self,
        input: &Columns,
        control_messages: Range<usize>,
        first_output: usize,
        cx: &mut Context<'_>,
    ) {
        for (index, emitter) in self.iter_mut().enumerate() {
            emitter.flush(input, control_messages.clone(), first_output + index, cx);
        }
    }
}

impl<T: Element, const N: usize> Emitters for [Emitter<T>; N] {
    type Collections = [PCollection<T>; N];

    fn collections(pipeline: &Pipeline, step: usize) -> Self::Collections {
        std::array::from_fn(|output| PCollection::at(pipeline, step, output))
    }
}

/// Implements [`Emitters`] for a tuple of emitters, given each field's type parameter and index.
macro_rules! impl_emitters_for_tuple {
    ($($T:ident $i:tt)+) => {
        impl<$($T: Element),+> Outputs for ($(Emitter<$T>,)+) {
            const COUNT: usize = [$($i),+].len();

            fn new() -> Self {
                ($(Emitter::<$T>::new(),)+)
            }

            fn set_current_row(&mut self, row: usize) {
                $(self.$i.set_current_row(row);)+
            }

            fn buffered(&self) -> usize {
                0 $(+ self.$i.buffered())+
            }

            fn flush(
                &mut self,
                input: &Columns,
                control_messages: Range<usize>,
                first_output: usize,
                cx: &mut Context<'_>,
            ) {
                $(self.$i.flush(input, control_messages.clone(), first_output + $i, cx);)+
            }
        }

        impl<$($T: Element),+> Emitters for ($(Emitter<$T>,)+) {
            type Collections = ($(PCollection<$T>,)+);

            fn collections(pipeline: &Pipeline, step: usize) -> Self::Collections {
                ($(PCollection::at(pipeline, step, $i),)+)
            }
        }
    };
}

impl_emitters_for_tuple!(A 0 B 1);
impl_emitters_for_tuple!(A 0 B 1 C 2);
impl_emitters_for_tuple!(A 0 B 1 C 2 D 3);
impl_emitters_for_tuple!(A 0 B 1 C 2 D 3 E 4);
impl_emitters_for_tuple!(A 0 B 1 C 2 D 3 E 4 F 5);
