//! Predicts what a PostgreSQL column would do with a value: reject it with an error, *misread* it
//! (accept it but store something that the job does not mean), or round it.
//!
//! The sink runs these checks before a row goes into a checkpoint, without asking the server.
//!
//! "Type" means a column's SQL type here. A *job file*, which the errors mention, is a pipeline
//! written in YAML. Its `read` step has the option `dates`, which sets the order of day and month.

use tokio_postgres::types::Type;

use super::table::Column;
use super::time_text::{is_unambiguous, split_at_time};
use crate::exact_number::ExactNumber;
use crate::local_text::TIME_AS_DATE;

/// The amount that PostgreSQL adds to a type's length or precision to form the type's modifier.
const MODIFIER_OFFSET: i32 = 4;

/// The kinds of column that the checks distinguish.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ColumnType {
    Boolean,
    Integer {
        bits: u32,
    },
    Real,
    Double,
    /// `numeric`, with its limits if the column declares them.
    Numeric(Option<NumericLimits>),
    Money,
    Enum,
    /// Text, with the maximum number of characters if the column declares one.
    Text(Option<usize>),
    Date,
    Time {
        has_zone: bool,
    },
    Timestamp {
        has_zone: bool,
        /// The number of digits in the fraction of a second.
        decimals: usize,
    },
    /// A range or a multirange of integers.
    IntegerRange {
        bits: u32,
    },
    /// A range or a multirange of `numeric` values.
    NumericRange,
    /// A range or a multirange of dates.
    DateRange,
    /// A range or a multirange of timestamps.
    TimestampRange {
        has_zone: bool,
    },
    Uuid,
    Other,
}

/// The arguments of `numeric(precision, scale)`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct NumericLimits {
    /// The maximum number of digits.
    precision: usize,
    /// The number of those digits that follow the decimal point.
    scale: usize,
}

/// The reason why the server would store a different value from the one that the job means.
pub(super) struct Misreading {
    /// A phrase such as "has a time of day", which an error message puts after the value.
    pub(super) cause: &'static str,
    pub(super) remedy: &'static str,
}

impl From<(&'static str, &'static str)> for Misreading {
    fn from((cause, remedy): (&'static str, &'static str)) -> Self {
        Self { cause, remedy }
    }
}

impl ColumnType {
    /// Returns the type of a column. An array is `Other`.
    pub(super) fn of(column: &Column) -> Self {
        if column.is_array {
            Self::Other
        } else {
            Self::base_of(column)
        }
    }

    /// Returns the type of a column or, for an array, the type of its elements.
    pub(super) fn base_of(column: &Column) -> Self {
        let (oid, modifier) = column.base_type;
        // A type without a modifier has -1, which gives no size and a timestamp's default of six
        // decimals. A `numeric` has its precision in the size's upper 16 bits, and its scale below.
        let size = usize::try_from(modifier - MODIFIER_OFFSET).ok();
        let decimals = usize::try_from(modifier).unwrap_or(6);
        match Type::from_oid(oid).unwrap_or(Type::UNKNOWN) {
            Type::BOOL => Self::Boolean,
            Type::INT2 => Self::Integer { bits: 16 },
            Type::INT4 => Self::Integer { bits: 32 },
            Type::INT8 => Self::Integer { bits: 64 },
            Type::FLOAT4 => Self::Real,
            Type::FLOAT8 => Self::Double,
            Type::NUMERIC => {
                let limits = size.map(|size| NumericLimits {
                    precision: size >> 16,
                    scale: size & 0xffff,
                });
                Self::Numeric(limits.filter(|limits| limits.scale <= limits.precision))
            }
            Type::MONEY => Self::Money,
            Type::VARCHAR | Type::BPCHAR => Self::Text(size),
            Type::DATE => Self::Date,
            Type::TIME => Self::Time { has_zone: false },
            Type::TIMETZ => Self::Time { has_zone: true },
            Type::TIMESTAMP => Self::Timestamp {
                has_zone: false,
                decimals,
            },
            Type::TIMESTAMPTZ => Self::Timestamp {
                has_zone: true,
                decimals,
            },
            Type::INT4_RANGE | Type::INT4MULTI_RANGE => Self::IntegerRange { bits: 32 },
            Type::INT8_RANGE | Type::INT8MULTI_RANGE => Self::IntegerRange { bits: 64 },
            Type::NUM_RANGE | Type::NUMMULTI_RANGE => Self::NumericRange,
            Type::DATE_RANGE | Type::DATEMULTI_RANGE => Self::DateRange,
            Type::TS_RANGE | Type::TSMULTI_RANGE => Self::TimestampRange { has_zone: false },
            Type::TSTZ_RANGE | Type::TSTZMULTI_RANGE => Self::TimestampRange { has_zone: true },
            Type::UUID => Self::Uuid,
            _ if column.is_enum => Self::Enum,
            _ if column.is_text => Self::Text(None),
            _ => Self::Other,
        }
    }

    pub(super) fn is_number(self) -> bool {
        matches!(
            self,
            Self::Integer { .. } | Self::Real | Self::Double | Self::Numeric(_) | Self::Money
        )
    }

    /// Returns whether the type is a date or a timestamp.
    pub(super) fn has_date(self) -> bool {
        matches!(self, Self::Date | Self::Timestamp { .. })
    }

    /// Returns whether the type is a date, a time or a timestamp.
    pub(super) fn is_temporal(self) -> bool {
        self.has_date() || matches!(self, Self::Time { .. })
    }

    /// Returns the type of the bounds, for a range.
    pub(super) fn bound_type(self) -> Option<Self> {
        match self {
            Self::IntegerRange { bits } => Some(Self::Integer { bits }),
            Self::NumericRange => Some(Self::Numeric(None)),
            Self::DateRange => Some(Self::Date),
            Self::TimestampRange { has_zone } => Some(Self::Timestamp {
                has_zone,
                decimals: 6,
            }),
            _ => None,
        }
    }

    /// Returns the reason if the server is sure to reject the value. The reason is a phrase such as
    /// "is not a whole number", which an error message puts after the column's name.
    pub(super) fn rejection(self, text: &str) -> Option<String> {
        match self {
            Self::Integer { bits } => match text.trim().parse::<i128>() {
                // A number fits if all bits from the column's sign bit upwards are equal.
                Ok(number) if !matches!(number >> (bits - 1), 0 | -1) => {
                    Some(format!("is out of range for an integer of {bits} bits"))
                }
                Err(_)
                    if text.contains('.')
                        || !text.contains(|letter: char| letter.is_ascii_digit()) =>
                {
                    Some("is not a whole number".into())
                }
                _ => None,
            },
            Self::Numeric(Some(NumericLimits { precision, scale })) => {
                let is_too_large =
                    ExactNumber::parse(text)?.digits_before_point() > precision - scale;
                is_too_large.then(|| format!("is too large for numeric({precision}, {scale})"))
            }
            Self::Text(Some(max_length))
                if text.len() > max_length
                    && text.trim_end_matches(' ').chars().count() > max_length =>
            {
                Some(format!(
                    "is too long for a column of {max_length} characters"
                ))
            }
            _ => None,
        }
    }

    /// Returns the reason if the server could accept a date or a time and store a different one.
    pub(super) fn misreading(self, text: &str) -> Option<Misreading> {
        match self {
            Self::Date
                if has_zone_other_than_utc(text)
                    || (text.ends_with('Z') && has_time_of_day(text)) =>
            {
                // `TIME_AS_DATE` is the cause and the remedy for an instant in a column of dates.
                Some(TIME_AS_DATE.into())
            }
            Self::Date if has_time_of_day(text) => Some(Misreading {
                cause: "has a time of day, and the column holds dates",
                ..TIME_AS_DATE.into()
            }),
            Self::Timestamp {
                has_zone: false, ..
            }
            | Self::Time { has_zone: false }
                if has_zone_other_than_utc(text) && !self.has_unknown_spelling(text) =>
            {
                Some(Misreading {
                    cause: "has a time zone or an offset, which the column would drop",
                    remedy: "use a column with a time zone, such as `timestamptz`, or convert the \
                             value to UTC, with `timestamp(…)` in a job file",
                })
            }
            Self::Date | Self::Timestamp { .. } if has_ambiguous_date(text) => Some(Misreading {
                cause: "does not say whether the day or the month comes first",
                remedy: "write dates with the year first; in a job file, state `dates` on the \
                         `read`",
            }),
            _ => None,
        }
    }

    /// Returns whether a date or a time is malformed or is written in a format (a *spelling*) that
    /// the server might misread.
    pub(super) fn has_unknown_spelling(self, text: &str) -> bool {
        self.is_temporal() && !is_unambiguous(text, self.has_date())
    }

    /// Returns whether the column would round or normalize an upsert's key (the value that
    /// identifies the row to update), so that the key could become equal to a different key.
    pub(super) fn alters_key(self, text: &str) -> bool {
        match self {
            Self::Boolean => !matches!(text, "true" | "false"),
            Self::Integer { .. } => is_padded(text) || text == "-0" || text.parse::<i64>().is_err(),
            _ if self.is_number() && is_padded(text) => true,
            Self::Numeric(Some(limits)) => {
                ExactNumber::parse(text).is_some_and(|it| it.digits_after_point() > limits.scale)
            }
            Self::Real => {
                let stored = text
                    .parse::<f32>()
                    .ok()
                    .and_then(|stored| stored.to_string().parse::<f64>().ok());
                stored != text.parse::<f64>().ok()
            }
            Self::Text(Some(max_length)) => text.chars().count() > max_length,
            // The column would drop the date.
            Self::Time { .. } => text.contains('T'),
            Self::Timestamp { has_zone, decimals } => {
                let drops_offset = !has_zone && has_offset(text);
                drops_offset || second_decimals(text) > decimals
            }
            Self::Uuid => {
                text.len() != 36 || text.contains(|letter: char| letter.is_ascii_uppercase())
            }
            _ => false,
        }
    }

    /// Returns whether the text of an upsert's key is known to be the one standard (*canonical*)
    /// way to write its value. Two different canonical keys are never equal in the column.
    pub(super) fn is_canonical(self, column: &Column, text: &str) -> bool {
        match self {
            Self::Boolean | Self::Integer { .. } => !self.alters_key(text),
            // `compares_bytewise` is false where different texts can be equal, as in `citext`.
            Self::Text(_) | Self::Enum => column.compares_bytewise && !text.ends_with(' '),
            Self::Timestamp { .. } => {
                text.ends_with("infinity")
                    || (text.len() == "2026-01-01T00:00:00Z".len() && text.ends_with('Z'))
            }
            _ => false,
        }
    }
}

/// Returns whether a number starts with a plus sign, a space or a needless zero.
fn is_padded(number: &str) -> bool {
    matches!(
        number.trim_start_matches('-').as_bytes(),
        [b'+' | b' ', ..] | [b'0', b'0'..=b'9', ..]
    )
}

/// Returns whether a timestamp has a numeric offset, even a zero one.
fn has_offset(text: &str) -> bool {
    text.split_once(':')
        .is_some_and(|(_, rest)| rest.contains(['+', '-']))
}

/// Returns the number of digits in a timestamp's fraction of a second, without trailing zeros.
fn second_decimals(text: &str) -> usize {
    let fraction = text.rsplit_once('.').map_or("", |(_, fraction)| fraction);
    let digits = fraction
        .split(|letter: char| !letter.is_ascii_digit())
        .next()
        .unwrap_or_default();
    digits.trim_end_matches('0').len()
}

/// Returns whether a text has a time other than midnight.
fn has_time_of_day(text: &str) -> bool {
    split_at_time(text).is_some_and(|(time, _)| time.contains(|digit| matches!(digit, '1'..='9')))
}

/// Returns whether a time is followed by an offset or the name of a zone, other than UTC.
fn has_zone_other_than_utc(text: &str) -> bool {
    let Some((_, suffix)) = split_at_time(text) else {
        return false;
    };
    suffix.split_whitespace().any(|word| {
        let is_year = word.bytes().all(|letter| letter.is_ascii_digit());
        let name = word.trim_end_matches(['+', '-', '0', ':']);
        let is_harmless = ["", "Z", "UTC", "GMT", "AM", "PM", "AD", "BC"]
            .iter()
            .any(|harmless| name.eq_ignore_ascii_case(harmless));
        !is_year && !is_harmless
    })
}

/// Returns whether a text starts with a date such as 03/04/2013, which the server would read
/// according to its own `DateStyle`.
fn has_ambiguous_date(text: &str) -> bool {
    let date = text
        .trim_start()
        .split([' ', 'T'])
        .next()
        .unwrap_or_default();
    let mut parts = date
        .split(['/', '.', '-'])
        .map(|part| part.parse::<u16>().ok());
    match (parts.next(), parts.next(), parts.next()) {
        (Some(Some(first @ 1..=12)), Some(Some(second @ 1..=12)), Some(Some(_))) => {
            // A first part such as `0003` is a year.
            first != second && !date.starts_with("00")
        }
        _ => false,
    }
}
