//! Composite transforms: reusable pieces of a pipeline that are built from other transforms.

use std::any::type_name;

use crate::graph::{PCollection, Pipeline};

/// A reusable piece of a pipeline. The names of the steps that it adds are prefixed with its own
/// name, as in `team_totals/sum_per_key`.
///
/// Every function that takes a collection is already a `PTransform`. Implement the trait for a
/// transform that has settings.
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
/// let lines = pipeline.create(["a pane of glass"]);
/// let long = lines.apply(words).apply(LongerThan(4)).collect();
/// pipeline.run(&RunOptions::default())?;
/// assert_eq!(long.take(), ["glass"]);
/// # Ok::<(), BoxError>(())
/// ```
pub trait PTransform<Input>: Sized {
    /// The result of the transform: usually one or more collections.
    type Output;

    /// Adds the transform's steps to the pipeline.
    fn expand(self, input: Input) -> Self::Output;

    /// Returns the name that the transform's steps are nested under. The default is the name of the
    /// function or type, or `apply` for a closure.
    fn name(&self) -> String {
        let full_name = type_name::<Self>();
        // The type name of a closure ends in `{{closure}}`.
        if full_name.ends_with('}') {
            return "apply".into();
        }
        let without_generics = full_name.split('<').next().unwrap_or(full_name);
        let without_modules = without_generics
            .rsplit("::")
            .next()
            .unwrap_or(without_generics);
        without_modules.into()
    }
}

impl<Input, Output, F: FnOnce(Input) -> Output> PTransform<Input> for F {
    type Output = Output;

    fn expand(self, input: Input) -> Output {
        self(input)
    }
}

impl<T> PCollection<T> {
    /// Applies a [`PTransform`] to this collection.
    #[track_caller]
    pub fn apply<P: PTransform<Self>>(self, transform: P) -> P::Output {
        self.pipeline.clone().apply(self, transform)
    }
}

impl Pipeline {
    /// Applies a [`PTransform`] to any input, such as a tuple of collections.
    #[track_caller]
    pub fn apply<Input, P: PTransform<Input>>(&self, input: Input, transform: P) -> P::Output {
        // Steps are nested under the transform's name until this guard is dropped.
        let _nesting = self.nest(&transform.name());
        transform.expand(input)
    }
}
