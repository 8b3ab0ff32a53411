//! A serde deserializer for YAML [`Node`]s.
//!
//! It differs from the usual YAML deserializers in two ways. A scalar is read as the type that the
//! caller asks for, so `00123` and `no` can be text. And a key that a struct has no field for is
//! always an error.
//!
//! A *variable* is `${NAME}` in a scalar. An *expression* is a formula over a row's fields, such as
//! `price * count`. `typetag` registers the Rust types that implement the steps and connectors of a
//! job file (a pipeline written in YAML), each under its name.

use std::cell::Cell;

use serde::de::value::SeqDeserializer;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, Error, IntoDeserializer,
    MapAccess, VariantAccess, Visitor,
};

use super::decode_error::DecodeError;
use super::{Content, Document, Entry, Node};
use crate::errors::unknown_name;

/// The name of the newtype struct that an expression deserializes from. That struct is given two
/// texts: the expression with its variables substituted, and the expression as it is written.
pub(crate) const EXPRESSION_NEWTYPE: &str = "Expression";

/// A decoding error, with the line on which it occurred.
struct LocatedError {
    line: usize,
    error: DecodeError,
}

impl Document {
    /// Decodes a node. The error for an unknown option may suggest
    /// [`NodeDeserializer::common_options`].
    fn try_decode<T: DeserializeOwned>(
        &self,
        node: &Node,
        common_options: &[&str],
    ) -> Result<T, LocatedError> {
        let current_line = Cell::new(node.line);
        let deserializer = NodeDeserializer {
            node,
            document: self,
            current_line: &current_line,
            common_options,
        };
        T::deserialize(deserializer).map_err(|error| LocatedError {
            line: current_line.get(),
            error,
        })
    }

    /// Decodes a node as a `T`. An error names the line of the offending value.
    pub(crate) fn decode<T: DeserializeOwned>(&self, node: &Node) -> panewise::Result<T> {
        self.try_decode(node, &[])
            .map_err(|LocatedError { line, error }| self.error_at(line, error))
    }

    /// Decodes the only entry of a map as the type that is registered with `typetag` under the
    /// entry's key. Returns `None` if the map is empty, and fails if it has several entries.
    ///
    /// `kind` says what the key names, such as "step", for error messages. The caller has removed
    /// `sibling_keys` from the map and `common_options` from the entry's value, and passes them so
    /// that an error can suggest them for a misspelt name.
    pub(crate) fn decode_registered<T: DeserializeOwned>(
        &self,
        node: &Node,
        kind: &str,
        sibling_keys: &[&str],
        common_options: &[&str],
    ) -> panewise::Result<Option<T>> {
        let mut decoded = None;
        for entry in node.entries() {
            let key = entry.name();
            let single_entry_map = Node::map(entry.key.line, vec![entry.clone()]);
            let value = self.try_decode(&single_entry_map, common_options).map_err(
                |LocatedError { line, error }| match error {
                    DecodeError::UnknownChoice { name, known } if name == key => {
                        let known = known.iter().chain(sibling_keys).copied();
                        self.error_at(line, unknown_name(kind, &name, known))
                    }
                    error => self.error_at(line, error),
                },
            )?;
            if decoded.is_some() {
                let cause = format!("`{key}` is given together with another {kind}");
                return Err(self
                    .error_at(entry.key.line, cause)
                    .help("start a separate step with `- `"));
            }
            decoded = Some(value);
        }
        Ok(decoded)
    }
}

/// A deserializer for one node.
#[derive(Clone, Copy)]
struct NodeDeserializer<'a> {
    node: &'a Node,
    document: &'a Document,
    /// The line of the node that was read last. The line is kept here, and not in the error,
    /// because `typetag` erases an error's type and so would lose the line.
    current_line: &'a Cell<usize>,
    /// Options that the caller decodes separately from the outermost struct, such as `event_time`
    /// for a `read`. The error for an unknown option may suggest them.
    common_options: &'a [&'a str],
}

impl<'a> NodeDeserializer<'a> {
    /// Returns a deserializer for another node of the same document.
    fn for_node(self, node: &'a Node) -> Self {
        Self { node, ..self }
    }

    /// Records this node's line as the line to report if an error follows.
    fn record_line(self) {
        self.current_line.set(self.node.line);
    }

    /// Returns the text of a scalar, with its variables substituted. `expected` describes the
    /// wanted value for an error message. With `is_expression`, each variable is substituted as a
    /// text literal, so that it cannot inject code.
    fn scalar_text(self, expected: &str, is_expression: bool) -> Result<String, DecodeError> {
        self.record_line();
        match &self.node.content {
            Content::Scalar { text, .. } if !self.node.is_null() => self
                .document
                .substitute(text, is_expression)
                .map_err(DecodeError::Other),
            _ => Err(self.mismatch(expected)),
        }
    }

    /// Returns the error for a node that is not what `expected` describes.
    fn mismatch(self, expected: &str) -> DecodeError {
        self.record_line();
        let found = match &self.node.content {
            _ if self.node.is_null() => "an empty value".into(),
            Content::Scalar { text, .. } => format!("`{text}`"),
            Content::List(_) => "a list".into(),
            Content::Map(_) => "a map; if no map is meant, put quotes round the value".into(),
        };
        DecodeError::Other(format!("{expected} is needed here, and not {found}"))
    }

    fn parse_scalar<T: std::str::FromStr>(self, expected: &str) -> Result<T, DecodeError> {
        let text = self.scalar_text(expected, false)?;
        text.parse().map_err(|_| self.mismatch(expected))
    }
}

/// Returns whether text is an integer in its usual form, unlike `007` or `+7`.
fn is_canonical_integer(text: &str) -> bool {
    text.parse::<i64>()
        .is_ok_and(|number| number.to_string() == text)
}

/// Defines `deserialize_*` methods that parse a scalar. Each line has the visitor's method, the
/// description of the expected value, and the methods to define.
macro_rules! deserialize_by_parsing {
    ($($visit:ident $expected:literal: $($method:ident)*;)*) => {$($(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
            visitor.$visit(self.parse_scalar($expected)?)
        }
    )*)*};
}

impl<'de> Deserializer<'de> for NodeDeserializer<'_> {
    type Error = DecodeError;

    /// Reads a value of any type. A plain scalar (one without quotes) may be a boolean or an
    /// integer, and every other scalar that is not null is text.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        self.record_line();
        match &self.node.content {
            _ if self.node.is_null() => visitor.visit_unit(),
            Content::Scalar {
                text,
                is_plain: true,
            } if matches!(&**text, "true" | "false") => self.deserialize_bool(visitor),
            Content::Scalar {
                text,
                is_plain: true,
            } if is_canonical_integer(text) => self.deserialize_i64(visitor),
            Content::Scalar { .. } => self.deserialize_str(visitor),
            Content::List(_) => self.deserialize_seq(visitor),
            Content::Map(_) => self.deserialize_map(visitor),
        }
    }

    deserialize_by_parsing! {
        visit_bool "`true` or `false`": deserialize_bool;
        visit_i64 "a whole number": deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64;
        visit_u64 "a whole number from 0 up":
            deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64;
        visit_f64 "a number": deserialize_f32 deserialize_f64;
        visit_char "one character": deserialize_char;
        visit_string "text": deserialize_str deserialize_string deserialize_identifier;
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        if self.node.is_null() {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        let is_empty = self.node.is_null()
            || matches!(&self.node.content, Content::Map(entries) if entries.is_empty());
        if is_empty {
            visitor.visit_unit()
        } else {
            Err(self.mismatch("an empty value"))
        }
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        self.deserialize_unit(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        if name != EXPRESSION_NEWTYPE {
            return visitor.visit_newtype_struct(self);
        }
        let substituted = self.scalar_text("an expression", true)?;
        let as_written = self.node.text().unwrap_or_default().to_owned();
        visitor.visit_newtype_struct(SeqDeserializer::new([substituted, as_written].into_iter()))
    }

    /// Reads a list. A scalar counts as a list of one item, so that one item needs no brackets.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        let items = match &self.node.content {
            Content::List(items) => &items[..],
            Content::Scalar { .. } if !self.node.is_null() => std::slice::from_ref(self.node),
            _ => return Err(self.mismatch("a list")),
        };
        SeqDeserializer::new(items.iter().map(|item| self.for_node(item))).deserialize_any(visitor)
    }

    /// Reads a map. A scalar counts as one key without a value, which is how a registered type that
    /// has no options, such as the step `final_values`, is written. A list is given to the visitor
    /// as a sequence, because some visitors accept either form.
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        self.record_line();
        if matches!(self.node.content, Content::List(_)) {
            return self.deserialize_seq(visitor);
        }
        let entries = self.node.entries();
        visitor.visit_map(MapEntries {
            map: self,
            remaining: &entries,
        })
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        if self.node.is_null() {
            return self.deserialize_map(visitor);
        }
        let Content::Map(entries) = &self.node.content else {
            let example_key = fields.first().unwrap_or(&"name");
            return Err(self.mismatch(&format!("a map such as `{{{example_key}: …}}`")));
        };
        if let Some(unknown) = entries.iter().find(|entry| !fields.contains(&entry.name())) {
            self.current_line.set(unknown.key.line);
            let known = fields.iter().chain(self.common_options).copied();
            return Err(DecodeError::Other(unknown_name(
                "option",
                unknown.name(),
                known,
            )));
        }
        // The common options are not valid in the structs that are nested in this struct.
        let nested = Self {
            common_options: &[],
            ..self
        };
        nested.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        let entries = self.node.entries();
        let [entry] = &entries[..] else {
            self.record_line();
            let choices = variants.join(", ");
            return Err(DecodeError::Other(format!(
                "just one of these is needed here: {choices}"
            )));
        };
        visitor.visit_enum(EnumEntry {
            name: self.for_node(&entry.key),
            content: self.for_node(&entry.value),
        })
    }

    serde::forward_to_deserialize_any! { i128 u128 bytes byte_buf tuple tuple_struct ignored_any }
}

impl IntoDeserializer<'_, DecodeError> for NodeDeserializer<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// The entries of a map, as serde reads them.
struct MapEntries<'a> {
    /// The deserializer of the whole map.
    map: NodeDeserializer<'a>,
    /// The entries whose values have not been read yet.
    remaining: &'a [Entry],
}

impl<'de> MapAccess<'de> for MapEntries<'_> {
    type Error = DecodeError;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, DecodeError> {
        let Some(entry) = self.remaining.first() else {
            // An error that follows, such as a missing option, is about the whole map.
            self.map.record_line();
            return Ok(None);
        };
        let key = self.map.for_node(&entry.key);
        key.record_line();
        seed.deserialize(key).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<S::Value, DecodeError> {
        let entry = self
            .remaining
            .split_off_first()
            .ok_or_else(|| DecodeError::custom("a name is missing"))?;
        seed.deserialize(self.map.for_node(&entry.value))
    }
}

/// The map entry that holds an enum's variant. serde's own adapter is not used, because it would
/// read a struct variant as any map, and so let unknown options pass.
struct EnumEntry<'a> {
    name: NodeDeserializer<'a>,
    content: NodeDeserializer<'a>,
}

impl<'de, 'a> EnumAccess<'de> for EnumEntry<'a> {
    type Error = DecodeError;
    type Variant = NodeDeserializer<'a>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), DecodeError> {
        Ok((seed.deserialize(self.name)?, self.content))
    }
}

impl<'de> VariantAccess<'de> for NodeDeserializer<'_> {
    type Error = DecodeError;

    fn unit_variant(self) -> Result<(), DecodeError> {
        serde::Deserialize::deserialize(self)
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<S::Value, DecodeError> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, DecodeError> {
        self.deserialize_seq(visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        self.deserialize_struct("", fields, visitor)
    }
}
