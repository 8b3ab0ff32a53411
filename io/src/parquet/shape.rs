//! A schema as a tree of values, with the levels that place each in its columns.

use std::ops::Range;

use parquet::basic::{ConvertedType, LogicalType, Repetition, TimeUnit, Type as Physical};
use parquet::schema::types::Type;

pub(super) const DEEPEST: usize = 64;

pub(super) struct Node {
    pub(super) name: String,
    pub(super) is_optional: bool,
    /// The definition level from which it is not null.
    pub(super) defined: i16,
    /// How many lists it is within.
    pub(super) depth: i16,
    pub(super) leaves: Range<usize>,
    pub(super) kind: Kind,
}

pub(super) enum Kind {
    Leaf(Physical, Meaning),
    Group(Vec<Node>),
    List(Box<Node>),
    /// Its entries are groups of a key and a value.
    Map(Box<Node>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Meaning {
    Plain,
    Unsigned,
    Text,
    Date,
    /// With the nanoseconds in its unit.
    Time(i64),
    /// With its digits in all and after the point, and its bytes if those are fixed.
    Decimal(i32, i32, i32),
}

fn meaning(field: &Type) -> Meaning {
    let Type::PrimitiveType {
        basic_info: info,
        physical_type,
        type_length,
        scale,
        precision,
    } = field
    else {
        return Meaning::Plain;
    };
    match (info.converted_type(), info.logical_type_ref()) {
        (_, Some(LogicalType::Timestamp(time))) => Meaning::Time(match time.unit {
            TimeUnit::MILLIS => 1_000_000,
            TimeUnit::MICROS => 1_000,
            TimeUnit::NANOS => 1,
        }),
        (ConvertedType::TIMESTAMP_MILLIS, _) => Meaning::Time(1_000_000),
        (ConvertedType::TIMESTAMP_MICROS, _) => Meaning::Time(1_000),
        _ if *physical_type == Physical::INT96 => Meaning::Time(1_000),
        (ConvertedType::DATE, _) => Meaning::Date,
        (ConvertedType::DECIMAL, _) => Meaning::Decimal(*precision, *scale, *type_length),
        (ConvertedType::UTF8 | ConvertedType::ENUM | ConvertedType::JSON, _) => Meaning::Text,
        (
            ConvertedType::UINT_8
            | ConvertedType::UINT_16
            | ConvertedType::UINT_32
            | ConvertedType::UINT_64,
            _,
        ) => Meaning::Unsigned,
        _ => Meaning::Plain,
    }
}

fn repetition(field: &Type) -> Repetition {
    let info = field.get_basic_info();
    if info.has_repetition() {
        info.repetition()
    } else {
        Repetition::REQUIRED
    }
}

/// Builds nodes in the order of their columns.
struct Builder {
    leaves: usize,
    nesting: usize,
}

impl Node {
    pub(super) fn of(schema: &Type) -> Result<Self, String> {
        Builder {
            leaves: 0,
            nesting: 0,
        }
        .value(schema, false, 0, 0)
    }
}

impl Builder {
    fn node(
        &self,
        field: &Type,
        is_optional: bool,
        [defined, depth]: [i16; 2],
        first: usize,
        kind: Kind,
    ) -> Node {
        Node {
            name: field.name().into(),
            is_optional,
            defined,
            depth,
            leaves: first..self.leaves,
            kind,
        }
    }

    fn field(&mut self, field: &Type, defined: i16, depth: i16) -> Result<Node, String> {
        let first = self.leaves;
        match repetition(field) {
            Repetition::REQUIRED => self.value(field, false, defined, depth),
            Repetition::OPTIONAL => self.value(field, true, defined + 1, depth),
            Repetition::REPEATED => {
                let kind = Kind::List(self.value(field, false, defined + 1, depth + 1)?.into());
                Ok(self.node(field, false, [defined, depth], first, kind))
            }
        }
    }

    /// A field apart from its repetition. Lists follow the format's rules for older files too.
    fn value(
        &mut self,
        field: &Type,
        is_optional: bool,
        defined: i16,
        depth: i16,
    ) -> Result<Node, String> {
        let (first, fields) = (
            self.leaves,
            if field.is_group() {
                field.get_fields()
            } else {
                &[]
            },
        );
        self.nesting += 1;
        let kind = match (field.get_basic_info().converted_type(), fields) {
            _ if self.nesting > DEEPEST => {
                return Err(format!("its schema is nested more than {DEEPEST} deep"));
            }
            _ if field.is_primitive() => {
                self.leaves += 1;
                Kind::Leaf(field.get_physical_type(), meaning(field))
            }
            (_, []) => return Err(format!("`{}` has no fields", field.name())),
            (ConvertedType::LIST, [inner]) if repetition(inner) == Repetition::REPEATED => {
                let is_element = inner.is_primitive()
                    || inner.name() == "array"
                    || inner.name() == format!("{}_tuple", field.name());
                Kind::List(Box::new(
                    match if is_element { &[] } else { inner.get_fields() } {
                        [element] if repetition(element) != Repetition::REPEATED => {
                            self.field(element, defined + 1, depth + 1)?
                        }
                        _ => self.value(inner, false, defined + 1, depth + 1)?,
                    },
                ))
            }
            (ConvertedType::MAP | ConvertedType::MAP_KEY_VALUE, [inner])
                if repetition(inner) == Repetition::REPEATED =>
            {
                Kind::Map(self.value(inner, false, defined + 1, depth + 1)?.into())
            }
            _ => Kind::Group(
                fields
                    .iter()
                    .map(|field| self.field(field, defined, depth))
                    .collect::<Result<_, _>>()?,
            ),
        };
        self.nesting -= 1;
        Ok(self.node(field, is_optional, [defined, depth], first, kind))
    }
}
