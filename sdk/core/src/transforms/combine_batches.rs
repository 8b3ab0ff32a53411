//! The grouping of columnar data, which computes keys and partial aggregates a batch at a time.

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
    /// Gives the same panes as mapping the elements to their [`pairs`](BatchGrouping::pairs) and
    /// calling [`combine_per_key`](PCollection::combine_per_key), and keeps the same state.
    ///
    /// Wherever elements may be combined before the shuffle, whole batches of them are added to the
    /// grouping's own table of partial aggregates, and no pair is made.
    #[track_caller]
    pub fn combine_batches<G: BatchGrouping<T>>(
        self,
        grouping: G,
    ) -> PCollection<(G::Key, Output<T, G>)> {
        let combiner = grouping.combiner();
        let input = self.info();
        // After another grouping, a restore checks the closures in between by the pairs that they
        // give, so those pairs must be the step's input.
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
        let body = grouping::batch_body(Arc::clone(&grouping));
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
