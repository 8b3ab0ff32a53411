//! A Parquet schema as a tree of values.
//!
//! Parquet stores each *leaf* of the tree as one column. Every entry of a column has two *levels*.
//! The definition level counts the optional and repeated ancestors that are present, and so encodes
//! nulls and empty lists. The repetition level says which enclosing list the entry continues, and
//! is 0 at the start of a row.

use std::ops::Range;

use parquet::basic::{ConvertedType, LogicalType, Repetition, TimeUnit, Type as Physical};
use parquet::schema::types::Type;

/// The deepest nesting that a schema may have.
pub(super) const MAX_NESTING: usize = 64;

/// One value in a schema: a leaf, a group, a list or a map.
pub(super) struct Node {
    pub(super) name: String,
    pub(super) is_optional: bool,
    /// The lowest definition level at which the value is not null.
    pub(super) definition_level: i16,
    /// The number of lists that enclose the value.
    pub(super) list_depth: i16,
    /// The indexes of the columns that store the value.
    pub(super) leaves: Range<usize>,
    pub(super) kind: NodeKind,
}

pub(super) enum NodeKind {
    Leaf(Physical, LeafType),
    Group(Vec<Node>),
    /// A list, with the node of its elements.
    List(Box<Node>),
    /// A map, with the node of its entries. An entry is a group of a key and a value.
    Map(Box<Node>),
}

/// How a leaf's physical values are interpreted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LeafType {
    /// The physical value as it is: a signed number, a boolean or bytes.
    Plain,
    Unsigned,
    Text,
    Date,
    /// A timestamp.
    Time {
        nanos_per_unit: i64,
    },
    /// A decimal number.
    Decimal {
        /// The total number of digits.
        precision: i32,
        /// The number of digits after the point.
        scale: i32,
        /// The number of bytes in each value of a fixed-length byte array. It is not positive for
        /// other physical types.
        length: i32,
    },
}

/// Returns how a field's values are interpreted, from its logical or legacy type annotation.
fn leaf_type(field: &Type) -> LeafType {
    let Type::PrimitiveType {
        basic_info: info,
        physical_type,
        type_length,
        scale,
        precision,
    } = field
    else {
        return LeafType::Plain;
    };
    let time = |nanos_per_unit| LeafType::Time { nanos_per_unit };
    match (info.converted_type(), info.logical_type_ref()) {
        (_, Some(LogicalType::Timestamp(timestamp))) => time(match timestamp.unit {
            TimeUnit::MILLIS => 1_000_000,
            TimeUnit::MICROS => 1_000,
            TimeUnit::NANOS => 1,
        }),
        (ConvertedType::TIMESTAMP_MILLIS, _) => time(1_000_000),
        (ConvertedType::TIMESTAMP_MICROS, _) => time(1_000),
        _ if *physical_type == Physical::INT96 => time(1_000),
        (ConvertedType::DATE, _) => LeafType::Date,
        (ConvertedType::DECIMAL, _) => LeafType::Decimal {
            precision: *precision,
            scale: *scale,
            length: *type_length,
        },
        (ConvertedType::UTF8 | ConvertedType::ENUM | ConvertedType::JSON, _) => LeafType::Text,
        (
            ConvertedType::UINT_8
            | ConvertedType::UINT_16
            | ConvertedType::UINT_32
            | ConvertedType::UINT_64,
            _,
        ) => LeafType::Unsigned,
        _ => LeafType::Plain,
    }
}

/// Returns a field's repetition. The root has none, and counts as required.
fn repetition(field: &Type) -> Repetition {
    let info = field.get_basic_info();
    if info.has_repetition() {
        info.repetition()
    } else {
        Repetition::REQUIRED
    }
}

/// Builds the nodes of a tree, in the order of their columns.
struct TreeBuilder {
    /// The number of leaves built so far.
    leaves: usize,
    /// The nesting depth of the node that is being built.
    nesting: usize,
}

/// The levels at one position in a schema.
#[derive(Clone, Copy, Default)]
struct Levels {
    definition: i16,
    list_depth: i16,
}

impl Levels {
    /// Returns the levels of a list's elements.
    fn inside_list(self) -> Self {
        Self {
            definition: self.definition + 1,
            list_depth: self.list_depth + 1,
        }
    }
}

impl Node {
    /// Builds the tree for a schema.
    pub(super) fn of(schema: &Type) -> Result<Self, String> {
        let mut builder = TreeBuilder {
            leaves: 0,
            nesting: 0,
        };
        builder.value(schema, false, Levels::default())
    }
}

impl TreeBuilder {
    /// Creates a node that covers the leaves built since `first_leaf`.
    fn node(
        &self,
        field: &Type,
        is_optional: bool,
        levels: Levels,
        first_leaf: usize,
        kind: NodeKind,
    ) -> Node {
        Node {
            name: field.name().into(),
            is_optional,
            definition_level: levels.definition,
            list_depth: levels.list_depth,
            leaves: first_leaf..self.leaves,
            kind,
        }
    }

    /// Builds the node for a field, taking its repetition into account.
    fn field(&mut self, field: &Type, levels: Levels) -> Result<Node, String> {
        let first_leaf = self.leaves;
        match repetition(field) {
            Repetition::REQUIRED => self.value(field, false, levels),
            Repetition::OPTIONAL => {
                let definition = levels.definition + 1;
                self.value(
                    field,
                    true,
                    Levels {
                        definition,
                        ..levels
                    },
                )
            }
            Repetition::REPEATED => {
                let element = self.value(field, false, levels.inside_list())?;
                Ok(self.node(
                    field,
                    false,
                    levels,
                    first_leaf,
                    NodeKind::List(element.into()),
                ))
            }
        }
    }

    /// Builds the node for a field, ignoring its repetition.
    fn value(&mut self, field: &Type, is_optional: bool, levels: Levels) -> Result<Node, String> {
        let first_leaf = self.leaves;
        let fields = if field.is_group() {
            field.get_fields()
        } else {
            &[]
        };
        self.nesting += 1;
        if self.nesting > MAX_NESTING {
            return Err(format!("its schema is nested more than {MAX_NESTING} deep"));
        }
        let kind = match (field.get_basic_info().converted_type(), fields) {
            _ if field.is_primitive() => {
                self.leaves += 1;
                NodeKind::Leaf(field.get_physical_type(), leaf_type(field))
            }
            (_, []) => return Err(format!("`{}` has no fields", field.name())),
            (ConvertedType::LIST, [inner]) if repetition(inner) == Repetition::REPEATED => {
                NodeKind::List(
                    self.list_element(field, inner, levels.inside_list())?
                        .into(),
                )
            }
            (ConvertedType::MAP | ConvertedType::MAP_KEY_VALUE, [inner])
                if repetition(inner) == Repetition::REPEATED =>
            {
                NodeKind::Map(self.value(inner, false, levels.inside_list())?.into())
            }
            _ => {
                let nodes = fields.iter().map(|field| self.field(field, levels));
                NodeKind::Group(nodes.collect::<Result<_, _>>()?)
            }
        };
        self.nesting -= 1;
        Ok(self.node(field, is_optional, levels, first_leaf, kind))
    }

    /// Builds the node for the elements of a list. The list's `repeated` field normally wraps the
    /// element. In older files, which Parquet's backward-compatibility rules describe, the
    /// `repeated` field is itself the element.
    fn list_element(
        &mut self,
        list: &Type,
        repeated: &Type,
        levels: Levels,
    ) -> Result<Node, String> {
        let is_element = repeated.is_primitive()
            || repeated.name() == "array"
            || repeated.name() == format!("{}_tuple", list.name());
        if !is_element
            && let [element] = repeated.get_fields()
            && repetition(element) != Repetition::REPEATED
        {
            return self.field(element, levels);
        }
        self.value(repeated, false, levels)
    }
}
