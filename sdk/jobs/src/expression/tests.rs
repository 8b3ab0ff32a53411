//! Checks that evaluating an expression a column at a time gives the same values as evaluating it
//! for each row.
//!
//! An *expression* is a formula over a row's fields, such as `price * count`, in a job file (a
//! pipeline written in YAML).

use std::sync::Arc;

use arrow_array::{
    ArrayRef, BinaryViewArray, Date32Array, Decimal128Array, Float64Array, Int32Array, Int64Array,
    StringViewArray, TimestampMillisecondArray,
};
use arrow_schema::Field;
use panewise::io::Locale;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::Expression;
use crate::table::{Column, RowBatch, Selection};
use crate::value::{Value, zone_locale};

const ROWS: usize = 4;
const NUMBERS: &[&str] = &[
    "0",
    "0.00",
    "1",
    "-1",
    "1.5",
    "1.50",
    "-2.25",
    "007",
    "100.0",
    "1777636800",
    "999999999999999999",
    "0.000000000001",
    "-0.0",
    "1,5",
    "",
];
const TIMES: &[&str] = &[
    "2026-05-01",
    "2026-05-01 12:00:00",
    "2026-05-01T12:00:00Z",
    "2026-05-01T10:00:00.5Z",
    "1 May 2026",
    "2026-05-01T12:00:00.0000009Z",
    "",
];
const WORDS: &[&str] = &[
    "paid",
    "a text of over twelve bytes",
    "true",
    "no",
    "1e3",
    " 1",
    "03/04/2013",
    "1.5",
    "",
];
const JSON: &[&str] = &[
    "null",
    "0",
    "1",
    "1.50",
    "2.0",
    "-3.25",
    "0.1234567890123456789",
    "1e3",
    "1e-300",
    "\"1.5\"",
    "true",
];
const FLOATS: &[f64] = &[
    0.0,
    -0.0,
    1.0,
    1.5,
    0.1,
    -2.25,
    0.30000000000000004,
    1e-7,
    1e15,
    1e21,
    1e-300,
    f64::NAN,
    f64::INFINITY,
];
const INTEGERS: &[i64] = &[0, 1, -1, 7, 20_130_131, 1_777_636_800, i64::MAX, i64::MIN];
const LITERALS: &[&str] = &[
    "0",
    "1",
    "1.5",
    "7",
    "null",
    "''",
    "'paid'",
    "'1.5'",
    "dyn('1.5')",
    "'2026-05-01'",
    "'2026-05-01 12:00'",
    "timestamp('2026-05-01')",
    "'a text of over twelve bytes'",
    "true",
];

/// Returns a value for each row, some of which are null.
fn pick<T: Copy>(random: &mut SmallRng, choices: &[T]) -> Vec<Option<T>> {
    (0..ROWS)
        .map(|_| {
            choices
                .choose(random)
                .copied()
                .filter(|_| random.random_ratio(7, 8))
        })
        .collect()
}

/// Returns a column of a random type and locale (decimal separator, date order and time zone).
fn random_column(random: &mut SmallRng) -> Column {
    let locale = *[
        Locale::default(),
        Locale::default(),
        zone_locale("Europe/Berlin".parse().ok()),
        Locale {
            decimal_comma: true,
            ..Locale::default()
        },
    ]
    .choose(random)
    .unwrap();
    let array: ArrayRef = match random.random_range(0..13) {
        0..3 => Arc::new(StringViewArray::from(pick(random, NUMBERS))),
        3 => Arc::new(StringViewArray::from(pick(random, TIMES))),
        4 => Arc::new(StringViewArray::from(pick(random, WORDS))),
        5 => Arc::new(Float64Array::from(pick(random, FLOATS))),
        6 => Arc::new(Int64Array::from(pick(random, INTEGERS))),
        7 => Arc::new(Int32Array::from(pick(random, &[0, 1, -7]))),
        8 => Arc::new(
            Decimal128Array::from(pick(random, &[0, 150, -225, i128::from(u64::MAX)]))
                .with_precision_and_scale(38, 2)
                .unwrap(),
        ),
        9 => Arc::new(Date32Array::from(pick(random, &[0, 20_574]))),
        10 => {
            let zone = random.random_bool(0.5).then_some("UTC");
            Arc::new(
                TimestampMillisecondArray::from(pick(random, &[0, 1_777_636_800_000]))
                    .with_timezone_opt(zone),
            )
        }
        11 => return Column::Json(BinaryViewArray::from_iter(pick(random, JSON)), locale),
        _ => {
            return Column::Values(
                (0..ROWS)
                    .map(|row| random_column(random).value(row))
                    .collect(),
            );
        }
    };
    Column::from_arrow(
        &Field::new("", array.data_type().clone(), true).into(),
        &array,
        locale,
    )
}

fn random_expression(random: &mut SmallRng, depth: usize) -> String {
    if depth == 0 {
        let choices = if random.random_ratio(2, 3) {
            &["a", "b"]
        } else {
            LITERALS
        };
        return (*choices.choose(random).unwrap()).into();
    }
    let forms = [
        "X == Y",
        "X != Y",
        "X < Y",
        "X >= Y",
        "X + Y",
        "X - Y",
        "X * Y",
        "X / Y",
        "X && Y",
        "X || Y",
        "!X",
        "X ? Y : 0",
        "X in [Y, 'paid']",
        "X in [1, 1.5]",
        "coalesce(X, Y)",
        "decimal(X)",
        "isNumber(X)",
        "timestamp(X)",
        "timestamp_ms(X)",
        "X.contains('.')",
        "X.startsWith('1')",
        "X.matches('^[0-9]*$')",
        "string(X) < Y",
    ];
    let form = forms.choose(random).unwrap();
    let mut operand = || {
        let depth = random.random_range(0..depth);
        format!("({})", random_expression(random, depth))
    };
    form.replace('X', &operand()).replace('Y', &operand())
}

#[test]
fn a_column_has_the_values_that_its_rows_have() {
    let mut compared = 0;
    for seed in 0..600 {
        let mut random = SmallRng::seed_from_u64(seed);
        let text = random_expression(&mut random, 1 + seed as usize % 2);
        let expression = Expression::parse(&text, &text).unwrap();
        for _ in 0..100 {
            let columns = ["a", "b"].map(|name| (name.into(), random_column(&mut random)));
            let batch = RowBatch {
                len: ROWS,
                columns: columns.into(),
                ..RowBatch::default()
            };
            // Select a random subset of the rows, which is never empty.
            let rows = Selection::listed(
                &batch,
                (0..ROWS as u32)
                    .filter(|&row| row == 1 || random.random_bool(0.5))
                    .collect(),
            );
            // Column-wise evaluation gives up if any row has an error, and there is nothing to
            // compare.
            let Some(column) = expression.try_column(&rows) else {
                continue;
            };
            for row in 0..rows.len() {
                let expected = expression
                    .evaluate_as(rows.row(row), Ok)
                    .map_err(|error| error.to_string());
                // Values are compared in their serde form, which also shows a number's count of
                // decimals, and the locale (decimal separator, date order and time zone) of text.
                let stored = |value: Value| serde_json::to_string(&value).unwrap();
                assert_eq!(
                    Ok(stored(column.value(row))),
                    expected.map(stored),
                    "seed {seed}: {text} for {:?} {:?}",
                    rows.row(row).to_row(),
                    serde_json::to_string(&rows.row(row).to_row())
                );
                compared += 1;
            }
        }
    }
    assert!(compared > 20_000, "{compared}");
}
