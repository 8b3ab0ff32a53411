//! A node as a serde deserializer. A scalar is whatever it is asked for, so `00123` and `no` can be text, and an option that a
//! struct lacks is always a mistake.

use std::cell::Cell;
use std::fmt;

use serde::de::value::SeqDeserializer;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, Error, Expected, IntoDeserializer,
    MapAccess, Unexpected, VariantAccess, Visitor,
};

use super::{Content, Document, Node};
use crate::mistake::unknown;

/// The newtype that an expression asks for. It gets the text with its variables filled in, and then as it is written.
pub(crate) const EXPRESSION: &str = "Expression";

#[derive(Debug)]
enum Fault {
    /// A name, and those that there are.
    Unknown(String, &'static [&'static str]),
    Other(String),
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown(name, known) => {
                match name.strip_suffix(')').and_then(|call| call.split_once('(')) {
                    Some((sort, of)) if known.contains(&sort) => {
                        write!(f, "`{name}` is written `{{{sort}: {of}}}` here")
                    }
                    _ => f.write_str(&unknown("choice", name, known.iter().copied())),
                }
            }
            Self::Other(cause) => f.write_str(cause),
        }
    }
}

impl std::error::Error for Fault {}

impl Error for Fault {
    fn custom<T: fmt::Display>(cause: T) -> Self {
        Self::Other(cause.to_string())
    }

    fn unknown_variant(name: &str, known: &'static [&'static str]) -> Self {
        Self::Unknown(name.into(), known)
    }

    fn invalid_value(found: Unexpected<'_>, wanted: &dyn Expected) -> Self {
        let hint = if wanted.to_string() == "a duration" {
            "; write a number and a unit, such as 500ms, 90s, 15m, 1h or 7d"
        } else {
            ""
        };
        match found {
            Unexpected::Str(text) => Self::Other(format!("`{text}` is not {wanted}{hint}")),
            _ => Self::Other(format!("{found} is not {wanted}")),
        }
    }

    fn missing_field(name: &'static str) -> Self {
        Self::Other(format!("`{name}` is missing"))
    }
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    node: &'a Node,
    document: &'a Document,
    /// The line that was read last. It outlives the erasure of an error.
    line: &'a Cell<usize>,
    /// Options that are valid beside those of the next struct.
    others: &'a [&'a str],
}

impl Document {
    fn attempt<T: DeserializeOwned>(
        &self,
        node: &Node,
        others: &[&str],
    ) -> Result<T, (usize, Fault)> {
        let line = Cell::new(node.line);
        T::deserialize(Reader {
            node,
            document: self,
            line: &line,
            others,
        })
        .map_err(|fault| (line.get(), fault))
    }

    pub(crate) fn decode<T: DeserializeOwned>(&self, node: &Node) -> panewise::Result<T> {
        self.attempt(node, &[])
            .map_err(|(line, fault)| self.mistake(line, fault))
    }

    /// The one entry of a map, as the type that is registered under its name. `siblings` and `options` are the names that have been
    /// split off from the map and from the entry, which a wrong name may be meant for.
    pub(crate) fn choice<T: DeserializeOwned>(
        &self,
        node: &Node,
        sort: &str,
        siblings: &[&str],
        options: &[&str],
    ) -> panewise::Result<Option<T>> {
        let mut chosen = None;
        for (key, content) in node.entries() {
            let choice = self
                .attempt(&Node::map(key.line, vec![(key.clone(), content)]), options)
                .map_err(|(line, fault)| match fault {
                    Fault::Unknown(name, known) if Some(&*name) == key.text() => self.mistake(
                        line,
                        unknown(sort, &name, known.iter().chain(siblings).copied()),
                    ),
                    fault => self.mistake(line, fault),
                })?;
            if chosen.replace(choice).is_some() {
                let cause = format!(
                    "`{}` stands beside another {sort}",
                    key.text().unwrap_or_default()
                );
                return Err(self
                    .mistake(key.line, cause)
                    .help("start a step of its own with `- `"));
            }
        }
        Ok(chosen)
    }
}

impl<'a> Reader<'a> {
    fn at(self, node: &'a Node) -> Self {
        Self { node, ..self }
    }

    fn text(self, wanted: &str, is_expression: bool) -> Result<String, Fault> {
        self.line.set(self.node.line);
        match &self.node.content {
            Content::Scalar(text, _) if !self.node.is_null() => self
                .document
                .substitute(text, is_expression)
                .map_err(Fault::Other),
            _ => Err(self.is_not(wanted)),
        }
    }

    fn is_not(self, wanted: &str) -> Fault {
        self.line.set(self.node.line);
        let found = match &self.node.content {
            _ if self.node.is_null() => "nothing".into(),
            Content::Scalar(text, _) => format!("`{text}`"),
            Content::List(_) => "a list".into(),
            Content::Map(_) => "a map; if that is not meant, put quotes round the value".into(),
        };
        Fault::Other(format!("{wanted} is needed here, and not {found}"))
    }

    fn parse<T: std::str::FromStr>(self, wanted: &str) -> Result<T, Fault> {
        self.text(wanted, false)?
            .parse()
            .map_err(|_| self.is_not(wanted))
    }

    fn entries<'de, V: Visitor<'de>>(
        self,
        visit: impl FnOnce(Entries<'_>) -> Result<V::Value, Fault>,
    ) -> Result<V::Value, Fault> {
        let entries = self.node.entries();
        visit(Entries {
            reader: self,
            entries: &entries,
        })
    }
}

struct Entries<'a> {
    reader: Reader<'a>,
    entries: &'a [(Node, Node)],
}

impl<'de> MapAccess<'de> for Entries<'_> {
    type Error = Fault;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Fault> {
        self.reader.line.set(
            self.entries
                .first()
                .map_or(self.reader.node.line, |(key, _)| key.line),
        );
        self.entries
            .first()
            .map(|(key, _)| seed.deserialize(self.reader.at(key)))
            .transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Fault> {
        let (_, value) = self
            .entries
            .split_off_first()
            .ok_or_else(|| Fault::custom("a name is missing"))?;
        seed.deserialize(self.reader.at(value))
    }
}

macro_rules! parsed {
    ($($visit:ident $wanted:literal: $($method:ident)*;)*) => {$($(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
            visitor.$visit(self.parse($wanted)?)
        }
    )*)*};
}

impl<'de> Deserializer<'de> for Reader<'_> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.line.set(self.node.line);
        match &self.node.content {
            _ if self.node.is_null() => visitor.visit_unit(),
            Content::Scalar(text, true) if ["true", "false"].contains(&&**text) => {
                self.deserialize_bool(visitor)
            }
            Content::Scalar(text, true)
                if text
                    .parse::<i64>()
                    .is_ok_and(|number| number.to_string() == **text) =>
            {
                self.deserialize_i64(visitor)
            }
            Content::Scalar(..) => self.deserialize_str(visitor),
            Content::List(_) => self.deserialize_seq(visitor),
            Content::Map(_) => self.deserialize_map(visitor),
        }
    }

    parsed! {
        visit_bool "`true` or `false`": deserialize_bool;
        visit_i64 "a whole number": deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64;
        visit_u64 "a whole number from 0 up": deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64;
        visit_f64 "a number": deserialize_f32 deserialize_f64;
        visit_char "one letter": deserialize_char;
        visit_string "text": deserialize_str deserialize_string deserialize_identifier;
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        if self.node.is_null() {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let is_empty = self.node.is_null()
            || matches!(&self.node.content, Content::Map(entries) if entries.is_empty());
        if is_empty {
            visitor.visit_unit()
        } else {
            Err(self.is_not("no value"))
        }
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Fault> {
        self.deserialize_unit(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Result<V::Value, Fault> {
        if name != EXPRESSION {
            return visitor.visit_newtype_struct(self);
        }
        let texts = [
            self.text("an expression", true)?,
            self.node.text().unwrap_or_default().into(),
        ];
        visitor.visit_newtype_struct(SeqDeserializer::new(texts.into_iter()))
    }

    /// One item needs no brackets.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let items = match &self.node.content {
            Content::List(items) => &items[..],
            Content::Scalar(..) if !self.node.is_null() => std::slice::from_ref(self.node),
            _ => return Err(self.is_not("a list")),
        };
        SeqDeserializer::new(items.iter().map(|item| self.at(item))).deserialize_any(visitor)
    }

    /// A bare name serves for a choice without settings, and a list for the visitors that take either.
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.line.set(self.node.line);
        match self.node.content {
            Content::List(_) => self.deserialize_seq(visitor),
            _ => self.entries::<V>(|entries| visitor.visit_map(entries)),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let Content::Map(entries) = &self.node.content else {
            return match self.node.is_null() {
                true => self.deserialize_map(visitor),
                false => Err(self.is_not(&format!(
                    "a map such as `{{{}: …}}`",
                    fields.first().unwrap_or(&"name")
                ))),
            };
        };
        if let Some((key, _)) = entries
            .iter()
            .find(|(key, _)| !fields.contains(&key.text().unwrap_or_default()))
        {
            self.line.set(key.line);
            return Err(Fault::Other(unknown(
                "option",
                key.text().unwrap_or_default(),
                fields.iter().chain(self.others).copied(),
            )));
        }
        Self {
            others: &[],
            ..self
        }
        .deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        names: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        if self.node.entries().len() != 1 {
            self.line.set(self.node.line);
            return Err(Fault::Other(format!(
                "just one of these is needed here: {}",
                names.join(", ")
            )));
        }
        self.entries::<V>(|entries| visitor.visit_enum(Choice(entries)))
    }

    serde::forward_to_deserialize_any! { i128 u128 bytes byte_buf tuple tuple_struct ignored_any }
}

impl IntoDeserializer<'_, Fault> for Reader<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// The one entry of an enum. serde's own adapter would read a struct variant as any map, and let unknown options pass.
struct Choice<'a>(Entries<'a>);

impl<'de, 'a> EnumAccess<'de> for Choice<'a> {
    type Error = Fault;
    type Variant = Reader<'a>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Reader<'a>), Fault> {
        let Entries { reader, entries } = self.0;
        let (name, content) = entries
            .first()
            .ok_or_else(|| Fault::custom("a name is missing"))?;
        Ok((seed.deserialize(reader.at(name))?, reader.at(content)))
    }
}

impl<'de> VariantAccess<'de> for Reader<'_> {
    type Error = Fault;

    fn unit_variant(self) -> Result<(), Fault> {
        serde::Deserialize::deserialize(self)
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Fault> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Fault> {
        self.deserialize_seq(visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        self.deserialize_struct("", fields, visitor)
    }
}
