//! A join with a small table gives the same rows with and without checkpoints. Without them, each
//! worker holds the whole table, and with them the table is kept in state.

use crate::{Folder, PRINT, RUNNERS};

const SHELVES: &str = "aisle,level,label\nA,1,old\nB,1,bolts\nA,1,new\nA,2,top\n,1,no aisle\n\
                       C,,no level\nA1,1,joined\nZ,9,unused\n";
const PICKS: &str = "id,aisle,level\n1,A,1\n2,B,1\n3,,1\n4,C,\n5,D,1\n6,A,11\n7,B,1\n";

#[track_caller]
fn assert_joins(options: &str, expected: &[&str]) {
    let folder = Folder::new()
        .with("shelves.csv", SHELVES)
        .with("picks.csv", PICKS)
        .job(&[
            "- read: {type: csv, path: shelves.csv}",
            "  name: shelf",
            "- read: {type: csv, path: picks.csv}",
            &format!("- join: {{with: shelf, {options}}}"),
            "- select: {id, label: 'shelf == null ? \"-\" : shelf.label'}",
            PRINT,
        ]);
    assert_eq!(folder.run()[1..], *expected);
    for runner in RUNNERS {
        let durable = folder.run_on(&["--runner", runner, "--checkpoint-dir", runner]);
        assert_eq!(durable.unwrap()[1..], *expected, "{runner}");
    }
}

#[test]
fn the_default_rule_gives_every_match() {
    let expected = [
        "1,new",
        "1,old",
        "1,top",
        "2,bolts",
        "4,no level",
        "6,new",
        "6,old",
        "6,top",
        "7,bolts",
    ];
    assert_joins("on: aisle", &expected);
}

#[test]
fn the_rule_latest_gives_the_last_row_of_a_key() {
    let expected = ["1,top", "2,bolts", "4,no level", "6,top", "7,bolts"];
    assert_joins("on: aisle, rule: latest", &expected);
}

#[test]
fn each_part_of_a_key_must_match_and_not_be_empty() {
    let on = "on: [aisle, level]";
    assert_joins(on, &["1,new", "1,old", "2,bolts", "7,bolts"]);
    assert_joins(
        &format!("{on}, rule: latest"),
        &["1,new", "2,bolts", "7,bolts"],
    );
}

#[test]
fn unmatched_rows_are_kept_once() {
    let options = "on: [aisle, level], keep_unmatched: true";
    let others = ["2,bolts", "3,-", "4,-", "5,-", "6,-", "7,bolts"];
    assert_joins(options, &[&["1,new", "1,old"][..], &others].concat());
    assert_joins(
        &format!("{options}, rule: latest"),
        &[&["1,new"][..], &others].concat(),
    );
}

#[test]
fn the_other_side_may_have_a_computed_key() {
    assert_joins(
        "on: id, other_on: level * 2",
        &[
            "2,bolts",
            "2,joined",
            "2,new",
            "2,no aisle",
            "2,old",
            "4,top",
        ],
    );
}

#[test]
fn a_key_with_more_matches_than_fit_in_a_batch_gives_all_of_its_pairs() {
    let folder = Folder::new()
        .with("in.csv", format!("k\n{}", "a\n".repeat(150)))
        .job(&[
            "- read: {type: csv, path: in.csv}",
            "  name: other",
            "- read: {type: csv, path: in.csv}",
            "- join: {with: other, on: k}",
            "- combine: {fields: {count}}",
            PRINT,
        ]);
    assert_eq!(folder.run(), ["count", "22500"]);
}
