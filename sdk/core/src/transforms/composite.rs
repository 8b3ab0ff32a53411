//! Transforms that are built from others.

use std::any::type_name;

use crate::graph::PCollection;
use crate::graph::Pipeline;

/// A reusable piece of a pipeline, whose steps nest under its name.
///
/// Any function from a collection is one. Implement the trait for a transform that has settings.
///
/// ```
/// # use panewise::prelude::*;
/// struct LongerThan(usize);
///
/// impl PTransform<PCollection<String>> for LongerThan {
///     type Output = PCollection<String>;
///
///     fn expand(self, words: PCollection<String>) -> PCollection<String> {
///         words.filter(move |word| word.len() > self.0)
///     }
/// }
///
/// fn words(lines: PCollection<&'static str>) -> PCollection<String> {
///     lines.flat_map(|line| line.split(' ').map(String::from))
/// }
///
/// let pipeline = Pipeline::new();
/// let long = pipeline.create(["a pane of glass"]).apply(words).apply(LongerThan(4)).collect();
/// pipeline.run(&RunOptions::default())?;
/// assert_eq!(long.take(), ["glass"]);
/// # Ok::<(), BoxError>(())
/// ```
pub trait PTransform<Input>: Sized {
    /// What it returns: usually a collection, or several.
    type Output;

    /// Adds its steps to the pipeline.
    fn expand(self, input: Input) -> Self::Output;

    /// The name that its steps nest under. The default is that of the function or type.
    fn name(&self) -> String {
        let path = type_name::<Self>();
        let name = path
            .split('<')
            .next()
            .and_then(|path| path.rsplit("::").next())
            .filter(|_| !path.ends_with('}'));
        name.unwrap_or("apply").into()
    }
}

impl<Input, Output, F: FnOnce(Input) -> Output> PTransform<Input> for F {
    type Output = Output;

    fn expand(self, input: Input) -> Output {
        self(input)
    }
}

impl<T> PCollection<T> {
    /// Applies a [`PTransform`].
    #[track_caller]
    pub fn apply<P: PTransform<Self>>(self, transform: P) -> P::Output {
        self.pipeline.clone().apply(self, transform)
    }
}

impl Pipeline {
    /// Applies a [`PTransform`] to any input, such as a tuple of collections.
    #[track_caller]
    pub fn apply<Input, P: PTransform<Input>>(&self, input: Input, transform: P) -> P::Output {
        let _nesting = self.nest(&transform.name());
        transform.expand(input)
    }
}
