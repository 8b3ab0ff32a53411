//! The `combine_batches` transform: a *grouping* (a step that aggregates by key and window) for
//! columnar data, which processes a whole batch (bundle) of elements at a time.
//!
//! A *partial aggregate* is the accumulator of some of a key's values, which is computed before the
//! shuffle. A *retraction* is an element that cancels an equal, earlier element.

use std::sync::Arc;

use crate::element::Element;
use crate::graph::status::{KeyInspector, ToPairs};
use crate::graph::{GroupingInfo, Kind, Mapping, PCollection, Sampler};
use crate::model::batch::Batch;
use crate::model::combine::{BatchGrouping, CombineFn};
use crate::operators::grouping;

/// The result of a [`BatchGrouping`] for one key and window.
type Output<T, G> =
    <<G as BatchGrouping<T>>::Combiner as CombineFn<<G as BatchGrouping<T>>::Value>>::Output;

impl<T: Element> PCollection<T> {
    /// Aggregates the elements by key and window. Gives the same panes as mapping the elements to
    /// their [`pairs`](BatchGrouping::pairs) and calling
    /// [`combine_per_key`](PCollection::combine_per_key), and keeps the same state as
    /// `combine_per_key`.
    ///
    /// Wherever elements may be combined before the shuffle, whole batches are added to the table
    /// of partial aggregates that `grouping` provides, and no key-value pairs are built.
    #[track_caller]
    pub fn combine_batches<G: BatchGrouping<T>>(
        self,
        grouping: G,
    ) -> PCollection<(G::Key, Output<T, G>)> {
        let combiner = grouping.combiner();
        let input = self.info();
        // In two cases, the elements are converted to key-value pairs for an ordinary
        // `combine_per_key`. The first is that another grouping is upstream (`origins` lists the
        // nearest ones). A restore checks that the closures between two groupings have not changed,
        // and that check compares samples of the pairs that reach the second grouping. The second
        // case is an input with retractions, which partial aggregates cannot apply.
        if !input.origins.is_empty() || input.has_retractions() {
            let pairs = self.map_batches("pair", Mapping::Any, move |batch| {
                Ok(Batch {
                    values: grouping.pairs(&batch.values)?,
                    columns: batch.columns,
                })
            });
            return pairs.combine_per_key(combiner);
        }
        let grouping = Arc::new(grouping);
        // A step's body holds the factories of its operators.
        let body = grouping::batch_body(Arc::clone(&grouping));
        // The step's `key_inspector`, which shows its keys and values in status reports, needs the
        // input as key-value pairs.
        let to_pairs: ToPairs = Arc::new(move |batch| {
            let values = grouping.pairs(batch.values())?;
            Ok(Batch {
                values,
                columns: batch.columns.clone(),
            }
            .into())
        });
        let step = self.add_step("combine_per_key", Kind::Grouping, 1, body);
        let mut builder = self.pipeline.builder();
        // A restore uses the combiner's name and the samples to detect a changed pipeline.
        builder.steps[step].grouping = Some(GroupingInfo {
            combiner: combiner.name(),
            sampler: Sampler::new::<(G::Key, G::Value), (G::Key, Output<T, G>)>(),
        });
        builder.steps[step].key_inspector = Some(KeyInspector {
            to_pairs: Some(to_pairs),
            ..KeyInspector::of_grouping::<G::Key, G::Value, Output<T, G>>()
        });
        PCollection::at(&self.pipeline, step, 0)
    }
}
