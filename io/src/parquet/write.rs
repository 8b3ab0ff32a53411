//! Parquet as a format to write. A file cannot be appended to, so its rows are staged as frames of [`Strip`]s, and packed when it
//! is complete. Each frame has its length in front.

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

use super::shape::{Kind, Meaning, Node};
use super::shred::{Strip, shred};
use super::trace::{self, Decimals};
use crate::Files;
use crate::files::format::{Encode, Pack};

/// The bytes in memory at which a row group is written.
const ROW_GROUP: usize = 64 << 20;

/// A Parquet file to write, or with [`parts`](Files::parts) a folder of them. The schema follows from the type, and pages are
/// compressed with zstd.
pub type ParquetSink<T> = Files<ParquetFormat, T>;

/// The format of [`ParquetSink`].
#[derive(Clone, Default)]
pub struct ParquetFormat {
    decimals: Decimals,
    stated: Option<String>,
    schema: Arc<OnceLock<Result<Schema, String>>>,
}

struct Schema {
    root: Node,
    fields: Arc<Type>,
    checksum: u32,
}

impl<T> Files<ParquetFormat, T> {
    /// Writes a field of text or a number as a decimal with so many `digits`, of which `scale` follow the point. A value that would have
    /// to be rounded fails the job. Dots join the names of nested fields.
    pub fn decimal(mut self, field: impl Into<String>, digits: u8, scale: u8) -> Self {
        self.format.decimals.insert(field.into(), (digits, scale));
        self
    }

    /// States the schema in Parquet's own notation, such as `message row { required int32 day (DATE); }`, for a type from which
    /// none follows.
    pub fn schema(mut self, message: impl Into<String>) -> Self {
        self.format.stated = Some(message.into());
        self
    }

    /// The path of each column in the stated schema that parses text, and whether it holds timestamps.
    #[doc(hidden)]
    pub fn typed_columns(&self) -> Vec<(Vec<String>, bool)> {
        let fields = self
            .format
            .stated
            .as_deref()
            .map(parquet::schema::parser::parse_message_type);
        let mut columns = Vec::new();
        if let Some(root) = fields.and_then(|fields| Node::of(&fields.ok()?).ok()) {
            add_typed_columns(&root, &[], &mut columns);
        }
        columns
    }
}

fn add_typed_columns(node: &Node, path: &[String], columns: &mut Vec<(Vec<String>, bool)>) {
    match &node.kind {
        Kind::Leaf(_, Meaning::Time(_)) => columns.push((path.into(), true)),
        Kind::Leaf(_, Meaning::Date | Meaning::Decimal(..)) => columns.push((path.into(), false)),
        Kind::Group(nodes) => {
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
    fn resolved<T: DeserializeOwned>(&self) -> Result<&Schema> {
        let schema = self.schema.get_or_init(|| {
            let fields = match &self.stated {
                Some(message) => parquet::schema::parser::parse_message_type(message)
                    .map_err(|error| error.to_string())?,
                None => trace::schema::<T>(&self.decimals)?,
            };
            let mut text = Vec::new();
            parquet::schema::printer::print_schema(&mut text, &fields);
            Ok(Schema {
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
        let Schema { root, .. } = self.resolved::<T>()?;
        let mut strips = vec![Strip::default(); root.leaves.len()];
        for record in records {
            let value = serde_value::to_value(record).map_err(|error| error.to_string());
            value
                .and_then(|value| shred(root, value, 0, &mut strips))
                .map_err(|cause| {
                    Error::failed(format_args!("cannot write a record as Parquet: {cause}"))
                        .help("change the value, or the column with `decimal` or `schema`")
                })?;
        }
        let Encoded(frame) = Encoded::new(&strips)?;
        bytes.extend((frame.len() as u64).to_le_bytes());
        bytes.extend(frame);
        Ok(())
    }

    fn schema(&self) -> Result<Option<u32>> {
        Ok(Some(self.resolved::<T>()?.checksum))
    }

    fn packer(&self) -> Result<Option<Box<dyn Pack>>> {
        let Schema { root, fields, .. } = self.resolved::<T>()?;
        let properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(Default::default()))
            .build();
        let file = SerializedFileWriter::new(Vec::new(), Arc::clone(fields), properties.into())
            .map_err(Error::failed)?;
        Ok(Some(Box::new(Packer {
            file,
            unread: Vec::new(),
            strips: vec![Strip::default(); root.leaves.len()],
        })))
    }
}

struct Packer {
    file: SerializedFileWriter<Vec<u8>>,
    /// The start of a frame.
    unread: Vec<u8>,
    strips: Vec<Strip>,
}

impl Packer {
    fn write_group(&mut self) -> parquet::errors::Result<()> {
        let mut group = self.file.next_row_group()?;
        for Strip {
            definitions,
            repetitions,
            numbers,
            bytes,
        } in self.strips.iter_mut().map(std::mem::take)
        {
            let (Some(mut column), mut bytes) = (group.next_column()?, Bytes::from(bytes.0)) else {
                break;
            };
            let mut piece = |length: i64| ByteArray::from(bytes.split_to(length as usize));
            macro_rules! write {
                ($writer:ident, $value:expr) => {
                    $writer.write_batch(
                        &Vec::from_iter(numbers.into_iter().map($value)),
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
                ColumnWriter::ByteArrayColumnWriter(writer) => write!(writer, piece),
                ColumnWriter::FixedLenByteArrayColumnWriter(writer) => {
                    write!(writer, |length| piece(length).into())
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
            let strips: Vec<Strip> = Encoded(frame.into()).decode().map_err(io::Error::other)?;
            self.strips
                .iter_mut()
                .zip(strips)
                .for_each(|(all, more)| all.append(more));
            if self.strips.iter().map(Strip::size).sum::<usize>() >= ROW_GROUP {
                self.write_group()?;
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
        } else if self.strips.iter().any(|strip| strip.size() > 0) {
            self.write_group()?;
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
