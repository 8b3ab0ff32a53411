//! The values that are sent, and the rules for comparing them.

use std::collections::BTreeMap;

use panewise::time::Timestamp;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

/// The text of each of a row's columns, or `None` for null. A nested value is JSON text.
pub type Row = BTreeMap<String, Option<String>>;

/// The number of random values of each kind.
const RANDOM_VALUES: usize = 6;

/// A type of value. A row has a column for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Boolean,
    Integer,
    Decimal,
    Float,
    Text,
    Date,
    TimeOfDay,
    Instant,
    LocalDateTime,
    Uuid,
    Bytes,
    List,
    Map,
    Struct,
}

impl Kind {
    pub const ALL: [Self; 14] = [
        Self::Boolean,
        Self::Integer,
        Self::Decimal,
        Self::Float,
        Self::Text,
        Self::Date,
        Self::TimeOfDay,
        Self::Instant,
        Self::LocalDateTime,
        Self::Uuid,
        Self::Bytes,
        Self::List,
        Self::Map,
        Self::Struct,
    ];

    pub fn column(self) -> String {
        format!("{self:?}_value").to_lowercase()
    }

    pub fn is_nested(self) -> bool {
        matches!(self, Self::List | Self::Map | Self::Struct)
    }

    fn extremes(self) -> &'static [&'static str] {
        match self {
            Self::Boolean => &["true", "false"],
            Self::Integer => &["0", "-9223372036854775808", "9223372036854775807"],
            Self::Decimal => &[
                "0",
                "0.10",
                "-0.000000000001",
                "18446744073709551616",
                "1234567890123456.123456789012",
                "-99999999999999999999999999999999999999.999999999999",
                "0.0000000000000000000000000000000000000001234567890123456789",
            ],
            Self::Float => &[
                "0",
                "5e-324",
                "-1.7976931348623157e308",
                "NaN",
                "inf",
                "-inf",
            ],
            Self::Text => &[
                "", " ", "NULL", "\\N", "007", "1.50", "\\x41", "{a,b}", "a\0b",
            ],
            Self::Date => &["0001-01-01", "1969-12-31", "9999-12-31"],
            Self::TimeOfDay => &["00:00:00", "23:59:59.999999"],
            Self::Instant => &["0001-01-01T00:00:00Z", "9999-12-31T23:59:59.999999Z"],
            Self::LocalDateTime => &["0001-01-01T00:00:00", "9999-12-31T23:59:59.999999"],
            Self::Uuid => &["00000000-0000-0000-0000-000000000000"],
            Self::Bytes => &["\\x", "\\x00ff", "\\x5c783431"],
            Self::List => &["[]", r#"[null,"","NULL","{a,b}"]"#],
            Self::Map => &["{}", r#"{"":-9223372036854775808}"#],
            Self::Struct => &[r#"{"a":null,"b":null}"#],
        }
    }

    fn random(self, random: &mut StdRng) -> String {
        let letters = [
            'a', 'é', '𝄞', ' ', ',', '"', '\'', '\\', '\t', '\n', '{', '}',
        ];
        let text: String = (0..6)
            .map(|_| letters[random.random_range(0..12)])
            .collect();
        let integer = random.random::<i64>() >> random.random_range(0..64);
        let micros = random.random_range(-5_000_000_000_000_000..5_000_000_000_000_000);
        let instant = Timestamp::from_micros(micros).to_string();
        let bytes = hex::encode(random.random::<[u8; 16]>());
        match self {
            Self::Boolean => (integer > 0).to_string(),
            Self::Integer => integer.to_string(),
            Self::Decimal => format!("{integer}.{:04}", random.random_range(0..10_000)),
            Self::Float => format!("{:e}", f64::from_bits(random.random())),
            Self::Text => text,
            Self::Date => instant[..10].into(),
            Self::TimeOfDay => instant[11..].replace('Z', ""),
            Self::Instant => instant,
            Self::LocalDateTime => instant.replace('Z', ""),
            Self::Uuid => [0..8, 8..12, 12..16, 16..20, 20..32]
                .map(|part| &bytes[part])
                .join("-"),
            Self::Bytes => format!("\\x{bytes}"),
            Self::List => json!([text, null, integer.to_string()]).to_string(),
            Self::Map => json!({text: integer, "k": 1}).to_string(),
            Self::Struct => json!({"a": integer, "b": text}).to_string(),
        }
    }

    /// Returns the one text that all spellings of a value share, or `None` if it is not a value.
    fn canonical(self, text: &str) -> Option<String> {
        let time = |text: &str| Some(text.parse::<Timestamp>().ok()?.to_string());
        match self {
            Self::Decimal => {
                let (mantissa, exponent) = text.split_once('e').unwrap_or((text, "0"));
                let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
                let digits = [whole.trim_start_matches('-'), fraction].concat();
                let zeros = digits.len() - digits.trim_end_matches('0').len();
                let exponent = exponent.parse::<i64>().ok()? + zeros as i64 - fraction.len() as i64;
                Some(match digits.trim_matches('0') {
                    "" => "0".into(),
                    digits => format!("{} {digits} {exponent}", text.starts_with('-')),
                })
            }
            Self::Float => Some(text.parse::<f64>().ok()?.to_string()),
            Self::TimeOfDay => time(&format!("1970-01-01T{text}Z")),
            Self::Instant => time(text),
            Self::LocalDateTime => time(&format!("{text}Z")),
            _ if self.is_nested() => {
                let mut value: Value = serde_json::from_str(text).ok()?;
                value.sort_all_objects();
                Some(value.to_string())
            }
            _ => Some(text.into()),
        }
    }
}

/// A row with one value. Its other columns are null.
#[derive(Debug)]
pub struct Case {
    pub id: usize,
    pub kind: Kind,
    pub text: String,
}

impl Case {
    /// Returns the text in the column for a kind.
    pub fn value(&self, kind: Kind) -> Option<&str> {
        (kind == self.kind).then_some(&self.text)
    }

    pub fn digit_count(&self) -> usize {
        self.text.bytes().filter(u8::is_ascii_digit).count()
    }

    /// Returns whether a row has this value, and null in its other columns.
    pub fn matches(&self, row: &Row, is_empty_null: bool) -> bool {
        Kind::ALL.into_iter().all(|kind| {
            let arrived = row.get(&kind.column()).and_then(Option::as_deref);
            let [sent, arrived] = [self.value(kind), arrived].map(|text| {
                let text = text.filter(|text| !(is_empty_null && text.is_empty()));
                text.map(|text| kind.canonical(text))
            });
            sent == arrived && sent != Some(None)
        })
    }
}

/// Returns the extreme values of each kind, and some random ones.
pub fn cases(seed: u64) -> Vec<Case> {
    let mut random = StdRng::seed_from_u64(seed);
    let mut cases = Vec::new();
    for kind in Kind::ALL {
        let extremes = kind.extremes().iter().map(|&text| text.into());
        for text in extremes.chain((0..RANDOM_VALUES).map(|_| kind.random(&mut random))) {
            let id = cases.len();
            cases.push(Case { id, kind, text });
        }
    }
    cases
}
