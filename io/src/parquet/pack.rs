//! Converts staged rows to one Parquet file, which is called *packing*.
//!
//! A Parquet file cannot be appended to, so a sink first *stages* its rows: it appends them to a
//! hidden file as [frames](super::frames), each of which holds one Arrow record batch. If the
//! schema is not known in advance, a first pass over the frames, called the *survey*, collects
//! their columns.

use std::io;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{Fields, Schema, SchemaRef};
use panewise_sdk::Error;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::Compression;
use parquet::errors::ParquetError;
use parquet::file::properties::WriterProperties;
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};

use super::arrow::{Rounding, cast_batch, widen};
use super::frames::{Frame, FrameSplitter};
use super::{old_frames, types};
use crate::files::format::{Pack, PackError};

/// The size in bytes at which a row group ends.
const ROW_GROUP_BYTES: usize = 64 << 20;

/// A schema that is known before any row is.
#[derive(Clone)]
pub(super) struct FixedSchema {
    /// The schema as the user gave it, or as it was derived from the Rust type.
    given: TypePtr,
    /// The same schema, with the physical types that the Arrow writer uses for decimals.
    written: TypePtr,
    pub(super) arrow: SchemaRef,
    /// A checksum of the schema's text, which checkpoints store with staged rows, so that a resumed
    /// job can detect that the schema has changed.
    pub(super) checksum: u32,
}

impl FixedSchema {
    /// Parses a schema in Parquet's own notation, such as `message row { required int64 id; }`.
    pub(super) fn parse(message: &str) -> Result<Self, String> {
        let root = parquet::schema::parser::parse_message_type(message);
        Self::new(root.map_err(|error| error.to_string())?)
    }

    pub(super) fn new(root: Type) -> Result<Self, String> {
        check_groups(&root)?;
        let mut text = Vec::new();
        parquet::schema::printer::print_schema(&mut text, &root);
        let written = types::writable(&root).map_err(|error| error.to_string())?;
        let arrow = types::to_arrow(&SchemaDescriptor::new(Arc::clone(&written)));
        Ok(Self {
            given: Arc::new(root),
            written,
            arrow: Arc::new(arrow.map_err(|error| error.to_string())?),
            checksum: crc32fast::hash(&text),
        })
    }
}

/// Fails if a group has no fields.
fn check_groups(node: &Type) -> Result<(), String> {
    match node {
        Type::GroupType { fields, .. } if fields.is_empty() => {
            Err(format!("`{}` has no fields", node.name()))
        }
        Type::GroupType { fields, .. } => fields.iter().try_for_each(|field| check_groups(field)),
        Type::PrimitiveType { .. } => Ok(()),
    }
}

/// Converts staged frames to a Parquet file.
pub(super) struct Packer {
    frames: FrameSplitter,
    output: Output,
}

/// The file that is being written.
struct Output {
    /// The schema, if it is known in advance. Otherwise the survey finds the columns.
    fixed: Option<FixedSchema>,
    /// The union of the frames' columns, or `None` before the first frame is surveyed.
    surveyed: Option<Fields>,
    /// The columns of a file that has neither a fixed schema nor rows.
    fields_if_empty: Fields,
    /// The writer and its schema, or `None` until the first batch is written.
    writer: Option<(ArrowWriter<Vec<u8>>, SchemaRef)>,
}

impl Packer {
    pub(super) fn with_schema(schema: FixedSchema) -> Self {
        let mut packer = Self::widening(Fields::empty());
        packer.output.fixed = Some(schema);
        packer
    }

    /// Returns a packer that gives the file the union of the frames' columns.
    pub(super) fn widening(fields_if_empty: Fields) -> Self {
        Self {
            frames: FrameSplitter::default(),
            output: Output {
                fixed: None,
                surveyed: None,
                fields_if_empty,
                writer: None,
            },
        }
    }
}

/// Returns the error for rows that cannot be written with one common schema.
fn no_schema(cause: impl std::fmt::Display) -> io::Error {
    let error = Error::failed(format_args!("cannot write the rows as Parquet: {cause}"))
        .help("state the type of each column with `schema`, or convert the values to one type");
    io::Error::other(PackError(error))
}

impl Output {
    fn open(&self) -> Result<(ArrowWriter<Vec<u8>>, SchemaRef), ParquetError> {
        let (arrow, root) = match &self.fixed {
            Some(fixed) => (Arc::clone(&fixed.arrow), Arc::clone(&fixed.written)),
            None => {
                let fields = self.surveyed.as_ref().unwrap_or(&self.fields_if_empty);
                let arrow = Schema::new(fields.clone());
                let root = types::from_arrow(&arrow)?;
                (Arc::new(arrow), root)
            }
        };
        let properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(Default::default()))
            .set_max_row_group_bytes(Some(ROW_GROUP_BYTES))
            .build();
        let options = ArrowWriterOptions::new()
            .with_properties(properties)
            .with_parquet_schema(SchemaDescriptor::new(root))
            .with_skip_arrow_metadata(true);
        let writer = ArrowWriter::try_new_with_options(Vec::new(), Arc::clone(&arrow), options)?;
        Ok((writer, arrow))
    }

    fn write(&mut self, mut batch: RecordBatch) -> io::Result<()> {
        let (writer, schema) = match &mut self.writer {
            Some(open) => open,
            None => self.writer.insert(self.open().map_err(no_schema)?),
        };
        if schema.fields().is_empty() {
            return Err(no_schema("they have no fields"));
        }
        if batch.schema_ref() != schema {
            batch = cast_batch(&batch, schema, Rounding::Never).map_err(|misfit| {
                no_schema(format_args!(
                    "a column's type differs between rows, and {misfit}"
                ))
            })?;
        }
        Ok(writer.write(&batch)?)
    }

    fn write_frame(&mut self, frame: Frame<'_>) -> io::Result<()> {
        // An `Old` frame was staged by Panewise 0.1.0, and does not contain its schema.
        let batches: Box<dyn Iterator<Item = _>> = match (frame, &self.fixed) {
            (Frame::Arrow(stream), _) => stream,
            (Frame::Old(bytes), Some(fixed)) => Box::new(old_frames::read(bytes, &fixed.given)?),
            (Frame::Old(_), None) => {
                return Err(io::Error::other("the staged rows have no schema"));
            }
        };
        for batch in batches {
            self.write(batch.map_err(io::Error::other)?)?;
        }
        Ok(())
    }
}

impl Pack for Packer {
    fn needs_survey(&self) -> bool {
        self.output.fixed.is_none()
    }

    fn survey(&mut self, staged: &[u8]) -> io::Result<()> {
        self.frames.push(staged, |frame| {
            if let Frame::Arrow(stream) = frame {
                let fields = self.output.surveyed.get_or_insert_default();
                *fields = widen(fields, stream.schema().fields()).map_err(no_schema)?;
            }
            Ok(())
        })
    }

    /// Takes the next staged bytes, and returns the bytes of the Parquet file that are ready.
    fn push(&mut self, staged: &[u8]) -> io::Result<Vec<u8>> {
        self.frames
            .push(staged, |frame| self.output.write_frame(frame))?;
        Ok(match &mut self.output.writer {
            Some((writer, _)) => std::mem::take(writer.inner_mut()),
            None => Vec::new(),
        })
    }

    fn finish(mut self: Box<Self>) -> io::Result<Vec<u8>> {
        self.frames.finish()?;
        let (writer, _) = match self.output.writer.take() {
            Some(open) => open,
            None => self.output.open().map_err(no_schema)?,
        };
        Ok(writer.into_inner()?)
    }
}
