//! Folders that are named `field=value` give columns to the files in them.

use crate::{Folder, PRINT};

/// Returns a job for each format, over folders of which the last has a damaged file if `is_damaged`.
fn jobs(steps: &[&str], is_damaged: bool) -> [Folder; 2] {
    [("csv", "n\nN\n"), ("jsonl", "{\"n\":N}\n")].map(|(format, content)| {
        let read = format!("- read: {{type: {format}, path: 'in/*/*/*'}}");
        let folder = Folder::new().job(&[&[&*read], steps, &[PRINT]].concat());
        for (path, n) in [
            ("year=2025/shop=north", "1"),
            ("year=2026/shop=a%2Fb", "2"),
            ("year=2026/shop=__HIVE_DEFAULT_PARTITION__", "4"),
        ] {
            folder.write(&format!("in/{path}/a.{format}"), content.replace('N', n));
        }
        if is_damaged {
            // Even opening this file fails, because it lacks the header of gzip.
            folder.write(&format!("in/year=2019/shop=north/a.{format}.gz"), "damaged");
        }
        folder
    })
}

#[test]
fn a_folder_gives_a_column() {
    for job in jobs(&[], false) {
        assert_eq!(
            job.run(),
            ["n,year,shop", "1,2025,north", "2,2026,a/b", "4,2026,"]
        );
    }
    for job in jobs(&["- combine: {by: year, fields: {n: {sum: n}}}"], false) {
        assert_eq!(job.run(), ["year,n", "2025,1", "2026,6"]);
    }
}

#[test]
fn a_folder_that_a_filter_excludes_is_not_opened() {
    for filter in ["- filter: year >= 2026", "- filter: year == 2026 && n > 0"] {
        for job in jobs(&[filter, "- select: [n]"], true) {
            assert_eq!(job.run(), ["n", "2", "4"]);
        }
    }
}

#[test]
fn a_folder_whose_rows_could_pass_the_filter_is_opened() {
    for job in jobs(&["- filter: year == 2026 || n > 0"], true) {
        job.assert_fails(&["year=2019"]);
    }
}

#[test]
fn a_folder_rules_out_no_file_that_has_the_field_itself() {
    let job = |filter: &str| {
        Folder::new()
            .with("in/year=2024/a.csv", "year,v\n2023,1\n2024,2\n")
            .with("in/year=2025/a.csv", "year,v\n2025,3\n")
            .job(&["- read: {type: csv, path: \"in/**\"}", filter, PRINT])
    };
    assert_eq!(job("- filter: year == 2023").run(), ["year,v", "2023,1"]);
}

#[test]
fn a_filter_that_rules_out_every_folder_leaves_the_header() {
    let steps = [
        "- read: {type: csv, path: \"in/**\"}",
        "- filter: year == 2023",
        PRINT,
    ];
    let folder = Folder::new()
        .with("in/year=2024/a.csv", "v\n1\n")
        .job(&steps);
    assert_eq!(folder.run(), ["v,year"]);
}
