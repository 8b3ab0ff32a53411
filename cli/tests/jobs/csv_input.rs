//! The options for reading CSV, and the lines that errors name.

use crate::{Folder, job_over};

fn csv(content: &str, options: &str, steps: &[&str]) -> Folder {
    job_over("csv", content, options, steps)
}

#[test]
fn a_quote_is_an_ordinary_character_under_quote_none() {
    let content = "id\ttitle\n1\t\"Heroes\n2\t\"Low\" again\n3\t12\" single\n";
    let sizes = ["- select: {id, size: size(title)}"];
    assert_eq!(
        csv(content, "quote: none", &sizes).run(),
        ["id,size", "1,7", "2,11", "3,10"]
    );
    csv(content, "", &sizes).assert_fails(&["line 2", "`quote: none`"]);
}

#[test]
fn a_space_may_come_before_an_opening_quote() {
    let content =
        "id, note, n\n1, \"red, green\", 5\n2, \"two\nlines, \"\"x\"\"\" , 6\n3, plain, 7\n";
    let select = r#"- select: {id, note: 'replace(note, "\n", "|")', n}"#;
    assert_eq!(
        csv(content, "", &[select]).run(),
        [
            "id,note,n",
            "1,\"red, green\",5",
            "2,\"two|lines, \"\"x\"\"\",6",
            "3,plain,7"
        ]
    );
}

#[test]
fn text_in_an_untitled_last_column_is_not_dropped_silently() {
    assert_eq!(csv("id,n,\na,1,\n", "", &[]).run(), ["id,n", "a,1"]);
    let content = "id,n,\na,1,\nb,2,checked\n";
    csv(content, "", &[]).assert_fails(&["line 3", "without a title", "`select`"]);
    assert_eq!(
        csv(content, "", &["- select: [id, n]"]).run(),
        ["id,n", "a,1", "b,2"]
    );
}

const HEADERLESS: &str = "oak,12,2026-05-01\nelm,7,2026-05-02\n";

#[test]
fn a_file_without_a_header_has_numbered_or_stated_columns() {
    assert_eq!(
        csv(HEADERLESS, "header: false", &["- filter: column_2 > 10"]).run(),
        ["column_1,column_2,column_3", "oak,12,2026-05-01"]
    );
    assert_eq!(
        csv(HEADERLESS, "columns: [tree, height, day]", &[]).run(),
        ["tree,height,day", "elm,7,2026-05-02", "oak,12,2026-05-01"]
    );
    let replaced = csv("A,B\noak,12\n", "columns: [tree, n], skip_lines: 1", &[]);
    assert_eq!(replaced.run(), ["tree,n", "oak,12"]);
}

#[test]
fn a_first_row_of_data_is_not_taken_for_a_header() {
    csv(HEADERLESS, "", &[]).assert_fails(&["in.csv", "`header: false`", "`columns`"]);
    assert_eq!(
        csv(HEADERLESS, "header: true", &[]).run(),
        ["oak,12,2026-05-01", "elm,7,2026-05-02"]
    );
}

#[test]
fn stated_columns_must_fit_the_file() {
    for (options, cause) in [
        ("columns: [a, b]", "line 1"),
        ("columns: [a, b, a]", "`a` twice"),
        ("columns: [a, b, c], header: true", "`skip_lines: 1`"),
    ] {
        csv(HEADERLESS, options, &[]).assert_fails(&[cause]);
    }
}

#[test]
fn missing_names_the_texts_that_stand_for_null() {
    let content = "id,depth\na,4\nb,NA\nc,-999\nd,8\n";
    let mean = ["- combine: {fields: {n: {count: depth}, mean: {mean: depth}}}"];
    assert_eq!(
        csv(content, "missing: [NA, -999]", &mean).run(),
        ["n,mean", "2,6"]
    );
    assert_eq!(
        csv(content, "missing: NA", &[]).run(),
        ["id,depth", "a,4", "b,", "c,-999", "d,8"]
    );
    csv(content, "", &mean).assert_fails(&["line 3", "`NA`", "`missing"]);
}

#[test]
fn a_name_may_have_spaces_or_a_hyphen() {
    let content = "Order Id,unit price,net-total\n7,1.50,3\n8,2,10\n";
    assert_eq!(
        csv(content, "", &["- select: [Order Id, net-total]"]).run(),
        ["Order Id,net-total", "7,3", "8,10"]
    );
    let steps = [
        r#"- filter: row["net-total"] > 5"#,
        r#"- select: {count: 'row["net-total"] / row["unit price"]'}"#,
    ];
    assert_eq!(csv(content, "", &steps).run(), ["count", "5"]);
    let combine = "- combine: {by: [Order Id], fields: {total: {sum: net-total}}}";
    assert_eq!(
        csv(content, "", &[combine]).run(),
        ["Order Id,total", "7,3", "8,10"]
    );
}

#[test]
fn a_hyphen_subtracts_if_no_column_has_that_name() {
    let job = csv("net,total\n5,3\n", "", &["- select: {rest: net-total}"]);
    assert_eq!(job.run(), ["rest", "2"]);
}

#[test]
fn an_error_names_the_line_on_which_its_row_starts() {
    // The longer file has several blocks.
    for repeats in [1, 9000] {
        for ending in ["\n", "\r\n"] {
            let rows = "keep,\"two\nlines\",1\n\ndrop,,bad\n".repeat(repeats);
            let content = format!("kind,note,n\n{rows}keep,\"a\nb\",oops\nkeep,,2\n");
            let content = content.replace('\n', ending);
            let line = format!("in.csv, line {}:", 2 + 4 * repeats);
            for step in [
                "- compute: {twice: n * 2}",
                "- combine: {by: kind, fields: {total: {sum: n}}}",
            ] {
                csv(&content, "", &["- filter: kind == 'keep'", step])
                    .assert_fails(&[&line, "`oops`"]);
            }
        }
    }
}
