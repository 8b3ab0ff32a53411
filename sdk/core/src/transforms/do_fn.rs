//! User code with set-up, tear-down and any number of outputs, and the steps that are built on it.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex, PoisonError};

use super::emitter::{Emitter, Emitters, Outputs};
use crate::element::Element;
use crate::error::{BoxError, Error, Result};
use crate::graph::PCollection;
use crate::graph::operator::{Context, Flow, Operator};
use crate::graph::{Kind, Mapping, StepBody};
use crate::model::batch::{AnyBatch, Cursor, ElementInfo};

/// A function over elements that needs more than a closure gives. Each worker runs its own clone.
///
/// What it emits should depend on the element alone. If its input has retractions it must, since a
/// retraction goes through it just as the element that it cancels did.
///
/// ```
/// # use panewise::prelude::*;
/// #[derive(Clone, Default)]
/// struct Decode {
///     names: Vec<&'static str>,
/// }
///
/// impl DoFn for Decode {
///     type Input = usize;
///     type Output = (Emitter<&'static str>, Emitter<usize>);
///
///     fn setup(&mut self) -> Result<(), BoxError> {
///         self.names = vec!["zero", "one"]; // or open a connection
///         Ok(())
///     }
///
///     fn process(&mut self, code: usize, _: ElementInfo, (known, unknown): &mut Self::Output) -> Result<(), BoxError> {
///         match self.names.get(code) {
///             Some(name) => known.emit(name),
///             None => unknown.emit(code),
///         }
///         Ok(())
///     }
/// }
///
/// let pipeline = Pipeline::new();
/// let (known, unknown) = pipeline.create([1, 7]).par_do(Decode::default());
/// let (known, unknown) = (known.collect_local(), unknown.collect_local());
/// pipeline.run(&RunOptions::default())?;
/// assert_eq!((known.take(), unknown.take()), (vec!["one"], vec![7]));
/// # Ok::<(), BoxError>(())
/// ```
pub trait DoFn: Clone + Send + 'static {
    /// The elements that it takes.
    type Input: Element;
    /// An [`Emitter`], or a tuple or array of them.
    type Output: Emitters;

    /// Runs once on each clone, before its first element.
    fn setup(&mut self) -> Result<(), BoxError> {
        Ok(())
    }

    /// Runs for each element and window. An error fails the job.
    fn process(
        &mut self,
        element: Self::Input,
        info: ElementInfo,
        output: &mut Self::Output,
    ) -> Result<(), BoxError>;

    /// Runs once on each clone that was set up, also when the job fails or is stopped.
    fn teardown(&mut self) -> Result<(), BoxError> {
        Ok(())
    }
}

struct ParDo<D: DoFn> {
    function: D,
    input: Cursor<D::Input>,
    output: D::Output,
    batch_size: usize,
}

impl<D: DoFn> Operator for ParDo<D> {
    fn open(&mut self) -> Result<()> {
        Ok(self.function.setup()?)
    }

    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        self.input = batch.typed()?.into();
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        for (row, element) in (self.input.row()..).zip(&mut self.input.values) {
            self.output.begin(row);
            self.function
                .process(element, self.input.columns.info(row), &mut self.output)?;
            if self.output.buffered() >= self.batch_size {
                break;
            }
        }
        let control_messages = self.input.take_marks(self.input.row());
        self.output
            .flush(&self.input.columns, control_messages, 0, cx);
        Ok(if self.input.values.len() == 0 {
            Flow::Ready
        } else {
            Flow::More
        })
    }

    fn finish(&mut self) -> Result<()> {
        Ok(self.function.teardown()?)
    }

    fn abandon(&mut self) {
        // The error that ended the job is the one to report.
        _ = self.function.teardown();
    }
}

/// A closure as a [`DoFn`].
struct Closure<F, T, O>(Arc<F>, PhantomData<fn(T, O)>);

impl<F, T, O> Clone for Closure<F, T, O> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0), PhantomData)
    }
}

impl<T: Element, O: Emitters, F> DoFn for Closure<F, T, O>
where
    F: Fn(T, &mut O) -> Result<(), BoxError> + Send + Sync + 'static,
{
    type Input = T;
    type Output = O;

    #[inline]
    fn process(&mut self, element: T, _: ElementInfo, output: &mut O) -> Result<(), BoxError> {
        (self.0)(element, output)
    }
}

impl<T: Element> PCollection<T> {
    #[track_caller]
    fn add_do_fn<D: DoFn<Input = T>>(
        self,
        name: &str,
        kind: Kind,
        function: D,
    ) -> <D::Output as Emitters>::Collections {
        let function = Mutex::new(function);
        let body = StepBody::Fused(Arc::new(move |setup| {
            let function = function
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .clone();
            let batch_size = setup.instance.tuning.batch_size;
            Ok(Box::new(ParDo {
                function,
                input: Cursor::default(),
                output: D::Output::new(),
                batch_size,
            }))
        }));
        D::Output::collections(
            &self.pipeline,
            self.add_step(name, kind, D::Output::COUNT, body),
        )
    }

    #[track_caller]
    fn emit_with<O: Emitters>(
        self,
        name: &str,
        process: impl Fn(T, &mut O) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> O::Collections {
        self.add_do_fn(
            name,
            Kind::Map(Mapping::Any),
            Closure(Arc::new(process), PhantomData),
        )
    }

    /// Runs a [`DoFn`], and returns a collection for each of its outputs.
    #[track_caller]
    pub fn par_do<D: DoFn<Input = T>>(self, function: D) -> <D::Output as Emitters>::Collections {
        self.add_do_fn("par_do", Kind::Map(Mapping::WithInfo), function)
    }

    /// Replaces each element with those that the closure emits. Unlike an iterator that
    /// [`flat_map`](Self::flat_map) returns, the closure can borrow from its element.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let lines = pipeline.create([String::from("to be")]);
    /// let words = lines.flat_map_into(|line, words| words.extend(line.split(' ').map(String::from))).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(words.take(), ["to", "be"]);
    /// ```
    #[track_caller]
    pub fn flat_map_into<U: Element>(
        self,
        expand: impl Fn(T, &mut Emitter<U>) + Send + Sync + 'static,
    ) -> PCollection<U> {
        self.emit_with("flat_map_into", move |element, output: &mut Emitter<U>| {
            expand(element, output);
            Ok(())
        })
    }

    /// As [`flat_map_into`](Self::flat_map_into), with a tuple of emitters, and a collection of its own type for each.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let (numbers, words) = pipeline.create(["7", "x"]).split_into(|text, (numbers, words): &mut (Emitter<_>, Emitter<_>)| {
    ///     match text.parse::<u8>() {
    ///         Ok(number) => numbers.emit(number),
    ///         Err(_) => words.emit(text),
    ///     }
    /// });
    /// # let (numbers, words) = (numbers.collect_local(), words.collect_local());
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!((numbers.take(), words.take()), (vec![7], vec!["x"]));
    /// ```
    #[track_caller]
    pub fn split_into<O: Emitters>(
        self,
        split: impl Fn(T, &mut O) + Send + Sync + 'static,
    ) -> O::Collections {
        self.emit_with("split_into", move |element, outputs: &mut O| {
            split(element, outputs);
            Ok(())
        })
    }

    /// Replaces each element, or leaves it out.
    #[track_caller]
    pub fn filter_map<U: Element>(
        self,
        change: impl Fn(T) -> Option<U> + Send + Sync + 'static,
    ) -> PCollection<U> {
        self.emit_with("filter_map", move |element, output: &mut Emitter<U>| {
            output.extend(change(element));
            Ok(())
        })
    }

    /// Sends each element to the collection whose number the closure gives.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let [even, odd] = pipeline.create([4, 7]).partition(|n| n % 2);
    /// let (even, odd) = (even.collect(), odd.collect());
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!((even.take(), odd.take()), (vec![4], vec![7]));
    /// ```
    #[track_caller]
    pub fn partition<const N: usize>(
        self,
        choose: impl Fn(&T) -> usize + Send + Sync + 'static,
    ) -> [Self; N] {
        self.emit_with(
            "partition",
            move |element, outputs: &mut [Emitter<T>; N]| {
                let chosen = choose(&element);
                let absent = || {
                    Error::failed(format_args!("there is no partition {chosen}"))
                        .help(format_args!("return a number below {N}"))
                };
                outputs.get_mut(chosen).ok_or_else(absent)?.emit(element);
                Ok(())
            },
        )
    }
}

impl<T: Element, E: Element> PCollection<Result<T, E>> {
    /// Parts the successes from the failures, so that the job can go on and keep both.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let (numbers, bad) = pipeline.create(["7", "x"]).map(|text| text.parse::<u8>().map_err(|_| text)).split_results();
    /// let (numbers, bad) = (numbers.collect_local(), bad.collect_local());
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!((numbers.take(), bad.take()), (vec![7], vec!["x"]));
    /// ```
    #[track_caller]
    pub fn split_results(self) -> (PCollection<T>, PCollection<E>) {
        self.emit_with(
            "split_results",
            |result, (successes, failures): &mut (Emitter<T>, Emitter<E>)| {
                match result {
                    Ok(value) => successes.emit(value),
                    Err(error) => failures.emit(error),
                }
                Ok(())
            },
        )
    }
}
