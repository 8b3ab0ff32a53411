//! Tracks what is known about the fields of a collection before the job runs.
//!
//! Information flows in both directions. Going downstream, a schema lets a step report a field name
//! that does not exist. Going upstream, the schema records which fields the steps use, so that a
//! source can look for those columns or leave the other columns out.
//!
//! `flatten`, `join` and `select` are steps of a job file (a pipeline written in YAML). A field's
//! *path* is its name followed by the names of any nested fields.
//!
//! A schema is *closed* if it lists all of the rows' fields, and *open* if the rows may have
//! others. A *type* here is an Arrow data type, which is held as an Arrow `Field`.

mod csv_columns;
mod padding;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashSet;
use std::rc::Rc;

use arrow_schema::{DataType, Field, FieldRef};
use panewise::Result;

use crate::errors::{invalid_job, unknown_name};
use crate::field_types::{SourceTypes, common_type, member_type, typed};
use crate::value::row::Row;
pub(crate) use padding::NullPadding;

/// The most fields in a schema, counting nested fields. Joins of joins can double the number of
/// fields with each step.
const MAX_FIELDS: usize = 100_000;
/// The limit for a `flatten` whose input is another `flatten`. If the inner `flatten` has this many
/// inputs, the outer one does not track their schemas: it lets those inputs have any field, and
/// counts all of their fields as used. Nested `flatten` steps could otherwise double the work with
/// each step.
const MAX_FLATTENED_SCHEMAS: usize = 64;

/// The fields of one source that later steps use.
#[derive(Default)]
pub(crate) struct FieldUsage {
    /// The names of the used top-level fields, in order of first use.
    pub(crate) fields: RefCell<Vec<String>>,
    /// The names among `fields` that are read only within the functions `has` or `coalesce`, and
    /// that a row may therefore lack.
    pub(crate) optional_fields: RefCell<Vec<String>>,
    /// The texts of expressions (formulas over fields) that could each be the name of a field
    /// instead. For example, `net-total` may be a subtraction or a name.
    pub(crate) possible_names: RefCell<Vec<String>>,
    /// Whether a CSV or Parquet output needs `sample` to choose its columns or their types.
    pub(crate) wants_sample: Cell<bool>,
    /// The types of the source's fields.
    pub(crate) types: RefCell<SourceTypes>,
    /// The first rows of a source that has no schema.
    pub(crate) sample: OnceCell<Vec<Row>>,
    /// Whether some step writes or stores the source's rows with all of their fields.
    pub(crate) uses_whole_rows: Cell<bool>,
}

/// The known fields of a row, or of a value that is nested in a row.
///
/// The default schema knows no fields and allows any field.
#[derive(Clone, Default)]
pub(crate) struct RowSchema {
    known: Vec<KnownField>,
    others: OtherFields,
    /// The type of the value itself, if that is known.
    value_type: Option<FieldRef>,
    /// Whether the known fields come from an Arrow struct type, and not from a step such as a join,
    /// which nests the other side's row in one field.
    is_struct: bool,
    /// The source's field that a `select` has copied into this value, if there is one.
    origin: Option<Origin>,
}

/// A field of a source.
#[derive(Clone)]
struct Origin {
    source: Rc<FieldUsage>,
    path: Vec<String>,
}

/// A field that is known to exist.
#[derive(Clone)]
struct KnownField {
    name: String,
    /// The fields that are nested in this field.
    nested: RowSchema,
}

/// The fields that a row may have in addition to its known fields.
#[derive(Clone)]
enum OtherFields {
    /// The row has no other fields, so the schema is *closed*.
    None,
    /// The row may have any field, so the schema is *open*. Each use of such a field is recorded.
    Any(Rc<FieldUsage>),
    /// The row comes from a `flatten`, and has the fields that all of these input schemas have.
    CommonTo(Rc<[RowSchema]>),
}

impl Default for OtherFields {
    fn default() -> Self {
        Self::Any(Rc::default())
    }
}

impl RowSchema {
    /// Returns a schema that allows any field, and records each used field in `usage`.
    pub(crate) fn open(usage: &Rc<FieldUsage>) -> Self {
        Self {
            known: Vec::new(),
            others: OtherFields::Any(Rc::clone(usage)),
            value_type: None,
            is_struct: false,
            origin: None,
        }
    }

    /// Returns a schema that has exactly these fields.
    pub(crate) fn closed<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        let mut schema = Self {
            known: Vec::new(),
            others: OtherFields::None,
            value_type: None,
            is_struct: false,
            origin: None,
        };
        for name in names {
            schema.add(name, Self::default());
        }
        schema
    }

    /// Returns the schema of a value that is null or a struct with these fields, of unknown types.
    pub(crate) fn of_struct<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        Self {
            is_struct: true,
            ..Self::closed(names)
        }
    }

    /// Returns the schema of a value that has this type. The fields of a struct are known.
    pub(crate) fn of_type(value_type: Option<FieldRef>) -> Self {
        let mut schema = Self::default();
        if let Some(DataType::Struct(fields)) = value_type.as_ref().map(|field| field.data_type()) {
            schema = Self::of_struct([]);
            for field in fields {
                schema.add(field.name(), Self::of_type(Some(field.clone())));
            }
        }
        schema.with_type(value_type)
    }

    pub(crate) fn with_type(self, value_type: Option<FieldRef>) -> Self {
        Self { value_type, ..self }
    }

    /// Sets `origin` for a value that is a copy of the field at `path` in rows with the schema
    /// `input`. Nothing is set unless that field comes unchanged from a source.
    pub(crate) fn copied_from(mut self, input: &Self, path: Option<&[String]>) -> Self {
        if let (OtherFields::Any(source), Some(path @ [name, ..])) = (&input.others, path)
            && input.nested(name).is_none()
        {
            self.origin = Some(Origin {
                source: Rc::clone(source),
                path: path.into(),
            });
        }
        self
    }

    /// Returns the type of the field at `path`, if that is known.
    pub(crate) fn type_at(&self, path: &[String]) -> Option<FieldRef> {
        let Some((name, rest)) = path.split_first() else {
            return self.value_type.clone().or_else(|| self.struct_type());
        };
        match (self.nested(name), &self.others) {
            (Some(nested), _) => nested.type_at(rest),
            (None, OtherFields::None) => None,
            (None, OtherFields::Any(_)) if self.value_type.is_some() => {
                let field = member_type(self.value_type.clone()?, Some(name))?;
                Self::of_type(Some(field)).type_at(rest)
            }
            (None, OtherFields::Any(usage)) => {
                let field = usage.types.borrow().of(name)?;
                Self::of_type(Some(field)).type_at(rest)
            }
            (None, OtherFields::CommonTo(schemas)) => schemas
                .iter()
                .try_fold(typed(DataType::Null), |common, schema| {
                    common_type(common, schema.type_at(path)?)
                }),
        }
    }

    /// Returns the type of a nested row, such as a join adds, if all of its fields have known
    /// types.
    fn struct_type(&self) -> Option<FieldRef> {
        let named = |(name, field): (String, Option<FieldRef>)| {
            Some(Field::clone(&*field?).with_name(name).with_nullable(true))
        };
        let fields: Vec<Field> = self
            .typed_fields()
            .into_iter()
            .map(named)
            .collect::<Option<_>>()?;
        (!fields.is_empty() && self.other_fields_are_typed())
            .then(|| typed(DataType::Struct(fields.into())))
    }

    /// Returns the name of each field that the rows are expected to have, with its type if that is
    /// known.
    pub(crate) fn typed_fields(&self) -> Vec<(String, Option<FieldRef>)> {
        let mut names: Vec<String> = match &self.others {
            OtherFields::None => Vec::new(),
            OtherFields::Any(usage) => match &*usage.types.borrow() {
                SourceTypes::Listed(fields) => {
                    fields.iter().map(|field| field.name().clone()).collect()
                }
                _ => Vec::new(),
            },
            OtherFields::CommonTo(schemas) => schemas
                .iter()
                .flat_map(Self::typed_fields)
                .map(|(name, _)| name)
                .collect(),
        };
        names.extend(self.known.iter().map(|field| field.name.clone()));
        let mut seen = HashSet::new();
        names.retain(|name| seen.insert(name.clone()));
        names
            .into_iter()
            .map(|name| (name.clone(), self.type_at(&[name])))
            .collect()
    }

    /// Returns whether the rows may have fields that [`Self::typed_fields`] does not list, all of
    /// which are text.
    #[cfg(feature = "parquet")]
    pub(crate) fn other_fields_are_text(&self) -> bool {
        match &self.others {
            OtherFields::None => false,
            OtherFields::Any(usage) => matches!(*usage.types.borrow(), SourceTypes::Text),
            OtherFields::CommonTo(schemas) => schemas.iter().all(Self::other_fields_are_text),
        }
    }

    /// Returns whether the source states the types of any fields beyond the known fields. This is
    /// false for a source such as JSON, whose fields depend on the data.
    pub(crate) fn other_fields_are_typed(&self) -> bool {
        match &self.others {
            OtherFields::None => true,
            OtherFields::Any(usage) => !matches!(*usage.types.borrow(), SourceTypes::Unknown),
            OtherFields::CommonTo(schemas) => schemas.iter().all(Self::other_fields_are_typed),
        }
    }

    /// Returns the schema of a `flatten`, which has the fields that are common to all `inputs`.
    pub(crate) fn common_to(inputs: impl IntoIterator<Item = Self>) -> Self {
        let mut schemas = Vec::new();
        for input in inputs {
            match &input.others {
                OtherFields::CommonTo(inner)
                    if input.known.is_empty() && inner.len() < MAX_FLATTENED_SCHEMAS =>
                {
                    schemas.extend_from_slice(inner);
                }
                // Stop tracking this input, and assume that all of its fields are used.
                OtherFields::CommonTo(_) => {
                    input.use_all_fields();
                    schemas.push(Self::default());
                }
                _ => schemas.push(input),
            }
        }
        Self {
            known: Vec::new(),
            others: OtherFields::CommonTo(schemas.into()),
            value_type: None,
            is_struct: false,
            origin: None,
        }
    }

    /// Adds a known field, or replaces the nested schema of a field that is already known.
    pub(crate) fn add(&mut self, name: &str, nested: Self) {
        match self.known.iter_mut().find(|field| field.name == name) {
            Some(field) => field.nested = nested,
            None => self.known.push(KnownField {
                name: name.into(),
                nested,
            }),
        }
    }

    /// Adds a field as [`add`](Self::add) does. Fails if its nested fields make the schema exceed
    /// [`MAX_FIELDS`].
    pub(crate) fn try_add(&mut self, name: &str, nested: Self) -> Result<()> {
        let has_nested_fields = nested.field_count() > 0;
        self.add(name, nested);
        if has_nested_fields && self.field_count() > MAX_FIELDS {
            let cause = format!("the rows would have more than {MAX_FIELDS} fields");
            return Err(invalid_job(cause).help("put a `select` before this step"));
        }
        Ok(())
    }

    /// Returns the schema of the field that `path` leads to. Returns the default schema if the path
    /// is absent or empty, or if the field is not known.
    pub(crate) fn schema_at(&self, path: Option<&[String]>) -> Self {
        match path {
            None | Some([]) => Self::default(),
            Some(path) => {
                let found = path
                    .iter()
                    .try_fold(self, |schema, name| schema.nested(name));
                found.cloned().unwrap_or_default()
            }
        }
    }

    /// Returns the nested schema of a known field.
    fn nested(&self, name: &str) -> Option<&Self> {
        let field = self.known.iter().find(|field| field.name == name)?;
        Some(&field.nested)
    }

    /// Returns the schemas of the inputs if this is the schema of a `flatten`.
    fn flattened_inputs(&self) -> &[Self] {
        match &self.others {
            OtherFields::CommonTo(schemas) => schemas,
            _ => &[],
        }
    }

    /// Returns the number of known fields, including nested fields and those of flattened inputs.
    fn field_count(&self) -> usize {
        let known = self
            .known
            .iter()
            .map(|field| 1 + field.nested.field_count());
        let flattened = self.flattened_inputs().iter().map(Self::field_count);
        known.chain(flattened).sum()
    }

    fn is_closed(&self) -> bool {
        matches!(self.others, OtherFields::None)
    }

    /// Records that a step uses the field at `path`. Fails with a message if the field is known not
    /// to exist. `is_optional` is whether a row may lack the field.
    pub(crate) fn use_field(&self, path: &[String], is_optional: bool) -> Result<(), String> {
        let Some((name, rest)) = path.split_first() else {
            self.use_all_fields();
            return Ok(());
        };
        if let Some(nested) = self.nested(name) {
            return nested.use_field(rest, is_optional);
        }
        match &self.others {
            OtherFields::None => return Err(self.unknown_field_message(name)),
            OtherFields::CommonTo(schemas) => {
                for schema in schemas.iter() {
                    schema.use_field(path, is_optional)?;
                }
            }
            OtherFields::Any(usage) => {
                let mut fields = usage.fields.borrow_mut();
                let mut optional_fields = usage.optional_fields.borrow_mut();
                if !is_optional {
                    optional_fields.retain(|other| other != name);
                }
                if !fields.contains(name) {
                    fields.push(name.clone());
                    optional_fields.extend(is_optional.then(|| name.clone()));
                }
            }
        }
        Ok(())
    }

    /// Returns whether the rows are known to have a field that is named `text`. If the source's
    /// fields are not known, this returns false, and records `text` so that the source keeps any
    /// field of that name.
    pub(crate) fn has_field_named(&self, text: &str) -> bool {
        match &self.others {
            _ if self.nested(text).is_some() => true,
            OtherFields::None => false,
            OtherFields::CommonTo(schemas) => {
                schemas
                    .iter()
                    .filter(|schema| !schema.has_field_named(text))
                    .count()
                    == 0
            }
            OtherFields::Any(usage) => {
                let mut names = usage.possible_names.borrow_mut();
                if !names.iter().any(|name| name == text) {
                    names.push(text.into());
                }
                false
            }
        }
    }

    /// Returns the message for a field that does not exist. If a nested field has that name, as a
    /// field from the other side of a join may, the message suggests the nested field.
    fn unknown_field_message(&self, name: &str) -> String {
        let parent = self.known.iter().find(|parent| {
            let mut children = parent.nested.known.iter();
            children.any(|child| child.name.eq_ignore_ascii_case(name))
        });
        match parent {
            Some(parent) => {
                format!(
                    "there is no field `{name}`; did you mean `{}.{name}`?",
                    parent.name
                )
            }
            None => unknown_name("field", name, self.known.iter().map(|field| &*field.name)),
        }
    }

    /// Records that a step uses the rows with all of their fields.
    pub(crate) fn use_all_fields(&self) {
        for field in &self.known {
            field.nested.use_all_fields();
        }
        match &self.others {
            OtherFields::None => {}
            OtherFields::Any(usage) => usage.uses_whole_rows.set(true),
            OtherFields::CommonTo(schemas) => {
                for schema in schemas.iter() {
                    schema.use_all_fields();
                }
            }
        }
    }
}
