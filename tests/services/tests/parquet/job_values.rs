//! The types and values that the steps of a job file write to Parquet.

use crate::assert_contains;
use crate::job_files::{READ, folder_with, parquet_of, partitioned, run, types_and_rows};

#[test]
fn maps_doubles_and_nulls_keep_their_types_through_a_join() {
    let folder = parquet_of(
        "FROM (VALUES (1, MAP {3: 1, 4: NULL}, 0.5::DOUBLE, ' a'), (2, MAP {5: 2}, 1.5, NULL)) t(id, m, x, s)",
    );
    let steps = [
        "{read: {type: parquet, path: in.parquet}, name: other}",
        READ,
        "join: {with: other, on: id, rule: tables}",
        "final_values",
        "select: {x: x * 2, m: other.m, s: trim(s)}",
    ];
    assert_eq!(
        types_and_rows(&folder, &steps),
        [
            "DOUBLE | MAP(INTEGER, INTEGER) | VARCHAR",
            "1.0 | {3=1, 4=NULL} | a",
            "3.0 | {5=2} | None"
        ]
    );
}

#[test]
fn a_long_number_after_the_sampled_rows_keeps_its_digits_in_an_aggregate() {
    let content = "{\"v\":1.5}\n".repeat(30_000) + "{\"v\":12345678901234567.89}\n";
    let steps = [
        "read: {type: jsonl, path: in.jsonl}",
        "combine: {fields: {top: {max: v}, total: {sum: v}}}",
    ];
    assert_eq!(
        types_and_rows(&folder_with("in.jsonl", &content), &steps)[1],
        "12345678901234567.89 | 12345678901279567.89"
    );
}

#[test]
fn a_folder_refuses_an_aggregate_whose_whole_part_a_double_cannot_hold() {
    let usual = "{\"k\":\"a\",\"v\":1.5}\n".repeat(10_001);
    let total_after = |last: &str| {
        let content = format!("{usual}{{\"k\":\"a\",\"v\":{last}}}\n");
        let steps = [
            "read: {type: jsonl, path: in.jsonl}",
            "combine: {by: k, fields: {v: {sum: v}}}",
        ];
        partitioned(&folder_with("in.jsonl", &content), &steps)
    };
    assert_contains(
        total_after("12345678901234567.89").unwrap_err(),
        "would be rounded",
    );
    assert_eq!(
        total_after("0.30000000000000004").unwrap()[1],
        "15001.8 | a"
    );
}

#[test]
fn what_is_computed_from_a_double_column_is_a_double() {
    let folder = parquet_of("SELECT 'a' AS k, unnest([0.1::DOUBLE + 0.2::DOUBLE, 1e20]) AS x");
    let steps = [
        READ,
        "combine: {by: k, fields: {low: {min: x}, total: {sum: x + 1}}}",
    ];
    assert_eq!(
        types_and_rows(&folder, &steps),
        [
            "VARCHAR | DOUBLE | DOUBLE",
            "a | 0.30000000000000004 | 1e+20"
        ]
    );
    assert_eq!(
        partitioned(&folder, &steps).unwrap()[1],
        "0.30000000000000004 | 1e+20 | a"
    );
}

#[test]
fn values_keep_their_types_through_explode() {
    let folder = parquet_of(
        r#"SELECT 'a' AS k, [1] AS l, 1073741824::FLOAT AS f, '{"a":1}'::JSON AS j, NULL::DATE AS d,
           TIME '24:00:00' AS t, INTERVAL '14 months 3 days 90.5 seconds' AS long, INTERVAL '2 days 3 hours' AS short"#,
    );
    let columns =
        "f::BIGINT, typeof(f), j, typeof(j), typeof(d), t::VARCHAR, long::VARCHAR, short::VARCHAR";
    for steps in [&[READ][..], &[READ, "explode: {v: l}"]] {
        assert_eq!(
            run(&folder, steps, &format!("SELECT {columns} FROM t")).unwrap(),
            r#"1073741824 | FLOAT | {"a":1} | JSON | DATE | 24:00:00 | 1 year 2 months 3 days 00:01:30.5 | 2 days 03:00:00"#
        );
    }
    let steps = [
        READ,
        "combine: {by: [k, long], fields: {most: {max: short}}}",
    ];
    assert_eq!(
        partitioned(&folder, &steps).unwrap()[0],
        "INTERVAL | INTERVAL | VARCHAR"
    );
}

#[test]
fn a_literal_is_compared_as_a_time_of_day_a_uuid_or_a_duration() {
    let folder = parquet_of(
        "SELECT TIME '09:30:00' AS t, 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::UUID AS id, INTERVAL 1 DAY AS span",
    );
    for filter in [
        r#"t == "9:30""#,
        r#"t > "9:00:00" && t < "09:30:00.5" && t <= "09:30""#,
        r#"id == "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11""#,
        r#"span == duration("24h")"#,
    ] {
        let steps = [READ, &format!("filter: '{filter}'")];
        assert_eq!(
            run(&folder, &steps, "SELECT count(*) FROM t").unwrap(),
            "1",
            "{filter}"
        );
    }
}

#[test]
fn quotients_of_any_size_are_doubles_and_a_stored_decimal_is_never_rounded() {
    let folder = parquet_of(
        "SELECT 'a' AS k, unnest([1, 30000000000]) AS n, 0.12345678901234567891 AS exact",
    );
    assert_eq!(
        types_and_rows(&folder, &[READ, "select: {q: n / 3}"]),
        ["DOUBLE", "0.3333333333333333", "10000000000.0"]
    );
    let steps = [READ, r#"select: {k, v: "n == 1 ? exact : n / 2"}"#];
    assert_eq!(
        partitioned(&folder, &steps).unwrap()[1..],
        [
            "0.12345678901234567891 | a",
            "15000000000.00000000000000000000 | a"
        ]
    );
}

#[test]
fn an_empty_partition_key_differs_from_null() {
    let folder = parquet_of("FROM (VALUES (1, ''), (2, NULL)) t(v, k)");
    assert_eq!(
        partitioned(&folder, &[READ]).unwrap()[1..],
        ["1 | ", "2 | None"]
    );
}

#[test]
fn a_spreadsheets_count_of_days_is_not_taken_for_seconds() {
    let folder = folder_with("in.csv", "at\n46155.4375\n");
    let time = |expression: &str| {
        let steps = [
            "read: {type: csv, path: in.csv}",
            &format!("select: {{at: '{expression}'}}"),
        ];
        run(&folder, &steps, "SELECT COLUMNS(*)::VARCHAR FROM t")
    };
    assert_contains(time("timestamp(at)").unwrap_err(), "count of days");
    assert_eq!(
        time("timestamp_ms(round((at - 25569) * 86400000))").unwrap(),
        "2026-05-13 10:30:00+00"
    );
    assert_eq!(
        time("timestamp(decimal(at))").unwrap(),
        "1970-01-01 12:49:15.4375+00"
    );
}

#[test]
fn json_strings_floats_and_decimals_pass_through_a_condition_unchanged() {
    let folder = parquet_of(
        r#"SELECT 'a' AS k, n, '"12"'::JSON AS j, 1073741824::FLOAT AS f, '1.123456789012345678' AS d
           FROM range(1, 3) t(n)"#,
    );
    let select = r#"select: {k, j: "n > 0 ? j : null", f: "n > 0 ? f : null", d: "n > 0 ? decimal(d) : n / 3"}"#;
    let query = "SELECT DISTINCT j, f::BIGINT, typeof(f), d::VARCHAR FROM t";
    assert_eq!(
        run(&folder, &[READ, select], query).unwrap(),
        r#""12" | 1073741824 | FLOAT | 1.123456789012345678"#
    );
    assert_contains(
        partitioned(&folder, &[READ, select]).unwrap()[1].clone(),
        r#""12" | "#,
    );
}

#[test]
fn json_intervals_and_zoned_times_pass_through_every_step_as_they_were_stored() {
    let folder = parquet_of(
        r#"SELECT 'a' AS k, [1] AS l, 'null'::JSON AS none, '{"a": 2.50}'::JSON AS doc,
           INTERVAL 36 HOURS AS span, TIMETZ '10:00:00+00' AS t, [doc] AS docs,
           {doc: '[1.0 ]'::JSON, docs: [doc]} AS s"#,
    );
    let other = "{name: o, read: {type: parquet, path: in.parquet}}";
    let latest = "join: {with: o, on: [k], rule: latest}";
    let tables = "join: {with: o, on: [k], rule: tables}";
    let from_right =
        "select: {none: o.none, doc: o.doc, span: o.span, t: o.t, s: o.s, docs: o.docs}";
    let uses = r#"filter: 'doc.a == 2.5 && none == null && span == duration("36h")'"#;
    for steps in [
        &[READ][..],
        &[READ, "explode: {v: l}", uses],
        &[READ, "explode: {v: l}", "explode: {doc: docs}", uses],
        &[READ, "explode: {v: l}", "explode: {doc: s.docs}", uses],
        &[other, READ, latest, uses],
        &[other, READ, latest, from_right, uses],
        &[other, READ, tables, "final_values", uses],
        &[other, READ, tables, from_right, "final_values", uses],
    ] {
        let query = "SELECT none, doc, span::VARCHAR, t::VARCHAR, s.doc, docs[1] FROM t";
        assert_eq!(
            run(&folder, steps, query).unwrap(),
            r#"null | {"a": 2.50} | 36:00:00 | 10:00:00+00 | [1.0 ] | {"a": 2.50}"#,
            "{steps:?}"
        );
    }
}

#[test]
fn a_long_decimal_beside_a_quotient_keeps_its_digits_in_a_folder() {
    let folder = || {
        parquet_of(
            "SELECT 'a' AS k, 1 AS n, unnest([1234567890123456.78, NULL])::DECIMAL(18, 2) AS price",
        )
    };
    let select = r#"select: {k, v: "coalesce(price * n, n / 3)", q: "n == 0 ? 0.0 : n / 4"}"#;
    assert_eq!(
        partitioned(&folder(), &[READ, select]).unwrap(),
        [
            "DECIMAL(38,18) | DOUBLE | VARCHAR",
            "0.333333333333333333 | 0.25 | a",
            "1234567890123456.780000000000000000 | 0.25 | a",
        ]
    );
    let small = r#"select: {k, v: "coalesce(price * n, 1001 / 1048576)"}"#;
    assert_eq!(
        partitioned(&folder(), &[READ, small]).unwrap()[1],
        "0.000954627990722656 | a"
    );
    let tiny = r#"select: {k, v: "coalesce(price, n / 4) * 0.0000000001 * 0.0000000001"}"#;
    let steps = [READ, "filter: price == null", tiny];
    assert_contains(
        partitioned(&folder(), &steps).unwrap_err(),
        "would be rounded",
    );
    let sum = r#"combine: {fields: {v: {sum: "coalesce(price, n / 4)"}}}"#;
    assert_eq!(
        types_and_rows(&folder(), &[READ, sum])[1],
        "1234567890123457.03"
    );
}

#[test]
fn durations_and_times_of_day_are_computed_and_aggregated() {
    let folder = parquet_of(
        "SELECT 'a' AS k, TIMESTAMP '2026-05-01' AS began, TIMESTAMP '2026-05-01' + to_minutes(n) AS ended,
         to_hours(n) AS span, TIME '09:30' + to_hours(n) AS t, '10:30' AS text FROM range(1, 3) r(n)",
    );
    let combine = "combine: {by: [k], fields: {total: {sum: ended - began}, usual: {mean: span}, \
                   first: {min: t}, due: {max: began + span}, hour: {max: getHours(t)}, \
                   same: {count: t == text}}}";
    assert_eq!(
        partitioned(&folder, &[READ, combine]).unwrap()[1],
        "180s | 5400s | 10:30:00 | 2026-05-01 02:00:00+00 | 11 | 1 | a"
    );
    let mixed = r#"combine: {fields: {total: {sum: 'getHours(t) == 10 ? span : 1'}}}"#;
    let error = run(&folder, &[READ, mixed], "FROM t").unwrap_err();
    assert_contains(error, "both numbers and durations");
}

#[test]
fn a_sum_of_no_durations_is_a_duration() {
    let folder = parquet_of("FROM (VALUES ('a', INTERVAL 1 HOUR), ('b', NULL)) t(k, span)");
    let steps = [READ, "combine: {by: [k], fields: {total: {sum: span}}}"];
    assert_eq!(
        partitioned(&folder, &steps).unwrap()[1..],
        ["0s | b", "3600s | a"]
    );
}

#[test]
fn a_local_time_of_day_is_not_marked_as_utc() {
    let folder = parquet_of(
        "SELECT 'a' AS k, NULL::TIMETZ AS utc, TIME '24:00' AS end_of_day, TIME '11:00' AS t",
    );
    let select = r#"select: {k, t: "coalesce(utc, t)", hour: getHours(end_of_day)}"#;
    assert_eq!(
        partitioned(&folder, &[READ, select]).unwrap(),
        ["TIME | BIGINT | VARCHAR", "11:00:00 | 24 | a"]
    );
}

#[test]
fn times_of_day_and_uuids_match_their_other_spellings() {
    let folder = parquet_of(
        "SELECT TIME '09:30' AS t, TIME '12:00:00.5' AS precise, UUID 'd2cce36c-d07a-42e7-b90e-e41e8289ad8b' AS id",
    );
    let csv = "t,precise,id,note\n9:30,12:00:00.5,D2CCE36C-D07A-42E7-B90E-E41E8289AD8B,n/a\n";
    std::fs::write(folder.path().join("in.csv"), csv).unwrap();
    let other = "{name: o, read: {type: csv, path: in.csv}}";
    let same = r#"filter: 't == o.t && precise == o.precise && id == o.id && t != o.note && o.precise > "9:30"'"#;
    for key in ["t", "precise", "id"] {
        let join = format!("join: {{with: o, on: {key}}}");
        let rows = run(
            &folder,
            &[other, READ, &join, same],
            "SELECT count(*) FROM t",
        );
        assert_eq!(rows.unwrap(), "1", "{key}");
    }
    let csv_only = [
        "read: {type: csv, path: in.csv}",
        r#"filter: 'id == "d2cce36c-d07a-42e7-b90e-e41e8289ad8b"'"#,
        r#"filter: 't == "09:30:00"'"#,
    ];
    assert_eq!(
        run(&folder, &csv_only, "SELECT count(*) FROM t").unwrap(),
        "1"
    );
}

#[test]
fn a_field_that_is_null_in_the_sampled_rows_that_pass_a_filter_keeps_its_type() {
    let content = "{\"k\":\"a\",\"v\":null}\n".to_owned()
        + &"{\"k\":\"b\",\"v\":1.5}\n".repeat(10_000)
        + "{\"k\":\"a\",\"v\":12.5}\n";
    let steps = ["read: {type: jsonl, path: in.jsonl}", r#"filter: k == "a""#];
    assert_eq!(
        partitioned(&folder_with("in.jsonl", &content), &steps).unwrap(),
        ["DOUBLE | VARCHAR", "12.5 | a", "None | a"]
    );
}

#[test]
fn only_exact_spellings_are_one_time_of_day() {
    let csv = "a,b\n0:00:60,0:01:00\n2:1,2:01\n0:00:00.0000000001,0:00:00\n25:00,25:00:00\n";
    let steps = [
        "read: {type: csv, path: in.csv}",
        r#"filter: 'a == b && a > "9:30"'"#,
    ];
    let folder = folder_with("in.csv", csv);
    assert_eq!(run(&folder, &steps, "SELECT a FROM t").unwrap(), "25:00");
    let steps = [steps[0], "filter: a == b"];
    assert_eq!(run(&folder, &steps, "SELECT count(*) FROM t").unwrap(), "1");

    let race = folder_with("in.csv", "a,b\n23:30,1:05:00\n");
    let error = run(&race, &[steps[0], "filter: a < b"], "FROM t").unwrap_err();
    assert_contains(error, "23:30");
}

#[test]
fn a_difference_has_a_type_only_if_it_is_certainly_a_duration() {
    let folder = || {
        folder_with(
            "in.csv",
            "k,a,b\nx,2026-01-01T00:00:00Z,2026-01-01T01:00:00Z\n",
        )
    };
    let value_of = |formula: &str| {
        let select = format!("select: {{k, v: '{formula}'}}");
        partitioned(&folder(), &["read: {type: csv, path: in.csv}", &select])
    };
    for formula in ["timestamp(b) - a", r#"timestamp(b) - "2026-01-01""#] {
        assert_eq!(value_of(formula).unwrap()[1], "3600s | x");
    }
    for formula in ["timestamp(a) + (b - a)", "timestamp(a) - (b - a)"] {
        assert_contains(value_of(formula).unwrap_err(), "depends on the data");
    }
}
