//! The type `json`, which reads files that each hold one JSON array, with a row for each item.

use panewise::Result;
use panewise::io::JsonArray;
use serde::Deserialize;

use super::files::{LineInputOptions, read_files};
use crate::reading::Input;
use crate::record::Record;
use crate::rows::Rows;
use crate::steps::Reader;

/// The reader of JSON arrays, which has the same options as the reader of JSON Lines.
#[derive(Deserialize)]
struct JsonArrayInput(LineInputOptions);

#[typetag::deserialize(name = "json")]
impl Reader for JsonArrayInput {
    fn read(&self, input: Input<'_>) -> Result<Rows> {
        let Self(options) = self;
        let files = JsonArray::<Record>::new(input.context.pattern(&options.path))
            .with_origin(|record, origin| record.row.origin = Some(origin));
        read_files(input, files, options.mode, options.max_record_bytes)
    }
}
