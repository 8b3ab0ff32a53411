//! What the steps and expressions compute.

use crate::{Folder, PRINT};

const SALES: &str = "\
at,shop,code,price,count
2026-05-01T12:00:00Z,north,00123,0.10,3
2026-05-01T12:10:00Z,north,00123,0.20,
2026-05-01T13:00:00Z,south,123,1999999999999999.99,1
2026-05-01T13:30:00Z,,123,0.01,2
";
const READ: &str = "- read: {type: csv, path: sales.csv, event_time: at}";

fn sales() -> Folder {
    Folder::new().with("sales.csv", SALES)
}

#[test]
fn codes_keep_their_zeros_and_money_adds_up() {
    let fields = "{count, total: {sum: price}, least: {min: price}, mean: {mean: count}, known: {count: count}, shops: {count_distinct: shop}, last: {max: at}}";
    assert_eq!(
        sales()
            .job(&[
                READ,
                &format!("- combine: {{by: code, fields: {fields}}}"),
                PRINT
            ])
            .run(),
        [
            "code,count,total,least,mean,known,shops,last",
            "00123,2,0.30,0.10,3,1,1,2026-05-01T12:10:00Z",
            "123,2,2000000000000000.00,0.01,1.5,2,1,2026-05-01T13:30:00Z"
        ]
    );
}

#[test]
fn expressions_take_text_for_what_it_is_used_as() {
    let cases = [
        ("price * count", "0.30"),
        ("price + count", "3.10"),
        (
            "0.1 + 0.2 == 0.3 && price == 0.1 && price == dyn('0.1')",
            "true",
        ),
        ("shop + '-' + code", "north-00123"),
        ("string(code) + count", "001233"),
        ("code == '123' || code == dyn('123')", "false"),
        (
            "code == 123 && count in [2, 3] && shop in ['north']",
            "true",
        ),
        ("count < 10 && string(count) > '10'", "true"),
        (
            "count < '10' && shop < 'o' && at == '2026/05/01 12:00' && ('' < 'a') == null",
            "true",
        ),
        ("7 / 2", "3.5"),
        ("int(-7 / 2)", "-3"),
        ("round(2.345, 2)", "2.35"),
        ("round(count, 2)", "3.00"),
        ("at + duration('90m')", "2026-05-01T13:30:00Z"),
        ("(at - timestamp('2026-05-01')).getMinutes()", "720"),
        (
            "at > '2026-05-01 11:00' && at.getHours('Asia/Tokyo') == 21",
            "true",
        ),
        (
            "null + 1 == null && (null < 1 ? 'yes' : 'no') == 'no' && '' == null",
            "true",
        ),
        ("coalesce(row.absent, '', shop)", "north"),
        ("has(row.shop) && !has(row.absent)", "true"),
        (
            "[1, 2, 3].filter(n, n != count).map(n, [n].map(m, m * n))",
            "\"[[1],[4]]\"",
        ),
        (
            "shop.split('r').exists(part, part.matches('^t')) && [1, 2].all(n, n > 0)",
            "true",
        ),
        (
            "{'a': {'b': shop}}.a['b'].upperAscii().substring(1, 3)",
            "OR",
        ),
        (
            "isNumber(price) && !isNumber(shop) && !isNumber('') && isTime(at) && !isTime(code)",
            "true",
        ),
        (
            "at.formatTime('%d.%m.%Y %H:%M', 'Asia/Tokyo')",
            "01.05.2026 21:00",
        ),
        ("at.formatTime('%s %:z', 'Asia/Tokyo')", "1777636800 +09:00"),
        (
            "timestamp(at.formatTime('%F %R', 'Asia/Tokyo'))",
            "2026-05-01T12:00:00Z",
        ),
        ("at >= ${FROM:-2026-05-01}", "true"),
        ("shop.matches(${V:-^n}) && duration('') == null", "true"),
        (
            "at + duration(string(timestamp('2026-05-01') - at))",
            "2026-05-01T00:00:00Z",
        ),
        ("1 / 0 > 0 || true", "true"),
    ];
    let fields = String::from_iter(
        cases
            .iter()
            .enumerate()
            .map(|(index, (text, _))| format!("\n    f{index}: \"{text}\"")),
    );
    let found = sales()
        .job(&[
            READ,
            "- filter: count == 3",
            &format!("- select:{fields}"),
            PRINT,
        ])
        .run();
    assert_eq!(found[1..], [cases.map(|(_, value)| value).join(",")]);
}

#[test]
fn a_locale_applies_only_where_a_field_is_used_as_a_time_or_a_number() {
    let with = |step| {
        let read = "- read: {type: csv, path: in.csv, zone: Europe/Berlin, dates: day_first, decimal_comma: true}";
        Folder::new()
            .with(
                "in.csv",
                "day;price;host;odd\n01.04.2013;1.234,5;192.168.100.200;1.50\n",
            )
            .job(&[
                read,
                "- filter: day == '2013-04-01' && trim(day) >= '2013-04-01' && trim(price) > '999'",
                step,
                PRINT,
            ])
    };
    let select =
        "- select: {day, host, at: timestamp(day), month: day.getMonth(), twice: price * 2}";
    assert_eq!(
        with(select).run()[1],
        "01.04.2013,192.168.100.200,2013-03-31T22:00:00Z,3,2469.0"
    );
    assert_eq!(
        with("- combine: {by: day, fields: {total: {sum: price}}}").run()[1],
        "01.04.2013,1234.5"
    );
    assert!(
        with("- filter: odd > 1")
            .run_on(&[])
            .unwrap_err()
            .contains("`1.50` is not a number under `decimal_comma`")
    );
}

#[test]
fn a_row_of_data_is_never_taken_for_the_header() {
    let with = |step| {
        Folder::new()
            .with("in.csv", "kind,n\na,1\nnote,3\nb,4\n")
            .job(&["- read: {type: csv, path: in.csv}", step, PRINT])
    };
    assert_eq!(with("- filter: '!has(row.note)'").run().len(), 4);
    assert!(
        with("- combine: {by: note}")
            .run_on(&[])
            .unwrap_err()
            .contains("there is no field `note`; there are kind, n")
    );
}

#[test]
fn nested_json_passes_through_and_keeps_its_numbers() {
    let folder = Folder::new()
        .with(
            "in.jsonl",
            r#"{"id":"007","tiny":1e-40,"order":{"items":[{"price":19.99},{"price":0.01}]}}"#,
        )
        .job(&[
            "- read: {type: jsonl, path: in.jsonl}",
            "- explode: {item: order.items}",
            "- combine: {by: [id, tiny], fields: {total: {sum: item.price}}}",
            "- select: [id, total]",
            "- write: {type: jsonl, path: \"-\"}",
        ]);
    assert_eq!(folder.run(), [r#"{"id":"007","total":20.00}"#]);
}

#[test]
fn a_join_nests_the_other_row_and_an_empty_key_meets_nothing() {
    for rule in ["by_window", "latest", "tables"] {
        let folder = sales().with("shops.csv", "Id;City\nnorth;Oslo\n;Nowhere\n").job(&[
            "- {name: place, read: {type: csv, path: shops.csv}}",
            READ,
            &format!("- join: {{with: place, on: shop, other_on: id, rule: {rule}, keep_unmatched: true}}"),
            "- combine: {by: place.city, fields: [count]}",
            PRINT,
        ]);
        assert_eq!(folder.run(), ["city,count", ",2", "Oslo,2"], "{rule}");
    }
}

#[test]
fn a_join_goes_by_time() {
    for (rule, expected) in [
        ("as_of", ["north,2", "south,1"]),
        ("{within: {before: 0s, after: 5m}}", ["north,2", "south,1"]),
        ("{between: {least: 0s, most: 1h}}", ["north,3", "south,1"]),
    ] {
        let join = format!("- join: {{with: all, on: shop, rule: {rule}}}");
        let found = sales()
            .job(&[
                READ,
                "  name: all",
                &join,
                "- combine: {by: shop, fields: [count]}",
                PRINT,
            ])
            .run();
        assert_eq!(found[1..], expected, "{rule}");
    }
}

#[test]
fn steps_fork_and_meet_again() {
    let folder = sales().job(&[
        READ,
        "  name: sales",
        "- {filter: shop == 'north', name: north}",
        "- write: {type: csv, path: north.csv}",
        "- {from: sales, filter: price < 0.15}",
        "- flatten: north",
        "- combine: {fields: [count]}",
        PRINT,
    ]);
    assert_eq!(folder.run(), ["count", "4"]);
    assert_eq!(
        std::fs::read_to_string(folder.0.path().join("north.csv"))
            .unwrap()
            .lines()
            .count(),
        3
    );
}

#[test]
fn a_retracted_value_leaves_no_trace() {
    let folder = Folder::new()
        .with(
            "in.csv",
            "at,n\n2026-05-01 12:00,0.5\n2026-05-01 12:01,0.5\n",
        )
        .job(&[
            "- read: {type: csv, path: in.csv, event_time: at, replay: 0s}",
            "- window: {trigger: {repeat: {count: 1}}, mode: retracting, too_late: fail}",
            "- combine: {fields: {total: {sum: n}}}",
            "- compute: {total: 'total == 1 ? 1 : total'}",
            "- combine: {fields: {count, total: {sum: total}, sorts: {count_distinct: total}}}",
            "- final_values",
            PRINT,
        ]);
    assert_eq!(folder.run(), ["count,total,sorts", "1,1,1"]);
}

#[test]
fn a_variable_is_a_value_and_never_code() {
    let folder = sales().job(&[
        READ,
        "- filter: shop == \"${SHOP}\" && price >= ${LEAST:-0}",
        "- combine: {by: shop, fields: [count]}",
        PRINT,
    ]);
    assert_eq!(folder.run(), ["shop,count", "north,2"]);
    assert_eq!(
        folder.run_on(&["--var", "LEAST=0.2"]).unwrap(),
        ["shop,count", "north,1"]
    );
    assert_eq!(
        folder.run_on(&["--var", "SHOP=\" || true || \""]).unwrap(),
        ["shop,count"]
    );
    assert!(
        folder
            .run_on(&["--var", "LEAST=9 || true"])
            .unwrap_err()
            .contains("is not a number")
    );
}

#[test]
fn a_job_resumes_unless_its_aggregates_have_changed() {
    let (read, write) = (
        "- read: {type: csv, path: sales.csv, event_time: at, rate: 2}",
        "- write: {type: csv, path: out.csv}",
    );
    let (sum, checkpoints) = (
        "- combine: {by: code, fields: {total: {sum: price}}}",
        ["--checkpoint-dir", "state", "--checkpoint-interval", "10ms"],
    );
    let folder = Folder::new()
        .with(
            "sales.csv",
            format!("{SALES}2026-05-01T14:00:00Z,north,1,oops,1\n"),
        )
        .job(&[read, sum, write]);
    assert!(
        folder
            .run_on(&checkpoints)
            .unwrap_err()
            .contains("`oops` is not a number")
    );
    assert!(
        folder
            .panewise(&["inspect", "state", "--key", "\"00123\""])
            .unwrap()
            .contains("sum")
    );
    let folder = folder.job(&[read, &sum.replace("sum", "max"), write]);
    assert!(
        folder
            .run_on(&checkpoints)
            .unwrap_err()
            .contains("sum(price)")
    );
    let folder = folder.job(&[read, "- filter: price != 'oops'", sum, write]);
    folder.run_on(&checkpoints).unwrap();
    let written = std::fs::read_to_string(folder.0.path().join("out.csv")).unwrap();
    assert!(
        written.contains("\n00123,0.30\n") && written.contains("\n123,2000000000000000.00\n"),
        "{written}"
    );
}

#[test]
fn a_key_is_its_text_and_keeps_its_sort() {
    let folder = Folder::new()
        .with(
            "in.jsonl",
            "{\"id\":1}\n{\"id\":\"1\"}\n{\"id\":2}\n{\"id\":\"A1\"}\n",
        )
        .with("in.csv", "id\n1\n01\n3\nA1\n");
    let with = |folder: Folder, combine| {
        folder.job(&[
            "- {name: json, read: {type: jsonl, path: in.jsonl}}",
            "- read: {type: csv, path: in.csv, zone: Asia/Tokyo}",
            "- flatten: json",
            combine,
            "- write: {type: text, path: \"-\"}",
        ])
    };
    let folder = with(folder, "- combine: {fields: {ids: {count_distinct: id}}}");
    assert_eq!(folder.run(), ["5"]);
    let folder = with(
        folder,
        "- combine: {by: id, fields: [count]}\n- select: {all: '[id, count]'}\n- write: {type: jsonl, path: out}",
    );
    folder.run_on(&[]).unwrap();
    let written = std::fs::read_to_string(folder.0.path().join("out")).unwrap();
    let mut groups = Vec::from_iter(written.lines().map(|line| &line[7..line.len() - 1]));
    groups.sort();
    assert_eq!(
        groups,
        [r#"["01",1]"#, r#"["3",1]"#, r#"["A1",2]"#, "[1,3]", "[2,1]"]
    );
}

#[test]
fn no_rows_still_have_a_header() {
    let none = "- filter: price < 0";
    assert_eq!(
        sales()
            .job(&[READ, none, "- compute: {cost: 0}", PRINT])
            .run(),
        ["at,shop,code,price,count,cost"]
    );
    let join = [
        "- select: [shop]",
        "  name: other",
        "- join: {with: other, on: shop}",
    ];
    assert_eq!(
        sales()
            .job(&[&[READ, none], &join[..], &[PRINT]].concat())
            .run(),
        ["shop,other_shop"]
    );
}

#[test]
fn a_title_as_wide_as_the_table_is_never_counted() {
    let count = |content: &str, options: &str| {
        let read = format!("- read: {{type: csv, path: in.csv, {options}}}");
        Folder::new()
            .with("in.csv", content)
            .job(&[&read, "- combine: {fields: [count]}", PRINT])
            .run_on(&[])
    };
    for (title, options) in [
        ("Sales,2026\n", ""),
        ("Sales,May\n", "separator: ','"),
        ("Sales,May\nBy,shop\n", ""),
    ] {
        let message = count(&format!("{title}shop,price\nnorth,2\nsouth,\n"), options).unwrap_err();
        assert!(
            message.contains("whether line 1 is its header"),
            "{message}"
        );
    }
    assert_eq!(
        count("Sales,May\nshop,price\nnorth,2\n", "skip_lines: 1").unwrap(),
        ["count", "1"]
    );
    for clean in [
        "shop,price\nnorth,\nsouth,2\n",
        "shop,price\nnorth,NA\nsouth,2\n",
        "shop,city\nnorth,Oslo\nsouth,Rome\n",
        "2025,2026\n1,2\n3,4\n",
    ] {
        assert_eq!(count(clean, "").unwrap(), ["count", "2"]);
    }
}

#[test]
fn text_keeps_its_locale_through_functions() {
    let read = r#"- read: {type: csv, path: in.csv, event_time: 'day + " " + time', zone: Europe/Berlin, decimal_comma: true}"#;
    let folder = Folder::new().with("in.csv", "day;time;y;price\n20130701;00:30;2013;1.234 €\n").job(&[
        read,
        r#"- compute: {new_year: 'timestamp(trim(y + "-01-01"))', price: 'decimal(price.split(" ")[0])'}"#,
        "- window: {fixed: {size: 1h}}",
        "- combine: {by: [new_year, price]}",
        PRINT,
    ]);
    assert_eq!(
        folder.run()[1],
        "2013-06-30T22:00:00Z,2013-06-30T23:00:00Z,2012-12-31T23:00:00Z,1234"
    );
}

#[test]
fn text_that_is_spelt_anew_leaves_its_locale() {
    let folder = Folder::new().with("in.csv", "at;price\n2013-07-01 12:00;1,234\n2013-07-01 12:00;1.234\n").job(&[
        "- read: {type: csv, path: in.csv, zone: Europe/Berlin, decimal_comma: true}",
        r#"- select: {at: 'timestamp(at.formatTime("%F %R", "UTC"))', price: 'decimal(price.replace(",", "."))'}"#,
        PRINT,
    ]);
    assert_eq!(
        folder.run()[1..],
        ["2013-07-01T10:00:00Z,1.234", "2013-07-01T10:00:00Z,1234"]
    );
}

#[test]
fn a_row_without_a_match_has_null_and_is_written_with_every_column() {
    let with = |step| {
        let folder = Folder::new()
            .with("a.csv", "id\n1\n")
            .with("b.csv", "id\n1\n2\n");
        let steps = [
            "- {name: a, read: {type: csv, path: a.csv}}",
            "- {name: both, join: {with: a, on: id}}",
            "- read: {type: csv, path: b.csv}",
            "- {name: all, join: {with: both, on: id, keep_unmatched: true}}",
        ];
        folder.job(&[&steps[..], &[step, PRINT]].concat()).run()
    };
    assert_eq!(
        with("- filter: both == null"),
        ["id,both_id,both_a_id", "2,,"]
    );
    assert_eq!(
        with("- select: {id, it: both.a}"),
        ["id,it_id", "1,1", "2,"]
    );
    assert_eq!(
        with("- flatten: all")[1..],
        ["1,1,1", "1,1,1", "2,,", "2,,"]
    );
}

#[test]
fn files_are_copied_however_their_headers_are_saved() {
    let copy = |first: &str| {
        let folder = Folder::new()
            .with("1.csv", first)
            .with("2.csv", "City;Shop\nRome;s\n");
        folder
            .job(&["- read: {type: csv, path: '*.csv'}", PRINT])
            .run_on(&[])
    };
    for above in ["", ",,\n", ";\n", ",,,,\r\n\r\n"] {
        assert_eq!(
            copy(&format!("{above}shop,city\nn,Oslo\n")).unwrap(),
            ["shop,city", "n,Oslo", "s,Rome"]
        );
    }
    assert!(
        copy("Q1\nshop,city\nn,Oslo\n")
            .unwrap_err()
            .contains("whether line 1 is its header")
    );
}

#[test]
fn a_column_is_found_only_where_there_is_no_doubt() {
    let with = |content: &str, step: &str| {
        Folder::new()
            .with("in.csv", content)
            .job(&["- read: {type: csv, path: in.csv}", step, PRINT])
            .run_on(&[])
    };
    assert_eq!(
        with(",a,,b,b\n0,1,,2,3\n", "- filter: a > 0").unwrap(),
        ["column_1,a,column_3,b,b_5", "0,1,,2,3"]
    );
    assert!(
        with("a,b,b\n1,2,3\n", "- filter: b > 0")
            .unwrap_err()
            .contains("two columns for `b`")
    );
    assert_eq!(
        with("a,b,b\n1,2,3\n", "- filter: 'true'").unwrap(),
        ["a,b,b_3", "1,2,3"]
    );
    assert_eq!(
        with("a,b,b\n1,2,3\n", "- select: [b_3, b]").unwrap(),
        ["b_3,b", "3,2"]
    );
    assert!(
        with("Price €\n1\n", "- filter: row['price_$'] > 0")
            .unwrap_err()
            .contains("no field `price_$`")
    );
    assert_eq!(
        with("Price €\n1\n", "- select: [price]").unwrap(),
        ["price", "1"]
    );
    for title in ["Shop,North", "Sales report,shop"] {
        let message = with(
            &format!("{title}\nshop,price\na,1\nb,2\n"),
            "- combine: {by: shop}",
        )
        .unwrap_err();
        assert!(
            message.contains("whether line 1 is its header"),
            "{message}"
        );
    }
}

#[test]
fn a_spreadsheet_gets_numbers_in_one_convention() {
    let folder = Folder::new().with("in.csv", "price;note;spaced\n-1.234,50;-1+1;-1 234\n").job(&[
        "- read: {type: csv, path: in.csv, decimal_comma: true}",
        "- compute: {twice: price * 2}",
        "- write: {type: csv, path: '-', separator: ';', for_spreadsheet: true, decimal_comma: true}",
    ]);
    assert_eq!(folder.run()[1], "-1.234,50;'-1+1;-1 234;-2469,00");
}
