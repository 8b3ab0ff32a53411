//! The [`DoFn`] trait for user code with setup, teardown and several outputs, and the transforms
//! that are built on it.
//!
//! Elements move between steps in *batches*, which are like Beam's bundles. A batch's `columns`
//! hold the event time, window and pane of each element (or *row*), and the *control messages*,
//! such as watermarks, between the elements.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex, PoisonError};

use super::emitter::{Emitter, Emitters, Outputs};
use crate::element::Element;
use crate::error::{BoxError, Error, Result};
use crate::graph::operator::{Context, Flow, Operator};
use crate::graph::{Kind, Mapping, PCollection, StepBody};
use crate::model::batch::{AnyBatch, Cursor, ElementInfo};

/// A per-element function with setup, teardown and any number of outputs. Run it with
/// [`PCollection::par_do`].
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
///     fn process(
///         &mut self,
///         code: usize,
///         _: ElementInfo,
///         (known, unknown): &mut Self::Output,
///     ) -> Result<(), BoxError> {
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
/// let known = known.collect_local();
/// let unknown = unknown.collect_local();
/// pipeline.run(&RunOptions::default())?;
/// assert_eq!(known.take(), ["one"]);
/// assert_eq!(unknown.take(), [7]);
/// # Ok::<(), BoxError>(())
/// ```
///
/// Each parallel instance of the step runs its own clone of the function.
///
/// The output should depend only on the input element. This is required if the input has
/// retractions, which are copies of earlier elements that cancel them. A retraction passes through
/// the function just like the element that it cancels, and must produce the same output.
pub trait DoFn: Clone + Send + 'static {
    /// The type of the input elements.
    type Input: Element;
    /// The outputs: one [`Emitter`], or a tuple or array of emitters.
    type Output: Emitters;

    /// Prepares the function. This method is called once on each clone, before the first element.
    fn setup(&mut self) -> Result<(), BoxError> {
        Ok(())
    }

    /// Processes one element. An element in several windows is processed once per window. An error
    /// fails the job.
    fn process(
        &mut self,
        element: Self::Input,
        info: ElementInfo,
        output: &mut Self::Output,
    ) -> Result<(), BoxError>;

    /// Releases resources. This method is called once on each clone that was set up, even if the
    /// job fails or is stopped.
    fn teardown(&mut self) -> Result<(), BoxError> {
        Ok(())
    }
}

/// The operator that runs a [`DoFn`]. It returns to the runner whenever it has buffered
/// `batch_size` outputs, and continues in `resume`.
struct ParDoOperator<D: DoFn> {
    function: D,
    /// The input batch, and the position up to which it has been processed.
    input: Cursor<D::Input>,
    output: D::Output,
    batch_size: usize,
}

impl<D: DoFn> Operator for ParDoOperator<D> {
    fn open(&mut self) -> Result<()> {
        Ok(self.function.setup()?)
    }

    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        self.input = batch.typed()?.into();
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        for (row, element) in (self.input.row()..).zip(&mut self.input.values) {
            self.output.set_current_row(row);
            self.function
                .process(element, self.input.columns.info(row), &mut self.output)?;
            if self.output.buffered() >= self.batch_size {
                break;
            }
        }
        // Send the outputs on, with the control messages up to the first unprocessed element. The
        // emitters write to the step's outputs from number 0 on.
        let control_messages = self.input.take_control_messages(self.input.row());
        self.output
            .flush(&self.input.columns, control_messages, 0, cx);
        // `Flow::More` asks the runner to call `resume` again. `Flow::Ready` asks for new input.
        Ok(if self.input.values.len() == 0 {
            Flow::Ready
        } else {
            Flow::More
        })
    }

    fn finish(&mut self) -> Result<()> {
        Ok(self.function.teardown()?)
    }

    /// Runs instead of `finish` if the job fails or is stopped.
    fn abandon(&mut self) {
        // Ignore a teardown error, so that it does not hide the error that ended the job.
        _ = self.function.teardown();
    }
}

/// An adapter that runs a closure as a [`DoFn`].
struct ClosureDoFn<F, T, O> {
    closure: Arc<F>,
    types: PhantomData<fn(T, O)>,
}

impl<F, T, O> Clone for ClosureDoFn<F, T, O> {
    fn clone(&self) -> Self {
        Self {
            closure: Arc::clone(&self.closure),
            types: PhantomData,
        }
    }
}

impl<T: Element, O: Emitters, F> DoFn for ClosureDoFn<F, T, O>
where
    F: Fn(T, &mut O) -> Result<(), BoxError> + Send + Sync + 'static,
{
    type Input = T;
    type Output = O;

    #[inline]
    fn process(&mut self, element: T, _: ElementInfo, output: &mut O) -> Result<(), BoxError> {
        (self.closure)(element, output)
    }
}

impl<T: Element> PCollection<T> {
    /// Adds a step that runs a [`DoFn`], and returns its output collections. `kind` tells
    /// validation what the function may read and change: `Mapping::Any` reads only the element, and
    /// `Mapping::WithInfo` also reads its event time, window and pane.
    #[track_caller]
    fn add_do_fn<D: DoFn<Input = T>>(
        self,
        name: &str,
        kind: Kind,
        function: D,
    ) -> <D::Output as Emitters>::Collections {
        // The operator factory must be `Sync`, but a `DoFn` only has to be `Send`.
        let function = Mutex::new(function);
        // A fused step runs on the same thread as the step before it, with no shuffle.
        let body = StepBody::Fused(Arc::new(move |setup| {
            let function = function
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .clone();
            let batch_size = setup.instance.tuning.batch_size;
            Ok(Box::new(ParDoOperator {
                function,
                input: Cursor::default(),
                output: D::Output::new(),
                batch_size,
            }))
        }));
        let step = self.add_step(name, kind, D::Output::COUNT, body);
        D::Output::collections(&self.pipeline, step)
    }

    /// Adds a step that runs a closure as a [`DoFn`], and returns its output collections.
    #[track_caller]
    fn add_closure<O: Emitters>(
        self,
        name: &str,
        process: impl Fn(T, &mut O) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> O::Collections {
        let function = ClosureDoFn {
            closure: Arc::new(process),
            types: PhantomData,
        };
        self.add_do_fn(name, Kind::Map(Mapping::Any), function)
    }

    /// Runs a [`DoFn`] on each element, and returns one collection for each of its outputs.
    #[track_caller]
    pub fn par_do<D: DoFn<Input = T>>(self, function: D) -> <D::Output as Emitters>::Collections {
        self.add_do_fn("par_do", Kind::Map(Mapping::WithInfo), function)
    }

    /// Replaces each element with the elements that the closure writes to an [`Emitter`].
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let lines = pipeline.create([String::from("to be")]);
    /// let words = lines
    ///     .flat_map_into(|line, words| words.extend(line.split(' ').map(String::from)))
    ///     .collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(words.take(), ["to", "be"]);
    /// ```
    ///
    /// Use this method when the outputs come from an iterator that borrows from the input element.
    /// The closure of [`flat_map`](Self::flat_map) cannot return such an iterator.
    #[track_caller]
    pub fn flat_map_into<U: Element>(
        self,
        expand: impl Fn(T, &mut Emitter<U>) + Send + Sync + 'static,
    ) -> PCollection<U> {
        self.add_closure("flat_map_into", move |element, output: &mut Emitter<U>| {
            expand(element, output);
            Ok(())
        })
    }

    /// Splits the collection into several collections, which may have different element types. The
    /// closure writes to a tuple of [`Emitter`]s, and each emitter fills one output collection.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let (numbers, words) = pipeline.create(["7", "x"]).split_into(
    ///     |text, (numbers, words): &mut (Emitter<_>, Emitter<_>)| match text.parse::<u8>() {
    ///         Ok(number) => numbers.emit(number),
    ///         Err(_) => words.emit(text),
    ///     },
    /// );
    /// # let numbers = numbers.collect_local();
    /// # let words = words.collect_local();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(numbers.take(), [7]);
    /// assert_eq!(words.take(), ["x"]);
    /// ```
    #[track_caller]
    pub fn split_into<O: Emitters>(
        self,
        split: impl Fn(T, &mut O) + Send + Sync + 'static,
    ) -> O::Collections {
        self.add_closure("split_into", move |element, outputs: &mut O| {
            split(element, outputs);
            Ok(())
        })
    }

    /// Replaces each element with the value that the closure returns, or drops the element if the
    /// closure returns `None`.
    #[track_caller]
    pub fn filter_map<U: Element>(
        self,
        function: impl Fn(T) -> Option<U> + Send + Sync + 'static,
    ) -> PCollection<U> {
        self.add_closure("filter_map", move |element, output: &mut Emitter<U>| {
            output.extend(function(element));
            Ok(())
        })
    }

    /// Splits the collection into `N` collections. The closure returns the index of the collection
    /// that an element goes to.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let [even, odd] = pipeline.create([4, 7]).partition(|n| n % 2);
    /// let even = even.collect();
    /// let odd = odd.collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(even.take(), [4]);
    /// assert_eq!(odd.take(), [7]);
    /// ```
    ///
    /// The job fails if the index is not below `N`.
    #[track_caller]
    pub fn partition<const N: usize>(
        self,
        choose: impl Fn(&T) -> usize + Send + Sync + 'static,
    ) -> [Self; N] {
        self.add_closure(
            "partition",
            move |element, outputs: &mut [Emitter<T>; N]| {
                let index = choose(&element);
                let Some(output) = outputs.get_mut(index) else {
                    let error = Error::failed(format_args!("there is no partition {index}"))
                        .help(format_args!("return a number below {N}"));
                    return Err(error.into());
                };
                output.emit(element);
                Ok(())
            },
        )
    }
}

impl<T: Element, E: Element> PCollection<Result<T, E>> {
    /// Splits a collection of `Result`s into the `Ok` values and the `Err` values, so that the job
    /// can continue after errors and keep them.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let parsed = pipeline.create(["7", "x"]).map(|text| text.parse::<u8>().map_err(|_| text));
    /// let (numbers, invalid) = parsed.split_results();
    /// let numbers = numbers.collect_local();
    /// let invalid = invalid.collect_local();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(numbers.take(), [7]);
    /// assert_eq!(invalid.take(), ["x"]);
    /// ```
    #[track_caller]
    pub fn split_results(self) -> (PCollection<T>, PCollection<E>) {
        self.add_closure(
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
