//! Finds a type's schema by deserializing one made-up value, and noting what the type asks for.
//!
//! A type that asks for text and refuses an empty one is tried with a time and then with a number, which tells a timestamp.

use std::collections::BTreeMap;
use std::sync::Arc;

use parquet::basic::{
    ConvertedType as Converted, LogicalType, Repetition, TimeUnit, Type as Physical,
};
use parquet::schema::types::Type;
use serde::de::value::Error as Fault;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, Error, IntoDeserializer, MapAccess, SeqAccess,
    Visitor,
};

use super::shape::DEEPEST;

const TEXTS: [&str; 3] = ["", "2000-01-01T00:00:00Z", "0"];

/// For some columns, the digits in all and after the point.
pub(super) type Decimals = BTreeMap<String, (u8, u8)>;

#[derive(Default)]
struct Trace {
    /// Which of the texts each column is given, and the one that has just refused its own.
    texts: BTreeMap<String, usize>,
    refused: Option<String>,
    decimals: Decimals,
    unused: Decimals,
    depth: usize,
}

pub(super) fn schema<T: DeserializeOwned>(decimals: &Decimals) -> Result<Type, String> {
    let mut trace = Trace {
        decimals: decimals.clone(),
        unused: decimals.clone(),
        ..Trace::default()
    };
    let mut fields = Vec::new();
    while let Err(fault) = T::deserialize(Probe {
        trace: &mut trace,
        fields: &mut fields,
        name: "row",
        path: String::new(),
        is_optional: false,
    }) {
        let next = trace
            .refused
            .take()
            .map(|path| trace.texts.entry(path).or_default())
            .filter(|text| **text + 1 < TEXTS.len());
        *next.ok_or_else(|| fault.to_string())? += 1;
    }
    match (
        fields.pop().map(Arc::unwrap_or_clone),
        trace.unused.keys().next(),
    ) {
        (_, Some(column)) => Err(format!(
            "it has no field `{column}` of text or a number, to be a decimal"
        )),
        (Some(root), _)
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

struct Probe<'a> {
    trace: &'a mut Trace,
    /// Where its type goes.
    fields: &'a mut Vec<Arc<Type>>,
    name: &'a str,
    /// The names of the structs' fields that lead to it, joined by dots.
    path: String,
    is_optional: bool,
}

fn group(
    name: &str,
    repetition: Repetition,
    logical: Option<LogicalType>,
    fields: Vec<Arc<Type>>,
) -> Result<Arc<Type>, Fault> {
    let group = Type::group_type_builder(name)
        .with_repetition(repetition)
        .with_logical_type(logical)
        .with_fields(fields);
    group.build().map(Arc::new).map_err(Fault::custom)
}

impl Probe<'_> {
    fn repetition(&self) -> Repetition {
        if self.is_optional {
            Repetition::OPTIONAL
        } else {
            Repetition::REQUIRED
        }
    }

    fn leaf(
        &mut self,
        physical: Physical,
        converted: Converted,
        logical: Option<LogicalType>,
    ) -> Result<(), Fault> {
        let builder = match self.trace.decimals.get(&self.path) {
            Some(&(digits, scale)) => {
                self.trace.unused.remove(&self.path);
                let builder = Type::primitive_type_builder(
                    self.name,
                    if digits > 18 {
                        Physical::FIXED_LEN_BYTE_ARRAY
                    } else {
                        Physical::INT64
                    },
                );
                let builder = builder
                    .with_length(if digits > 18 { 16 } else { -1 })
                    .with_converted_type(Converted::DECIMAL);
                builder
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
                .map_err(Fault::custom)?
                .into(),
        );
        Ok(())
    }

    /// Traces parts with these names. Only a struct's or a tuple's go into the path.
    fn parts<R>(
        &mut self,
        names: &[&str],
        is_named: bool,
        visit: impl FnOnce(&mut Parts<'_>) -> Result<R, Fault>,
    ) -> Result<(R, Vec<Arc<Type>>), Fault> {
        self.trace.depth += 1;
        if self.trace.depth > DEEPEST / 2 {
            return Err(Fault::custom(format_args!(
                "`{}` contains itself, or is nested too deeply",
                self.name
            )));
        }
        let mut parts = Parts {
            trace: self.trace,
            fields: Vec::new(),
            names,
            path: &self.path,
            is_named,
        };
        let (value, fields) = (visit(&mut parts), parts.fields);
        self.trace.depth -= 1;
        Ok((value?, fields))
    }

    fn record<'de, V: Visitor<'de>>(
        mut self,
        names: &[&str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let (value, fields) = self.parts(names, true, |parts| visitor.visit_seq(parts))?;
        if fields.len() != names.len() {
            return Err(Fault::custom(format_args!(
                "a field of `{}` has an alias, so its name is not known",
                self.name
            )));
        }
        self.fields
            .push(group(self.name, self.repetition(), None, fields)?);
        Ok(value)
    }
}

macro_rules! leaves {
    ($($method:ident $visit:ident $value:expr, $physical:ident $converted:ident;)*) => {$(
        fn $method<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Fault> {
            self.leaf(Physical::$physical, Converted::$converted, None).and_then(|()| visitor.$visit($value))
        }
    )*};
}

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Fault> {
        Err(Fault::custom(format_args!(
            "`{}` has no fixed type that Parquet has",
            self.name
        )))
    }

    leaves! {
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

    fn deserialize_str<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Fault> {
        let place = format!("{} {}", self.path, self.name);
        let text = self.trace.texts.get(&place).copied().unwrap_or(0);
        match text {
            1 => self.leaf(
                Physical::INT64,
                Converted::NONE,
                Some(LogicalType::timestamp(true, TimeUnit::MICROS)),
            )?,
            _ => self.leaf(
                Physical::BYTE_ARRAY,
                Converted::NONE,
                Some(LogicalType::String),
            )?,
        }
        visitor.visit_str(TEXTS[text]).map_err(|_: Fault| {
            self.trace.refused = Some(place);
            Fault::custom(format_args!("`{}` takes only some texts", self.name))
        })
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.deserialize_str(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        mut self,
        _: &str,
        variants: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        self.leaf(
            Physical::BYTE_ARRAY,
            Converted::NONE,
            Some(LogicalType::String),
        )?;
        visitor.visit_enum(variants.first().copied().unwrap_or("").into_deserializer())
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_some(Self {
            is_optional: true,
            ..self
        })
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Fault> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Fault> {
        let (value, element) = self.parts(&["element"], false, |parts| visitor.visit_seq(parts))?;
        if element.iter().all(|byte| {
            byte.get_basic_info().converted_type() == Converted::UINT_8 && !byte.is_optional()
        }) {
            self.leaf(Physical::BYTE_ARRAY, Converted::NONE, None)?;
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

    fn deserialize_map<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Fault> {
        let (value, entry) =
            self.parts(&["key", "value"], false, |parts| visitor.visit_map(parts))?;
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
    ) -> Result<V::Value, Fault> {
        let names = Vec::from_iter((1..=length).map(|number| format!("_{number}")));
        self.record(&Vec::from_iter(names.iter().map(String::as_str)), visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Fault> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        self.record(fields, visitor)
    }

    serde::forward_to_deserialize_any! { i128 u128 unit unit_struct identifier ignored_any }
}

struct Parts<'a> {
    trace: &'a mut Trace,
    fields: Vec<Arc<Type>>,
    names: &'a [&'a str],
    path: &'a str,
    is_named: bool,
}

impl<'de> SeqAccess<'de> for Parts<'_> {
    type Error = Fault;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Fault> {
        let Some(&name) = self.names.split_off_first() else {
            return Ok(None);
        };
        let path = match (self.is_named || name == "key", self.path) {
            (false, path) => path.into(),
            (true, "") => name.into(),
            (true, path) => format!("{path}.{name}"),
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

impl<'de> MapAccess<'de> for Parts<'_> {
    type Error = Fault;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Fault> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Fault> {
        self.next_element_seed(seed)?
            .ok_or_else(|| Fault::custom("a map has a value without a key"))
    }
}
