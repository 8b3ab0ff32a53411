//! The numbers, keys and missing fields of JSON input.

use crate::{Folder, job_over};

fn jsonl(content: &str, options: &str, steps: &[&str]) -> Folder {
    job_over("jsonl", content, options, steps)
}

/// Returns a job that applies `steps` to JSON Lines, and prints JSON Lines.
fn to_jsonl(content: &str, steps: &[&str]) -> Folder {
    let read = "- read: {type: jsonl, path: in.jsonl}";
    let write = "- write: {type: jsonl, path: '-'}";
    Folder::new()
        .with("in.jsonl", content)
        .job(&[&[read], steps, &[write]].concat())
}

#[test]
fn long_and_tiny_numbers_keep_their_digits() {
    for number in [
        "9007199254740993",
        "18446744073709551616",
        "123456789012345678901234567890123456789",
        "0.12345678901234567890123",
        "1e-400",
        "-1e400",
        "5e-324",
    ] {
        let line = format!(r#"{{"n":{number},"list":[{number}]}}"#);
        for steps in [&[][..], &["- select: [n, list]"]] {
            assert_eq!(to_jsonl(&line, steps).run(), [&*line]);
        }
    }
}

#[test]
fn long_numbers_are_different_keys() {
    let ids = [
        "123456789012345678901234567890123",
        "123456789012345678901234567890124",
        "9007199254740992",
        "9007199254740993",
    ];
    let content = ids.map(|id| format!("{{\"id\":{id}}}\n")).concat();
    let job = jsonl(
        &content.repeat(2),
        "",
        &["- combine: {by: id, fields: {count}}"],
    );
    assert_eq!(job.run()[1..], ids.map(|id| format!("{id},2")));
}

#[test]
fn a_repeated_key_has_its_last_value() {
    let content = r#"{"a":1,"b":{"c":1,"c":2},"\u0061":3}"#;
    for steps in [&[][..], &["- select: [a, b]"]] {
        assert_eq!(to_jsonl(content, steps).run(), [r#"{"a":3,"b":{"c":2}}"#]);
    }
}

#[test]
fn neither_text_nor_an_overflow_gives_an_infinity() {
    let content = "{\"x\":\"inf\"}\n{\"x\":\"-Infinity\"}\n{\"x\":2.5}\n";
    assert_eq!(
        jsonl(content, "", &["- filter: isNumber(x)"]).run(),
        ["x", "2.5"]
    );
    let tenfold = ["- select: {x: x * 10}"];
    jsonl(content, "", &tenfold).assert_fails(&["line 1", "`inf` is not a number"]);
    jsonl(r#"{"x":1e308}"#, "", &tenfold).assert_fails(&["line 1", "the result of"]);
}

#[test]
fn sparse_rows_share_the_columns_of_a_csv_file() {
    let content = "{\"id\":1}\n{\"id\":2,\"tip\":5}\n{\"note\":\"x\",\"id\":3}\n";
    assert_eq!(
        jsonl(content, "", &[]).run(),
        ["id,tip,note", "1,,", "2,5,", "3,,x"]
    );
}

#[test]
fn a_misspelt_field_in_coalesce_is_an_error() {
    let content = "{\"id\":1}\n{\"id\":2,\"discount\":5}\n";
    let select = |name: &str| format!("- select: {{id, off: 'coalesce({name}, 0)'}}");
    assert_eq!(
        jsonl(content, "", &[&select("discount")]).run(),
        ["id,off", "1,0", "2,5"]
    );
    jsonl(content, "", &[&select("discuont")]).assert_fails(&["`discuont`", "discount"]);
}

#[test]
fn missing_applies_to_text_and_numbers() {
    let items = [r#"{"n":4}"#, r#"{"n":"NA"}"#, r#"{"n":-999}"#, r#"{"n":8}"#];
    let mean = ["- combine: {fields: {count: {count: n}, mean: {mean: n}}}"];
    for (format, content) in [
        ("jsonl", items.join("\n")),
        ("json", format!("[{}]", items.join(",\n"))),
    ] {
        let job = job_over(format, &content, "missing: [NA, -999]", &mean);
        assert_eq!(job.run(), ["count,mean", "2,6"]);
        job_over(format, &content, "", &mean).assert_fails(&["line 2", "`NA`", "`missing"]);
    }
}

#[test]
fn an_error_names_its_line_after_blank_lines_and_a_filter() {
    for repeats in [1, 9000] {
        let rows = "{\"keep\":true,\"n\":1}\n\n{\"keep\":false,\"n\":\"bad\"}\n".repeat(repeats);
        let content = rows + "{\"keep\":true,\"n\":\"oops\"}\n";
        let line = format!("in.jsonl, line {}:", 1 + 3 * repeats);
        jsonl(&content, "", &["- filter: keep", "- select: {m: n * 2}"])
            .assert_fails(&[&line, "`oops`"]);
    }
}

#[test]
fn a_tiny_number_is_not_missing_where_zero_is() {
    let rows = "{\"v\":1e-300}\n{\"v\":1e-30}\n{\"v\":0.0}\n{\"v\":2}\n";
    let count = "- combine: {fields: {present: {count: v}}}";
    let job = crate::job_over("jsonl", rows, "missing: ['0']", &[count]);
    assert_eq!(job.run_on(&[]).unwrap(), ["present", "3"]);
}

#[test]
fn a_selected_object_has_its_csv_columns_even_if_some_rows_lack_it() {
    let content = r#"{"a":1,"user":null}
{"a":2,"user":{"name":null}}
{"a":3,"user":{"name":"x","home":{"city":"y"}}}
"#;
    let job = job_over("jsonl", content, "", &["- select: {who: user, a}"]);
    assert_eq!(
        job.run(),
        ["who_name,who_home_city,a", ",,1", ",,2", "x,y,3"]
    );
}

#[test]
fn the_csv_columns_of_an_object_do_not_depend_on_the_first_batch() {
    let content =
        "{\"a\":1,\"user\":null}\n".repeat(5000) + "{\"a\":2,\"user\":{\"name\":\"x\"}}\n";
    let options = "mode: stream";
    let rows = job_over("jsonl", &content, options, &["- select: {who: user, a}"]).run();
    assert_eq!([&rows[0], &rows[5001]], ["who_name,a", "x,2"]);
    let steps = ["- select: {who: user, a}", "- filter: a > 2"];
    assert_eq!(
        job_over("jsonl", &content, "", &steps).run(),
        ["who_name,a"]
    );
}

#[test]
fn a_parsed_object_keeps_its_place_among_the_csv_columns() {
    let content = r#"{"a":1,"user":{"name":"x"},"text":"{\"n\":2}"}"#;
    let select = "- select: {who: user, p: parseJson(text), a}";
    let rows = job_over("jsonl", content, "", &[select]).run();
    assert_eq!(rows, ["who_name,p_n,a", "x,2,1"]);
}
