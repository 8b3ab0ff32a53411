//! Converts between Arrow record batches and references to their rows. A *run* is a sequence of
//! consecutive references to one batch.

use std::sync::Arc;

use arrow_array::{RecordBatch, RecordBatchOptions, UInt32Array};
use arrow_schema::{ArrowError, Field, Schema, SchemaRef};
use arrow_select::concat::concat_batches;
use arrow_select::take::take_record_batch;
use panewise_sdk::batch::RowRef;
use panewise_sdk::{Error, Result};

/// An element of a [`Table`](crate::Table), which refers to one row of a record batch.
pub type TableRow = RowRef<RecordBatch>;

/// Returns an Arrow record batch of exactly these rows. The batches that the rows refer to may hold
/// other rows too, such as those that a filter has removed.
pub(crate) fn gather(rows: &[TableRow], schema: &SchemaRef) -> Result<RecordBatch> {
    let gather_all = || -> Result<RecordBatch, ArrowError> {
        let mut batches = RowRef::runs(rows)
            .map(gather_run)
            .collect::<Result<Vec<_>, _>>()?;
        if batches.len() == 1 {
            return Ok(batches.remove(0));
        }
        concat_batches(schema, &batches)
    };
    gather_all().map_err(Error::failed)
}

/// Gathers rows that refer to one batch. Consecutive rows are not copied.
fn gather_run(run: &[TableRow]) -> Result<RecordBatch, ArrowError> {
    let batch = run[0].batch();
    if batch.num_columns() == 0 {
        let options = RecordBatchOptions::new().with_row_count(Some(run.len()));
        return RecordBatch::try_new_with_options(batch.schema(), Vec::new(), &options);
    }
    if run.is_sorted_by(|row, next| row.index() + 1 == next.index()) {
        return Ok(batch.slice(run[0].index(), run.len()));
    }
    let indexes = UInt32Array::from_iter_values(run.iter().map(|row| row.index() as u32));
    take_record_batch(batch, &indexes)
}

/// Returns a schema in which every column may hold nulls.
pub(crate) fn nullable(schema: &Schema) -> SchemaRef {
    let fields = schema.fields().iter();
    let fields = fields.map(|field| Field::clone(field).with_nullable(true));
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

/// Returns the batch with the given schema, or `None` if the names or types of its columns differ.
pub(crate) fn with_schema(batch: &RecordBatch, schema: &SchemaRef) -> Option<RecordBatch> {
    let mut pairs = batch.schema_ref().fields().iter().zip(schema.fields());
    if !pairs.all(|(field, expected)| field.name() == expected.name()) {
        return None;
    }
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    RecordBatch::try_new_with_options(Arc::clone(schema), batch.columns().into(), &options).ok()
}
