//! The Parquet format for writing. A Parquet file cannot be appended to, so its rows are first
//! *staged*: appended to a hidden file as *frames*. When the output file has all its rows, the
//! frames are *packed*, which converts them to Parquet. A frame holds one batch of rows, as a
//! length followed by one encoded [`ColumnBuffer`] for each column.

use std::io;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use panewise_sdk::checkpoint::Encoded;
use panewise_sdk::{Error, Result};
use parquet::basic::Compression;
use parquet::column::writer::ColumnWriter;
use parquet::data_type::ByteArray;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::Type;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::schema::{LeafType, Node, NodeKind};
use super::shred::{ColumnBuffer, shred};
use super::trace::{self, DecimalType, Decimals};
use crate::Files;
use crate::files::format::{Encode, Pack};

/// The number of buffered bytes at which a row group is written.
const ROW_GROUP_BYTES: usize = 64 << 20;

/// A sink that writes a Parquet file or, with [`parts`](Files::parts), a folder of them. The schema
/// is derived from the record type, and pages are compressed with zstd.
pub type ParquetSink<T> = Files<ParquetFormat, T>;

/// The format of [`ParquetSink`].
#[derive(Clone, Default)]
pub struct ParquetFormat {
    decimals: Decimals,
    /// The schema that [`Files::schema`] has stated.
    stated: Option<String>,
    /// The schema, or the reason why there is none. It is resolved on first use.
    schema: Arc<OnceLock<Result<ResolvedSchema, String>>>,
}

/// A schema in the forms that writing needs.
struct ResolvedSchema {
    root: Node,
    fields: Arc<Type>,
    /// A checksum of the schema's text, which checkpoints store with staged rows, so that a resumed
    /// job can detect that the schema has changed.
    checksum: u32,
}

impl<T> Files<ParquetFormat, T> {
    /// Writes a text or number field as a decimal with `digits` digits, of which `scale` follow the
    /// point. A value that would have to be rounded fails the job, unless the pipeline reads the
    /// sink's rejects (dead letters). Name a nested field with dots, as in `order.price`.
    pub fn decimal(mut self, field: impl Into<String>, digits: u8, scale: u8) -> Self {
        self.format
            .decimals
            .insert(field.into(), DecimalType { digits, scale });
        self
    }

    /// States the schema in Parquet's own notation, such as `message row { required int32 day
    /// (DATE); }`. Use this for a record type from which no schema can be derived.
    pub fn schema(mut self, message: impl Into<String>) -> Self {
        self.format.stated = Some(message.into());
        self
    }

    /// Returns the path of each column of the stated schema that parses text (a timestamp, date or
    /// decimal), and whether the column holds timestamps.
    #[doc(hidden)]
    pub fn typed_columns(&self) -> Vec<(Vec<String>, bool)> {
        let mut columns = Vec::new();
        if let Some(message) = &self.format.stated
            && let Ok(fields) = parquet::schema::parser::parse_message_type(message)
            && let Ok(root) = Node::of(&fields)
        {
            add_typed_columns(&root, &[], &mut columns);
        }
        columns
    }
}

/// Adds the [typed columns](Files::typed_columns) under a node, which is at `path`.
fn add_typed_columns(node: &Node, path: &[String], columns: &mut Vec<(Vec<String>, bool)>) {
    match &node.kind {
        NodeKind::Leaf(_, LeafType::Time { .. }) => columns.push((path.into(), true)),
        NodeKind::Leaf(_, LeafType::Date | LeafType::Decimal { .. }) => {
            columns.push((path.into(), false))
        }
        NodeKind::Group(nodes) => {
            for node in nodes {
                add_typed_columns(
                    node,
                    &[path, std::slice::from_ref(&node.name)].concat(),
                    columns,
                );
            }
        }
        _ => {}
    }
}

impl ParquetFormat {
    /// Returns the stated schema, or else the schema derived from `T`.
    fn resolve_schema<T: DeserializeOwned>(&self) -> Result<&ResolvedSchema> {
        let schema = self.schema.get_or_init(|| {
            let fields = match &self.stated {
                Some(message) => parquet::schema::parser::parse_message_type(message)
                    .map_err(|error| error.to_string())?,
                None => trace::schema::<T>(&self.decimals)?,
            };
            let mut text = Vec::new();
            parquet::schema::printer::print_schema(&mut text, &fields);
            Ok(ResolvedSchema {
                root: Node::of(&fields)?,
                fields: fields.into(),
                checksum: crc32fast::hash(&text),
            })
        });
        schema.as_ref().map_err(|cause| {
            Error::refused(
                "invalid",
                format_args!(
                    "there is no Parquet schema for `{}`: {cause}",
                    std::any::type_name::<T>()
                ),
            )
            .help("map it to a struct of plain fields, or state one with `schema`")
        })
    }
}

impl<T: Serialize + DeserializeOwned> Encode<T> for ParquetFormat {
    const EXTENSION: &'static str = "parquet";
    const IS_PACKED: bool = true;

    fn show(record: &T) -> String {
        crate::rejects::json_text(record)
    }

    fn encode(&self, records: &[T], bytes: &mut Vec<u8>) -> Result<()> {
        let ResolvedSchema { root, .. } = self.resolve_schema::<T>()?;
        let mut columns = vec![ColumnBuffer::default(); root.leaves.len()];
        for record in records {
            let value = serde_value::to_value(record).map_err(|error| error.to_string());
            value
                .and_then(|value| shred(root, value, 0, &mut columns))
                .map_err(|cause| {
                    Error::failed(format_args!("cannot write a record as Parquet: {cause}"))
                        .help("change the value, or the column with `decimal` or `schema`")
                })?;
        }
        let Encoded(frame) = Encoded::new(&columns)?;
        bytes.extend((frame.len() as u64).to_le_bytes());
        bytes.extend(frame);
        Ok(())
    }

    fn schema(&self) -> Result<Option<u32>> {
        Ok(Some(self.resolve_schema::<T>()?.checksum))
    }

    fn packer(&self) -> Result<Option<Box<dyn Pack>>> {
        let ResolvedSchema { root, fields, .. } = self.resolve_schema::<T>()?;
        let properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(Default::default()))
            .build();
        let file = SerializedFileWriter::new(Vec::new(), Arc::clone(fields), properties.into())
            .map_err(Error::failed)?;
        Ok(Some(Box::new(Packer {
            file,
            unread: Vec::new(),
            columns: vec![ColumnBuffer::default(); root.leaves.len()],
        })))
    }
}

/// Converts staged frames to a Parquet file.
struct Packer {
    file: SerializedFileWriter<Vec<u8>>,
    /// The bytes of an incomplete frame.
    unread: Vec<u8>,
    /// The rows of the next row group.
    columns: Vec<ColumnBuffer>,
}

impl Packer {
    /// Writes the buffered rows as one row group.
    fn write_row_group(&mut self) -> parquet::errors::Result<()> {
        let mut group = self.file.next_row_group()?;
        for ColumnBuffer {
            definitions,
            repetitions,
            numbers,
            bytes,
        } in self.columns.iter_mut().map(std::mem::take)
        {
            let Some(mut column) = group.next_column()? else {
                break;
            };
            let mut bytes = Bytes::from(bytes.0);
            let mut next_bytes = |length: i64| ByteArray::from(bytes.split_to(length as usize));
            macro_rules! write {
                ($writer:ident, $value:expr) => {
                    $writer.write_batch(
                        &numbers.into_iter().map($value).collect::<Vec<_>>(),
                        Some(&definitions),
                        Some(&repetitions),
                    )?
                };
            }
            match column.untyped() {
                ColumnWriter::BoolColumnWriter(writer) => write!(writer, |number| number != 0),
                ColumnWriter::Int32ColumnWriter(writer) => write!(writer, |number| number as i32),
                ColumnWriter::Int64ColumnWriter(writer) => write!(writer, |number| number),
                ColumnWriter::Int96ColumnWriter(writer) => write!(writer, |_| Default::default()),
                ColumnWriter::FloatColumnWriter(writer) => {
                    write!(writer, |bits| f64::from_bits(bits.cast_unsigned()) as f32)
                }
                ColumnWriter::DoubleColumnWriter(writer) => {
                    write!(writer, |bits| f64::from_bits(bits.cast_unsigned()))
                }
                ColumnWriter::ByteArrayColumnWriter(writer) => write!(writer, next_bytes),
                ColumnWriter::FixedLenByteArrayColumnWriter(writer) => {
                    write!(writer, |length| next_bytes(length).into())
                }
            };
            column.close()?;
        }
        group.close().map(drop)
    }
}

impl Pack for Packer {
    fn push(&mut self, staged: &[u8]) -> io::Result<Vec<u8>> {
        let mut unread = std::mem::take(&mut self.unread);
        unread.extend_from_slice(staged);
        let mut rest = &unread[..];
        while let Some((frame, after)) = rest
            .split_first_chunk()
            .and_then(|(length, rest)| rest.split_at_checked(u64::from_le_bytes(*length) as usize))
        {
            let columns: Vec<ColumnBuffer> =
                Encoded(frame.into()).decode().map_err(io::Error::other)?;
            for (buffered, more) in self.columns.iter_mut().zip(columns) {
                buffered.append(more);
            }
            if self.columns.iter().map(ColumnBuffer::size).sum::<usize>() >= ROW_GROUP_BYTES {
                self.write_row_group()?;
            }
            rest = after;
        }
        unread.drain(..unread.len() - rest.len());
        self.unread = unread;
        Ok(std::mem::take(self.file.inner_mut()))
    }

    fn finish(mut self: Box<Self>) -> io::Result<Vec<u8>> {
        if !self.unread.is_empty() {
            return Err(io::Error::other("the rows that are staged are cut short"));
        }
        if self.columns.iter().any(|column| column.size() > 0) {
            self.write_row_group()?;
        }
        Ok(self.file.into_inner()?)
    }
}

impl std::fmt::Debug for ParquetFormat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ParquetFormat")
            .field("decimals", &self.decimals)
            .field("stated", &self.stated)
            .finish_non_exhaustive()
    }
}
