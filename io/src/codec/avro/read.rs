//! A serde deserializer for an Avro value, which follows the schema that the value was written
//! with.
//!
//! "Type" alone means an Avro type here. To *present* a value is to pass it to serde's visitor.

use std::borrow::Cow;

use apache_avro::types::Value;
use apache_avro::{Schema, Uuid};
use num_bigint::BigInt;
use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, Error, IntoDeserializer, Visitor};

use super::schema::{DecimalType, ParsedSchema, is_named_after, is_uuid, type_name};
use super::time::TimeType;
use crate::exact_number::ExactNumber;
use crate::record_error::RecordError;
use crate::text_type::{DeclaredValue, TextType};

type VisitResult<'de, V> = Result<<V as Visitor<'de>>::Value, RecordError>;

/// A value and its schema. `new` replaces a union by the value's branch, and a reference to a named
/// type by that type. So a value reads the same before and after its field becomes nullable.
#[derive(Clone, Copy)]
pub(super) struct ValueDeserializer<'a> {
    /// The whole schema of the message, in which named types are looked up.
    parsed: &'a ParsedSchema,
    /// The part of that schema which describes `value`.
    schema: &'a Schema,
    value: &'a Value,
}

impl<'a> ValueDeserializer<'a> {
    pub(super) fn new(parsed: &'a ParsedSchema, schema: &'a Schema, value: &'a Value) -> Self {
        if let (Schema::Union(union), Value::Union(index, value)) = (schema, value)
            && let Some(branch) = union.variants().get(*index as usize)
        {
            return Self::new(parsed, branch, value);
        }
        Self {
            parsed,
            schema: parsed.resolve(schema),
            value,
        }
    }

    /// Returns the integer that is stored, which for a date or a time is a count of its unit.
    fn integer(&self) -> Option<i64> {
        match *self.value {
            Value::Int(integer) | Value::Date(integer) | Value::TimeMillis(integer) => {
                Some(integer.into())
            }
            Value::Long(integer)
            | Value::TimeMicros(integer)
            | Value::TimestampMillis(integer)
            | Value::TimestampMicros(integer)
            | Value::TimestampNanos(integer)
            | Value::LocalTimestampMillis(integer)
            | Value::LocalTimestampMicros(integer)
            | Value::LocalTimestampNanos(integer) => Some(integer),
            _ => None,
        }
    }

    /// Returns the bytes that are stored, also for a decimal or a UUID.
    fn bytes(&self) -> Option<Cow<'a, [u8]>> {
        match self.value {
            Value::Bytes(bytes) | Value::Fixed(_, bytes) => Some(bytes.into()),
            Value::Decimal(decimal) => {
                Some(BigInt::from(decimal.clone()).to_signed_bytes_be().into())
            }
            Value::Uuid(uuid) => Some(uuid.as_bytes().into()),
            _ => None,
        }
    }

    /// Returns the text of a decimal, with as many digits after the point as its scale says.
    fn decimal_text(&self) -> Option<String> {
        if let Value::BigDecimal(number) = self.value {
            return Some(number.to_string());
        }
        let DecimalType { scale, .. } = DecimalType::of(self.schema)?;
        let unscaled = BigInt::from_signed_bytes_be(&self.bytes()?).to_string();
        let digits = unscaled.trim_start_matches('-');
        let sign = &unscaled[..unscaled.len() - digits.len()];
        let zeros = "0".repeat((scale + 1).saturating_sub(digits.len()));
        let mut text = [sign, &zeros, digits].concat();
        if scale > 0 {
            text.insert(text.len() - scale, '.');
        }
        Some(text)
    }

    /// Returns the text of a decimal, a UUID, a date or a time, and the `TextType` that says which
    /// of those it is.
    fn logical_text(&self) -> Result<Option<(String, TextType)>, RecordError> {
        if let Some((time_type, count)) = TimeType::of(self.schema).zip(self.integer()) {
            let text = time_type.format(count).ok_or_else(|| {
                let name = type_name(self.schema);
                RecordError::custom(format_args!("{count} is out of range for a `{name}`"))
            })?;
            return Ok(Some((text, time_type.text_type)));
        }
        if is_uuid(self.schema)
            && let Some(bytes) = self.bytes()
        {
            let uuid = Uuid::from_slice(&bytes).map_err(RecordError::custom)?;
            return Ok(Some((uuid.to_string(), TextType::Uuid)));
        }
        Ok(self.decimal_text().map(|text| (text, TextType::Number)))
    }

    /// Returns the fields of a record, or the entries of a map in the order of their keys.
    fn entries(&self) -> Option<Vec<(&'a str, Self)>> {
        match (self.schema, self.value) {
            (Schema::Record(record), Value::Record(values)) => {
                let fields = record.fields.iter().zip(values).map(|(field, (_, value))| {
                    (&*field.name, Self::new(self.parsed, &field.schema, value))
                });
                Some(fields.collect())
            }
            (Schema::Map(map), Value::Map(values)) => {
                let mut entries: Vec<_> = values
                    .iter()
                    .map(|(key, value)| (&**key, Self::new(self.parsed, &map.types, value)))
                    .collect();
                entries.sort_unstable_by_key(|(key, _)| *key);
                Some(entries)
            }
            _ => None,
        }
    }

    /// Returns the text of a string or of an enum's symbol.
    fn symbol(&self) -> Option<&'a str> {
        match self.value {
            Value::String(symbol) | Value::Enum(_, symbol) => Some(symbol),
            _ => None,
        }
    }

    /// Presents a decimal as an integer if it is whole, and any other value as itself.
    fn visit_integer<'de, V: Visitor<'de>>(self, visitor: V) -> VisitResult<'de, V> {
        let integer = self
            .decimal_text()
            .and_then(|text| ExactNumber::parse(&text)?.to_integer_text(0)?.parse().ok());
        let Some(integer): Option<i128> = integer else {
            return self.deserialize_any(visitor);
        };
        match (i64::try_from(integer), u64::try_from(integer)) {
            (Ok(integer), _) => visitor.visit_i64(integer),
            (_, Ok(integer)) => visitor.visit_u64(integer),
            _ => visitor.visit_i128(integer),
        }
    }

    /// Presents a decimal as the nearest float, and any other value as itself.
    fn visit_float<'de, V: Visitor<'de>>(self, visitor: V) -> VisitResult<'de, V> {
        match self.decimal_text().and_then(|text| text.parse().ok()) {
            Some(float) => visitor.visit_f64(float),
            None => self.deserialize_any(visitor),
        }
    }
}

/// Visits the entries of a record or a map. An error in a value names its entry.
fn visit_entries<'de, V: Visitor<'de>>(
    entries: Vec<(&str, ValueDeserializer<'_>)>,
    visitor: V,
) -> VisitResult<'de, V> {
    let current = std::cell::Cell::new("");
    let entries = entries.into_iter().inspect(|(name, _)| current.set(name));
    let result = MapDeserializer::new(entries).deserialize_any(visitor);
    result.map_err(|error| match error {
        RecordError::Missing(field) => RecordError::custom(format_args!("missing field `{field}`")),
        other => RecordError::custom(format_args!("in `{}`: {other}", current.get())),
    })
}

/// Defines `deserialize_*` methods that call another method.
macro_rules! forward_to {
    ($target:ident: $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> VisitResult<'de, V> {
            self.$target(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for ValueDeserializer<'_> {
    type Error = RecordError;

    /// Presents a decimal or a UUID as text, and a date or a time as its integer.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> VisitResult<'de, V> {
        if let Some(integer) = self.integer() {
            return visitor.visit_i64(integer);
        }
        if let Some((text, _)) = self.logical_text()? {
            return visitor.visit_string(text);
        }
        if let Some(entries) = self.entries() {
            return visit_entries(entries, visitor);
        }
        match (self.value, self.schema) {
            (Value::Null, _) => visitor.visit_unit(),
            (Value::Boolean(boolean), _) => visitor.visit_bool(*boolean),
            (Value::Float(float), _) => visitor.visit_f32(*float),
            (Value::Double(float), _) => visitor.visit_f64(*float),
            (Value::String(text) | Value::Enum(_, text), _) => visitor.visit_str(text),
            (Value::Array(items), Schema::Array(array)) => {
                let item = |item| Self::new(self.parsed, &array.items, item);
                SeqDeserializer::new(items.iter().map(item)).deserialize_any(visitor)
            }
            _ => match self.bytes() {
                Some(bytes) => visitor.visit_bytes(&bytes),
                None => Err(RecordError::custom(format_args!(
                    "the type `{}` is not supported",
                    type_name(self.schema)
                ))),
            },
        }
    }

    forward_to!(visit_integer: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64
        deserialize_i128 deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64
        deserialize_u128);
    forward_to!(visit_float: deserialize_f32 deserialize_f64);
    forward_to!(deserialize_str: deserialize_string);
    forward_to!(deserialize_bytes: deserialize_byte_buf);

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> VisitResult<'de, V> {
        match self.logical_text()? {
            Some((text, _)) => visitor.visit_string(text),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> VisitResult<'de, V> {
        match self.bytes() {
            Some(bytes) => visitor.visit_bytes(&bytes),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> VisitResult<'de, V> {
        match self.bytes() {
            Some(bytes) => SeqDeserializer::new(bytes.iter().copied()).deserialize_any(visitor),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> VisitResult<'de, V> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> VisitResult<'de, V> {
        match self.value {
            Value::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> VisitResult<'de, V> {
        // A Rust type asks for a newtype with this reserved name if it wants a decimal, a UUID, a
        // date, a time or bytes as text, together with the `TextType` that says which of those the
        // text is.
        if name != DeclaredValue::SERDE_NAME {
            return visitor.visit_newtype_struct(self);
        }
        if let Some((text, text_type)) = self.logical_text()? {
            return DeclaredValue::Text(text, text_type).visit(visitor);
        }
        let Some(bytes) = self.bytes() else {
            return self.deserialize_any(visitor);
        };
        DeclaredValue::Text(format!("\\x{}", hex::encode(bytes)), TextType::Bytes).visit(visitor)
    }

    /// Chooses the variant of the Rust enum that is named after the value's symbol or after the
    /// value's Avro type.
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&str],
        visitor: V,
    ) -> VisitResult<'de, V> {
        let by_type = variants
            .iter()
            .find(|variant| is_named_after(variant, self.schema));
        if let Some(symbol) = self.symbol()
            && (by_type.is_none() || variants.contains(&symbol))
        {
            return visitor.visit_enum(symbol.into_deserializer());
        }
        let tagged = || match self.entries()?[..] {
            // A record of these two fields is how `apache_avro` writes a variant with content.
            [("type", tag), ("value", content)] => Some((tag.symbol()?, content)),
            _ => None,
        };
        let variant = by_type.map(|variant| (*variant, self)).or_else(tagged);
        let variant = variant.unwrap_or((type_name(self.schema), self));
        let entry = MapDeserializer::new(std::iter::once(variant));
        visitor.visit_enum(MapAccessDeserializer::new(entry))
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> VisitResult<'de, V> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        bool char unit unit_struct tuple_struct map struct identifier
    }
}

impl IntoDeserializer<'_, RecordError> for ValueDeserializer<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
