//! `combine`, `join` and `==` agree on which values are equal.

use crate::{Folder, PRINT, RUNNERS, job_over};

/// Returns a job that counts the rows of each key.
fn counting(content: &str, options: &str, key: &str) -> Folder {
    let combine = format!("- combine: {{by: {{k: '{key}'}}, fields: {{count}}}}");
    job_over("csv", content, options, &[&combine, "- select: [count]"])
}

/// Returns a job that prints the `id` of each pair of rows with the same key.
fn joining(content: &str, options: &str, key: &str) -> Folder {
    let read = format!("- read: {{type: csv, path: in.csv, {options}}}");
    Folder::new().with("in.csv", content).job(&[
        &read,
        "  name: other",
        &read,
        &format!("- join: {{with: other, on: '{key}'}}"),
        "- select: {id, other: other.id}",
        PRINT,
    ])
}

fn two_keys(first: &str, second: &str) -> String {
    format!("id;k\na;{first}\nb;{second}\n")
}

#[track_caller]
fn assert_equality(content: &str, options: &str, key: &str, is_equal: bool) {
    let (counts, pairs): (&[_], &[_]) = if is_equal {
        (&["2"], &["a,a", "a,b", "b,a", "b,b"])
    } else {
        (&["1", "1"], &["a,a", "b,b"])
    };
    let counted = counting(content, options, key).run();
    assert_eq!(counted[1..], *counts, "{content}");
    let join = joining(content, options, key);
    assert_eq!(join.run()[1..], *pairs, "{content}");
    let joined = join.run_on(&["--checkpoint-dir", "state"]).unwrap();
    assert_eq!(joined[1..], *pairs, "{content}");
}

#[test]
fn times_and_decimals_are_compared_by_their_meaning() {
    let berlin = "zone: Europe/Berlin";
    for (first, second, options, is_equal) in [
        ("2026-05-01 10:00:00", "2026-05-01T10:00:00Z", "", true),
        ("2026-05-01T12:00:00+02:00", "2026-05-01 10:00", "", true),
        ("2026-05-01", "May 1, 2026", "", true),
        ("2026-05-01 12:00", "2026-05-01T10:00:00Z", berlin, true),
        ("2026-05-01 10:00", "2026-05-01T10:00:00Z", berlin, false),
        ("01/05/2026", "2026-05-01", "dates: day_first", true),
        ("1,50", "1,5", "decimal_comma: true", true),
        ("1.50", "1.51", "", false),
        ("1e+03", "1000", "", true),
        ("1.0E3", "1000", "", true),
        ("1e3", "1000", "", false),
        ("007", "7", "", false),
    ] {
        assert_equality(&two_keys(first, second), options, "k", is_equal);
        let content = format!("a;b\n{first};{second}\n");
        let options = format!("separator: ';', {options}");
        let compared = job_over("csv", &content, &options, &["- select: {same: a == b}"]);
        assert_eq!(compared.run()[1], is_equal.to_string(), "{content}");
    }
}

#[test]
fn a_decimal_from_csv_equals_that_number_from_json() {
    let folder = Folder::new()
        .with("sizes.jsonl", "{\"k\":1.5}\n{\"k\":2}\n")
        .with("in.csv", "id,k\na,1.50\nb,2.0\nc,3\n")
        .job(&[
            "- read: {type: jsonl, path: sizes.jsonl}",
            "  name: other",
            "- read: {type: csv, path: in.csv}",
            "- join: {with: other, on: k}",
            "- select: {id, same: k == other.k}",
            PRINT,
        ]);
    let expected = ["id,same", "a,true", "b,true"];
    assert_eq!(folder.run(), expected);
    let durable = folder.run_on(&["--checkpoint-dir", "state"]);
    assert_eq!(durable.unwrap(), expected);
}

#[test]
fn a_float_with_an_exponent_is_not_taken_for_a_version() {
    assert_equality(&two_keys("1.5e-05", "0.000015"), "", "k", true);
}

#[test]
fn keys_that_may_be_versions_need_a_conversion() {
    let content = two_keys("1.1", "1.10");
    let parts = ["`1.1`", "`1.10`", "`string(k)`", "`decimal(k)`"];
    counting(&content, "", "k").assert_fails(&parts);
    let join = joining(&content, "", "k");
    join.assert_fails(&parts);
    for runner in RUNNERS {
        let durable = join.run_on(&["--runner", runner, "--checkpoint-dir", runner]);
        assert!(durable.unwrap_err().contains("`string(k)`"));
    }
    assert_equality(&content, "", "string(k)", false);
    assert_equality(&content, "", "decimal(k)", true);
}

#[test]
fn a_join_compares_the_spelling_on_both_sides_if_one_side_asks_for_it() {
    let join = Folder::new()
        .with("in.csv", "id,k\na,1.1\nb,1.10\nc,2026-05-01\n")
        .job(&[
            "- read: {type: csv, path: in.csv}",
            "  name: other",
            "- read: {type: csv, path: in.csv}",
            "- join: {with: other, on: k, other_on: string(k), rule: latest}",
            "- select: {id, other: other.id}",
            PRINT,
        ]);
    let pairs = ["id,other", "a,a", "b,b", "c,c"];
    assert_eq!(join.run(), pairs);
    assert_eq!(join.run_on(&["--checkpoint-dir", "state"]).unwrap(), pairs);
}

#[test]
fn a_phone_number_is_not_taken_for_a_number() {
    assert_equality(&two_keys("+4917", "4917"), "", "k", false);
}

#[test]
fn a_comparison_of_times_sees_their_nanoseconds() {
    let content = "id,t\na,2026-05-01T00:00:00.0000009Z\nb,2026-05-01T00:00:00.00000001Z\n";
    let steps = [
        "- filter: t > '2026-05-01T00:00:00.0000001Z'",
        "- select: [id]",
    ];
    assert_eq!(job_over("csv", content, "", &steps).run(), ["id", "a"]);
}

#[test]
fn an_aggregate_never_rounds_a_long_number() {
    let sum = |content| {
        job_over(
            "csv",
            content,
            "",
            &["- combine: {fields: {total: {sum: v}}}"],
        )
    };
    let long_total = sum("v\n70000000000.000000000000000001\n70000000000.000000000000000001\n");
    assert_eq!(
        long_total.run(),
        ["total", "140000000000.000000000000000002"]
    );
    let error = sum("v\n123456789012.123456789012345678\n")
        .run_on(&[])
        .unwrap_err();
    assert!(error.contains("more than 28 digits"), "{error}");
}
