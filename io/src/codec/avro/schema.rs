//! Parses an Avro schema.
//!
//! `apache_avro` rejects valid defaults of logical types, and forgets the name and the size of a
//! `fixed` that has a logical type. So the attributes `default` and `logicalType` are renamed
//! before that crate sees them, and are interpreted here. The crate also panics at a name that is
//! not valid, so names are checked first.

use std::collections::HashMap;

use apache_avro::Schema;
use apache_avro::schema::{FixedSchema, Name, RecordField, ResolvedSchema};
use serde_json::{Map, Value as Json};

use super::write::default_value;

/// The attribute that holds a field's default.
const DEFAULT: &str = "panewise.default";
/// The attribute that holds the logical type of a `fixed`.
const LOGICAL_TYPE: &str = "panewise.logicalType";

/// The largest scale of a decimal that is read, which bounds the length of its text.
const MAX_SCALE: usize = 100_000;

/// A schema, with an index of the named types that it defines.
#[derive(Debug)]
pub(super) struct ParsedSchema {
    pub(super) root: Schema,
    named: HashMap<Name, Schema>,
    /// The reason why a decimal in the schema is not valid, if any. A reader ignores such a logical
    /// type, as Avro's specification requires.
    decimal_fault: Option<String>,
}

/// The limits of a decimal: its number of digits, and how many of them follow the point.
#[derive(Clone, Copy)]
pub(super) struct DecimalType {
    pub(super) precision: usize,
    pub(super) scale: usize,
}

impl DecimalType {
    /// Returns the limits that a schema's attributes give, if they are valid.
    fn from_attributes(precision: Option<&Json>, scale: Option<&Json>) -> Option<Self> {
        let precision = usize::try_from(precision?.as_u64()?).ok()?;
        let scale = usize::try_from(scale.map_or(Some(0), Json::as_u64)?).ok()?;
        Self::new(precision, scale)
    }

    fn new(precision: usize, scale: usize) -> Option<Self> {
        (precision > 0 && scale <= precision.min(MAX_SCALE)).then_some(Self { precision, scale })
    }

    /// Returns the limits if a schema is a decimal, in `bytes` or in a `fixed`.
    pub(super) fn of(schema: &Schema) -> Option<Self> {
        match schema {
            Schema::Decimal(decimal) => Self::new(decimal.precision, decimal.scale),
            Schema::Fixed(fixed) if logical_type(fixed) == Some("decimal") => {
                let attributes = &fixed.attributes;
                Self::from_attributes(attributes.get("precision"), attributes.get("scale"))
            }
            _ => None,
        }
    }
}

fn logical_type(fixed: &FixedSchema) -> Option<&str> {
    fixed.attributes.get(LOGICAL_TYPE)?.as_str()
}

/// Returns whether a schema is a UUID, in a `string` or in a `fixed`.
pub(super) fn is_uuid(schema: &Schema) -> bool {
    match schema {
        Schema::Fixed(fixed) => fixed.size == 16 && logical_type(fixed) == Some("uuid"),
        _ => matches!(schema, Schema::Uuid),
    }
}

/// Returns a field's default, as the JSON that the schema has for it.
pub(super) fn field_default(field: &RecordField) -> Option<&Json> {
    field.custom_attributes.get(DEFAULT)
}

/// Returns the name of a named type without its namespace, or else the name of the kind of type.
pub(super) fn type_name(schema: &Schema) -> &str {
    match schema {
        Schema::Null => "null",
        Schema::Boolean => "boolean",
        Schema::Int => "int",
        Schema::Long => "long",
        Schema::Float => "float",
        Schema::Double => "double",
        Schema::Bytes => "bytes",
        Schema::String => "string",
        Schema::Array(_) => "array",
        Schema::Map(_) => "map",
        Schema::Union(_) => "union",
        Schema::Decimal(_) => "decimal",
        Schema::BigDecimal => "big-decimal",
        Schema::Uuid => "uuid",
        Schema::Date => "date",
        Schema::TimeMillis => "time-millis",
        Schema::TimeMicros => "time-micros",
        Schema::TimestampMillis => "timestamp-millis",
        Schema::TimestampMicros => "timestamp-micros",
        Schema::TimestampNanos => "timestamp-nanos",
        Schema::LocalTimestampMillis => "local-timestamp-millis",
        Schema::LocalTimestampMicros => "local-timestamp-micros",
        Schema::LocalTimestampNanos => "local-timestamp-nanos",
        Schema::Duration => "duration",
        _ => schema.name().map_or("", |name| &name.name),
    }
}

/// Returns whether the variant of a Rust enum is named after an Avro type, whatever the letter case
/// and the punctuation of the two names.
pub(super) fn is_named_after(variant: &str, schema: &Schema) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        let letters = name.bytes().filter(u8::is_ascii_alphanumeric);
        letters.map(|letter| letter.to_ascii_lowercase())
    }
    letters(variant).eq(letters(type_name(schema)))
        || schema.name().is_some_and(|it| it.fullname(None) == variant)
}

impl ParsedSchema {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let mut json: Json = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let mut decimal_fault = None;
        prepare(&mut json, &mut decimal_fault)?;
        let root = Schema::parse(&json).map_err(|error| error.to_string())?;
        let resolved = ResolvedSchema::try_from(&root).map_err(|error| error.to_string())?;
        let named = resolved.get_names().iter();
        let named = named.map(|(name, &schema)| (name.clone(), schema.clone()));
        Ok(Self {
            named: named.collect(),
            root,
            decimal_fault,
        })
    }

    /// Parses a schema, and also checks the parts that only a writer uses.
    pub(super) fn parse_for_writing(text: &str) -> Result<Self, String> {
        let parsed = Self::parse(text)?;
        if let Some(fault) = parsed.decimal_fault {
            return Err(fault);
        }
        for schema in parsed.named.values() {
            let Schema::Record(record) = schema else {
                continue;
            };
            for field in &record.fields {
                if let Some(default) = field_default(field) {
                    default_value(&parsed, &field.schema, default, 0).map_err(|error| {
                        format!("the default of `{}` does not fit: {error}", field.name)
                    })?;
                }
            }
        }
        Ok(parsed)
    }

    /// Returns the type that a schema refers to by name, or else the schema itself.
    pub(super) fn resolve<'a>(&'a self, schema: &'a Schema) -> &'a Schema {
        match schema {
            Schema::Ref { name } => self.named.get(name).unwrap_or(schema),
            _ => schema,
        }
    }
}

/// Checks the names throughout a schema, and renames the defaults of fields and the logical types
/// of `fixed` types.
fn prepare(schema: &mut Json, decimal_fault: &mut Option<String>) -> Result<(), String> {
    let attributes = match schema {
        Json::Object(attributes) => attributes,
        Json::Array(schemas) => {
            return schemas
                .iter_mut()
                .try_for_each(|schema| prepare(schema, decimal_fault));
        }
        _ => return Ok(()),
    };
    if let Some(Json::String(name)) = attributes.get("name") {
        Name::new(name).map_err(|_| format!("`{name}` is not a valid name"))?;
    }
    // An alias matters only in a reader's schema, and this codec decodes each record with the
    // schema that the record was written with.
    attributes.remove("aliases");
    let has = |name: &str, value: &str| attributes.get(name).is_some_and(|it| it == value);
    if has("logicalType", "decimal")
        && DecimalType::from_attributes(attributes.get("precision"), attributes.get("scale"))
            .is_none()
    {
        *decimal_fault = Some("a decimal needs a `precision` that is at least its `scale`".into());
    }
    if has("type", "fixed") {
        rename(attributes, "logicalType", LOGICAL_TYPE);
    }
    if let Some(Json::Array(fields)) = attributes.get_mut("fields") {
        for field in fields.iter_mut().filter_map(Json::as_object_mut) {
            rename(field, "default", DEFAULT);
        }
    }
    for name in ["type", "fields", "items", "values"] {
        if let Some(nested) = attributes.get_mut(name) {
            prepare(nested, decimal_fault)?;
        }
    }
    Ok(())
}

fn rename(attributes: &mut Map<String, Json>, old: &str, new: &str) {
    if let Some(value) = attributes.remove(old) {
        attributes.insert(new.into(), value);
    }
}
