//! Derives a Parquet schema from a Rust type by deserializing one made-up value, and recording
//! which `deserialize_*` methods the type calls. This process is called a *trace*.
//!
//! If a Rust type asks for text and rejects the empty string, the trace is repeated with the text
//! of a time and then with the text of a number. A type that accepts the time gets a timestamp
//! column.

use std::collections::BTreeMap;
use std::sync::Arc;

use parquet::basic::{
    ConvertedType as Converted, LogicalType, Repetition, TimeUnit, Type as Physical,
};
use parquet::schema::types::Type;
use serde::de::value::Error as TraceError;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, Error, IntoDeserializer, MapAccess, SeqAccess,
    Visitor,
};

use super::types::MAX_NESTING;

/// The texts that are offered, in turn, to a type that asks for text.
const TRIAL_TEXTS: [&str; 3] = ["", "2000-01-01T00:00:00Z", "0"];

/// The index of the time in [`TRIAL_TEXTS`].
const TIME_TEXT: usize = 1;

/// The most digits of a decimal that is stored as an `INT64`. A longer decimal takes 16 bytes.
const MAX_INT64_DIGITS: u8 = 18;

/// The size of a decimal column.
#[derive(Clone, Copy, Debug)]
pub(super) struct DecimalType {
    /// The total number of digits.
    pub(super) digits: u8,
    /// The number of digits after the point.
    pub(super) scale: u8,
}

/// The columns that are written as decimals, keyed by paths such as `order.price`.
pub(super) type Decimals = BTreeMap<String, DecimalType>;

/// The state of a trace, which is kept when the trace is repeated.
#[derive(Default)]
struct Trace {
    /// For each column that has rejected a text, the index of the text to offer now.
    text_indexes: BTreeMap<String, usize>,
    /// The column that has just rejected its text.
    rejected_by: Option<String>,
    decimals: Decimals,
    /// The entries of `decimals` whose paths have not matched a column yet.
    unused_decimals: Decimals,
    /// The current nesting depth.
    depth: usize,
}

/// Returns the schema of `T`, or the reason why it has none.
pub(super) fn schema<T: DeserializeOwned>(decimals: &Decimals) -> Result<Type, String> {
    let mut trace = Trace {
        decimals: decimals.clone(),
        unused_decimals: decimals.clone(),
        ..Trace::default()
    };
    let mut fields = Vec::new();
    while let Err(error) = T::deserialize(Probe {
        trace: &mut trace,
        fields: &mut fields,
        name: "row",
        path: String::new(),
        is_optional: false,
    }) {
        // Offer the next text to the column that has rejected one, if there is such a column.
        let column = trace.rejected_by.take().ok_or_else(|| error.to_string())?;
        let index = trace.text_indexes.entry(column).or_default();
        *index += 1;
        if *index == TRIAL_TEXTS.len() {
            return Err(error.to_string());
        }
    }
    if let Some(column) = trace.unused_decimals.keys().next() {
        return Err(format!(
            "it has no field `{column}` of text or a number, to be a decimal"
        ));
    }
    match fields.pop() {
        Some(root)
            if root.is_group()
                && root.get_basic_info().converted_type() == Converted::NONE
                && !root.is_optional() =>
        {
            Type::group_type_builder("row")
                .with_fields(root.get_fields().into())
                .build()
                .map_err(|error| error.to_string())
        }
        _ => Err("it is not a struct or a tuple".into()),
    }
}

/// A deserializer that makes up one value, and records the value's Parquet type.
struct Probe<'a> {
    trace: &'a mut Trace,
    /// The list that the value's Parquet type is added to.
    fields: &'a mut Vec<Arc<Type>>,
    name: &'a str,
    /// The names of the struct fields that lead to the value, joined by dots.
    path: String,
    is_optional: bool,
}

/// Builds a group type.
fn group(
    name: &str,
    repetition: Repetition,
    logical: Option<LogicalType>,
    fields: Vec<Arc<Type>>,
) -> Result<Arc<Type>, TraceError> {
    let group = Type::group_type_builder(name)
        .with_repetition(repetition)
        .with_logical_type(logical)
        .with_fields(fields);
    group.build().map(Arc::new).map_err(TraceError::custom)
}

impl Probe<'_> {
    fn repetition(&self) -> Repetition {
        if self.is_optional {
            Repetition::OPTIONAL
        } else {
            Repetition::REQUIRED
        }
    }

    /// Records the value as a column of the given type, unless the user has made it a decimal.
    fn add_leaf(
        &mut self,
        physical: Physical,
        converted: Converted,
        logical: Option<LogicalType>,
    ) -> Result<(), TraceError> {
        let builder = match self.trace.decimals.get(&self.path) {
            Some(&DecimalType { digits, scale }) => {
                self.trace.unused_decimals.remove(&self.path);
                let builder = if digits > MAX_INT64_DIGITS {
                    Type::primitive_type_builder(self.name, Physical::FIXED_LEN_BYTE_ARRAY)
                        .with_length(16)
                } else {
                    Type::primitive_type_builder(self.name, Physical::INT64).with_length(-1)
                };
                builder
                    .with_converted_type(Converted::DECIMAL)
                    .with_precision(digits.into())
                    .with_scale(scale.into())
            }
            None => Type::primitive_type_builder(self.name, physical)
                .with_converted_type(converted)
                .with_logical_type(logical),
        };
        self.fields.push(
            builder
                .with_repetition(self.repetition())
                .build()
                .map_err(TraceError::custom)?
                .into(),
        );
        Ok(())
    }

    /// Traces the children of a value, which have these names, and returns the made-up value and
    /// the children's Parquet types. `is_named` is set for a struct or a tuple, whose children's
    /// names extend the path.
    fn children<R>(
        &mut self,
        names: &[&str],
        is_named: bool,
        visit: impl FnOnce(&mut Children<'_>) -> Result<R, TraceError>,
    ) -> Result<(R, Vec<Arc<Type>>), TraceError> {
        self.trace.depth += 1;
        if self.trace.depth > MAX_NESTING / 2 {
            return Err(TraceError::custom(format_args!(
                "`{}` contains itself, or is nested too deeply",
                self.name
            )));
        }
        let mut children = Children {
            trace: self.trace,
            fields: Vec::new(),
            names,
            path: &self.path,
            is_named,
        };
        let value = visit(&mut children);
        let fields = children.fields;
        self.trace.depth -= 1;
        Ok((value?, fields))
    }

    /// Traces a struct or a tuple, and records it as a group.
    fn trace_record<'de, V: Visitor<'de>>(
        mut self,
        names: &[&str],
        visitor: V,
    ) -> Result<V::Value, TraceError> {
        let (value, fields) = self.children(names, true, |children| visitor.visit_seq(children))?;
        // Serde lists a field's aliases among the names, so there are then more names than fields.
        if fields.len() != names.len() {
            return Err(TraceError::custom(format_args!(
                "a field of `{}` has an alias, so its name is not known",
                self.name
            )));
        }
        self.fields
            .push(group(self.name, self.repetition(), None, fields)?);
        Ok(value)
    }
}

/// Implements `deserialize_*` methods that record a column and give the visitor a made-up value.
macro_rules! deserialize_leaves {
    ($($method:ident $visit:ident $value:expr, $physical:ident $converted:ident;)*) => {$(
        fn $method<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, TraceError> {
            self.add_leaf(Physical::$physical, Converted::$converted, None)?;
            visitor.$visit($value)
        }
    )*};
}

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = TraceError;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, TraceError> {
        Err(TraceError::custom(format_args!(
            "`{}` has no fixed type that Parquet has",
            self.name
        )))
    }

    deserialize_leaves! {
        deserialize_bool visit_bool true, BOOLEAN NONE;
        deserialize_i8 visit_i8 1, INT32 INT_8;
        deserialize_i16 visit_i16 1, INT32 INT_16;
        deserialize_i32 visit_i32 1, INT32 NONE;
        deserialize_i64 visit_i64 1, INT64 NONE;
        deserialize_u8 visit_u8 1, INT32 UINT_8;
        deserialize_u16 visit_u16 1, INT32 UINT_16;
        deserialize_u32 visit_u32 1, INT32 UINT_32;
        deserialize_u64 visit_u64 1, INT64 UINT_64;
        deserialize_f32 visit_f32 1.0, FLOAT NONE;
        deserialize_f64 visit_f64 1.0, DOUBLE NONE;
        deserialize_char visit_char 'a', BYTE_ARRAY UTF8;
        deserialize_bytes visit_bytes &[], BYTE_ARRAY NONE;
        deserialize_byte_buf visit_bytes &[], BYTE_ARRAY NONE;
    }

    fn deserialize_str<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, TraceError> {
        // The path alone does not identify a column, because a list's elements have the list's
        // path.
        let column_key = format!("{} {}", self.path, self.name);
        let text = self
            .trace
            .text_indexes
            .get(&column_key)
            .copied()
            .unwrap_or(0);
        match text {
            TIME_TEXT => self.add_leaf(
                Physical::INT64,
                Converted::NONE,
                Some(LogicalType::timestamp(true, TimeUnit::MICROS)),
            )?,
            _ => self.add_leaf(
                Physical::BYTE_ARRAY,
                Converted::NONE,
                Some(LogicalType::String),
            )?,
        }
        visitor
            .visit_str(TRIAL_TEXTS[text])
            .map_err(|_: TraceError| {
                self.trace.rejected_by = Some(column_key);
                TraceError::custom(format_args!("`{}` takes only some texts", self.name))
            })
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, TraceError> {
        self.deserialize_str(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        mut self,
        _: &str,
        variants: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, TraceError> {
        self.add_leaf(
            Physical::BYTE_ARRAY,
            Converted::NONE,
            Some(LogicalType::String),
        )?;
        visitor.visit_enum(variants.first().copied().unwrap_or("").into_deserializer())
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, TraceError> {
        visitor.visit_some(Self {
            is_optional: true,
            ..self
        })
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, TraceError> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, TraceError> {
        let (value, element) =
            self.children(&["element"], false, |children| visitor.visit_seq(children))?;
        // A list of bytes is stored as one binary value.
        if element.iter().all(|byte| {
            byte.get_basic_info().converted_type() == Converted::UINT_8 && !byte.is_optional()
        }) {
            self.add_leaf(Physical::BYTE_ARRAY, Converted::NONE, None)?;
        } else {
            let inner = group("list", Repetition::REPEATED, None, element)?;
            self.fields.push(group(
                self.name,
                self.repetition(),
                Some(LogicalType::List),
                vec![inner],
            )?);
        }
        Ok(value)
    }

    fn deserialize_map<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, TraceError> {
        let (value, entry) = self.children(&["key", "value"], false, |children| {
            visitor.visit_map(children)
        })?;
        let inner = group("key_value", Repetition::REPEATED, None, entry)?;
        self.fields.push(group(
            self.name,
            self.repetition(),
            Some(LogicalType::Map),
            vec![inner],
        )?);
        Ok(value)
    }

    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, TraceError> {
        let names: Vec<String> = (1..=length).map(|number| format!("_{number}")).collect();
        self.trace_record(
            &names.iter().map(String::as_str).collect::<Vec<_>>(),
            visitor,
        )
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, TraceError> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, TraceError> {
        self.trace_record(fields, visitor)
    }

    serde::forward_to_deserialize_any! { i128 u128 unit unit_struct identifier ignored_any }
}

/// Access to the made-up children of a struct, tuple, list or map.
struct Children<'a> {
    trace: &'a mut Trace,
    /// The Parquet types of the children traced so far.
    fields: Vec<Arc<Type>>,
    /// The names of the remaining children.
    names: &'a [&'a str],
    path: &'a str,
    /// Whether the children's names extend the path.
    is_named: bool,
}

impl<'de> SeqAccess<'de> for Children<'_> {
    type Error = TraceError;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, TraceError> {
        let Some(&name) = self.names.split_off_first() else {
            return Ok(None);
        };
        // A list's elements and a map's values have the path of the list or map itself. A map's
        // keys get `.key` added, so that declaring the map a decimal affects only its values.
        let path = if !self.is_named && name != "key" {
            self.path.into()
        } else if self.path.is_empty() {
            name.into()
        } else {
            format!("{}.{name}", self.path)
        };
        seed.deserialize(Probe {
            trace: self.trace,
            fields: &mut self.fields,
            name,
            path,
            is_optional: false,
        })
        .map(Some)
    }
}

impl<'de> MapAccess<'de> for Children<'_> {
    type Error = TraceError;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, TraceError> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<S::Value, TraceError> {
        self.next_element_seed(seed)?
            .ok_or_else(|| TraceError::custom("a map has a value without a key"))
    }
}
