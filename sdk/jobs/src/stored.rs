//! The serde form of a [`Value`], the value of a field in a job file (a pipeline written in YAML).
//! Checkpoints store this form, so it must not change.
//!
//! Null, booleans, whole numbers that fit in an `i64`, lists, and text that has the default locale
//! and no declared type are stored as themselves, so that a key in a checkpoint looks as it does in
//! the data. Any other value is stored as a map with one entry, from the name of a `Tagged` variant
//! to the value's content.
//!
//! A *locale* is an input's conventions for numbers and times: its decimal separator, its order of
//! day and month, and its time zone.

use std::fmt;
use std::sync::Arc;

use compact_str::CompactString;
use panewise::io::{Locale, TextType};
use panewise::time::{Timestamp, Zone};
use rust_decimal::Decimal;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::value::row::Row;
use crate::value::{StoredForm, Value};
use crate::verbatim::from_stored;

/// A value that is stored together with the name of its variant.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Tagged {
    /// The mantissa (all digits, as an integer) and the scale (how many digits follow the point).
    Decimal(i128, u32),
    /// The bits of an `f64`.
    Float(u64),
    /// Text whose locale is not the default.
    Text(CompactString, Locale),
    /// Text that has a declared type: its input, such as Parquet, says that it is a date, a UUID or
    /// another `TextType`.
    Typed(CompactString, Locale, TextType),
    Time(Timestamp),
    /// An instant, with the time zone of the input that it was read from.
    ZonedTime(Timestamp, Zone),
    /// A number of microseconds.
    Duration(i64),
    Map(Arc<Row>),
    Verbatim(StoredForm),
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let tagged = match self {
            Self::Null => return serializer.serialize_unit(),
            Self::Bool(boolean) => return serializer.serialize_bool(*boolean),
            Self::Text(text, locale, TextType::Plain) if *locale == Locale::default() => {
                return serializer.serialize_str(text);
            }
            Self::Text(text, locale, TextType::Plain) => Tagged::Text(text.clone(), *locale),
            Self::Text(text, locale, text_type) => Tagged::Typed(text.clone(), *locale, *text_type),
            Self::List(items) => return items.serialize(serializer),
            Self::Number(number) => {
                if number.scale() == 0
                    && let Ok(integer) = i64::try_from(number.mantissa())
                {
                    return serializer.serialize_i64(integer);
                }
                Tagged::Decimal(number.mantissa(), number.scale())
            }
            Self::Float(bits) => Tagged::Float(*bits),
            Self::Time(time, None) => Tagged::Time(*time),
            Self::Time(time, Some(zone)) => Tagged::ZonedTime(*time, *zone),
            Self::Duration(micros) => Tagged::Duration(*micros),
            Self::Map(row) => Tagged::Map(Arc::clone(row)),
            Self::Verbatim(verbatim) => Tagged::Verbatim(verbatim.stored.clone()),
        };
        tagged.serialize(serializer)
    }
}

/// A visitor that reads a [`Value`] from its stored form.
struct StoredValueVisitor;

impl<'de> Visitor<'de> for StoredValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the value of a job file's field")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, boolean: bool) -> Result<Value, E> {
        Ok(boolean.into())
    }

    fn visit_i64<E>(self, integer: i64) -> Result<Value, E> {
        Ok(integer.into())
    }

    fn visit_u64<E>(self, integer: u64) -> Result<Value, E> {
        Ok(integer.into())
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Value, A::Error> {
        Deserialize::deserialize(SeqAccessDeserializer::new(items)).map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, entry: A) -> Result<Value, A::Error> {
        let value = match Tagged::deserialize(MapAccessDeserializer::new(entry))? {
            Tagged::Decimal(mantissa, scale) => Decimal::try_from_i128_with_scale(mantissa, scale)
                .map_err(A::Error::custom)?
                .into(),
            Tagged::Float(bits) => Value::Float(bits),
            Tagged::Text(text, locale) => Value::Text(text, locale, TextType::Plain),
            Tagged::Typed(text, locale, text_type) => Value::Text(text, locale, text_type),
            Tagged::Time(time) => time.into(),
            Tagged::ZonedTime(time, zone) => Value::Time(time, Some(zone)),
            Tagged::Duration(micros) => Value::Duration(micros),
            Tagged::Map(row) => Value::Map(row),
            Tagged::Verbatim(stored) => from_stored(stored),
        };
        Ok(value)
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(StoredValueVisitor)
    }
}

#[test]
fn each_type_keeps_its_stored_form() {
    let nested = Row::from_iter([("a", Value::Duration(5))]).into();
    let all = [
        Value::Null,
        true.into(),
        (-7_i64).into(),
        "007".into(),
        Decimal::new(150, 2).into(),
        0.5.into(),
        Timestamp::EPOCH.into(),
        nested,
    ];
    let value = Value::List(all.into());
    let json = concat!(
        r#"[null,true,-7,"007",{"decimal":[150,2]},{"float":4602678819172646912},"#,
        r#"{"time":"1970-01-01T00:00:00Z"},{"map":[["a",{"duration":5}]]}]"#,
    );
    assert_eq!(serde_json::to_string(&value).unwrap(), json);
    let restored: Value = panewise::checkpoint::Encoded::new(&value)
        .unwrap()
        .decode()
        .unwrap();
    assert_eq!(serde_json::to_string(&restored).unwrap(), json);
}
