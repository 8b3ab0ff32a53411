//! Where user code puts its outputs.

use std::ops::Range;

use crate::element::Element;
use crate::graph::PCollection;
use crate::graph::Pipeline;
use crate::graph::operator::Context;
use crate::model::batch::{Batch, Columns};

/// Takes the outputs for the current element. Each keeps that element's time, window and pane.
#[derive(Debug)]
pub struct Emitter<T> {
    values: Vec<T>,
    /// The input row of each value.
    rows: Vec<u32>,
    row: u32,
}

impl<T> Emitter<T> {
    /// Outputs a value.
    #[inline]
    pub fn emit(&mut self, value: T) {
        self.values.push(value);
        self.rows.push(self.row);
    }
}

impl<T> Extend<T> for Emitter<T> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, values: I) {
        values.into_iter().for_each(|value| self.emit(value));
    }
}

/// The outputs of a [`DoFn`](super::DoFn): an [`Emitter`], or a tuple or array of them.
pub trait Emitters: Outputs + Send + 'static {
    /// The collections that they fill, in the same arrangement.
    type Collections;

    #[doc(hidden)]
    fn collections(pipeline: &Pipeline, step: usize) -> Self::Collections;
}

/// The engine's side of [`Emitters`]. It is not exported, which seals that trait.
#[allow(unreachable_pub)]
pub trait Outputs {
    const COUNT: usize;

    fn new() -> Self;

    /// Attributes what is emitted next to an input row.
    fn begin(&mut self, row: usize);

    fn buffered(&self) -> usize;

    /// Sends on what is buffered, with a range of the input's marks, to the outputs from `first`.
    fn flush(
        &mut self,
        input: &Columns,
        control_messages: Range<usize>,
        first: usize,
        cx: &mut Context<'_>,
    );
}

impl<T: Element> Outputs for Emitter<T> {
    const COUNT: usize = 1;

    fn new() -> Self {
        Self {
            values: Vec::new(),
            rows: Vec::new(),
            row: 0,
        }
    }

    #[inline]
    fn begin(&mut self, row: usize) {
        self.row = row as u32;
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
        let columns = input.select_with(&self.rows, &input.control_messages[control_messages]);
        let next = Vec::with_capacity(self.values.len() + self.values.len() / 8);
        self.rows.clear();
        cx.emit(
            output,
            Batch {
                values: std::mem::replace(&mut self.values, next),
                columns,
            },
        );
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

    fn begin(&mut self, row: usize) {
        self.iter_mut().for_each(|emitter| emitter.begin(row));
    }

    fn buffered(&self) -> usize {
        self.iter().map(Emitter::buffered).sum()
    }

    fn flush(
        &mut self,
        input: &Columns,
        control_messages: Range<usize>,
        first: usize,
        cx: &mut Context<'_>,
    ) {
        (first..).zip(self).for_each(|(output, emitter)| {
            emitter.flush(input, control_messages.clone(), output, cx)
        });
    }
}

impl<T: Element, const N: usize> Emitters for [Emitter<T>; N] {
    type Collections = [PCollection<T>; N];

    fn collections(pipeline: &Pipeline, step: usize) -> Self::Collections {
        std::array::from_fn(|output| PCollection::at(pipeline, step, output))
    }
}

macro_rules! tuple {
    ($($T:ident $i:tt)+) => {
        impl<$($T: Element),+> Outputs for ($(Emitter<$T>,)+) {
            const COUNT: usize = [$($i),+].len();

            fn new() -> Self {
                ($(Emitter::<$T>::new(),)+)
            }

            fn begin(&mut self, row: usize) {
                $(self.$i.begin(row);)+
            }

            fn buffered(&self) -> usize {
                0 $(+ self.$i.buffered())+
            }

            fn flush(&mut self, input: &Columns, control_messages: Range<usize>, first: usize, cx: &mut Context<'_>) {
                $(self.$i.flush(input, control_messages.clone(), first + $i, cx);)+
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

tuple!(A 0 B 1);
tuple!(A 0 B 1 C 2);
tuple!(A 0 B 1 C 2 D 3);
tuple!(A 0 B 1 C 2 D 3 E 4);
tuple!(A 0 B 1 C 2 D 3 E 4 F 5);
