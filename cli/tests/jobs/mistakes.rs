//! What is said of a job file that is wrong.

use crate::{Folder, PRINT};

const READ: &str = "- read: {type: csv, path: flights.csv, event_time: scheduled}";

fn flights() -> Folder {
    Folder::new()
        .with(
            "flights.csv",
            "scheduled,origin,dep_delay\n2013-01-01T10:15:00Z,EWR,2\n",
        )
        .with("empty.csv", "scheduled,origin\n")
}

#[test]
fn typical_mistakes_are_found_before_anything_runs() {
    let count = "- combine: {by: [origin], fields: {flights: count}}";
    let cases: &[(&str, &[&str])] = &[
        ("a step's name", &[READ, "- fliter: origin != ''", PRINT]),
        (
            "an option's name",
            &[
                "- read:\n    type: csv\n    path: flights.csv\n    eventtime: scheduled",
                PRINT,
            ],
        ),
        (
            "a connector's type",
            &["- read: {type: cvs, path: flights.csv}", PRINT],
        ),
        ("a missing option", &[READ, "- write: {type: csv}"]),
        (
            "a field's name",
            &[
                READ,
                "- combine:\n    by: [origin]\n    fields:\n      total: {sum: dep_dealy}",
                PRINT,
            ],
        ),
        (
            "a field that is gone",
            &[READ, count, "- filter: dep_delay > 0", PRINT],
        ),
        (
            "an aggregate's name",
            &[
                READ,
                "- combine: {fields: {delay: {avg: dep_delay}}}",
                PRINT,
            ],
        ),
        (
            "a duration without a unit",
            &[READ, "- window: {fixed: {size: 60}}", count, PRINT],
        ),
        (
            "a window without its map",
            &[READ, "- window: {fixed: 1h}", count, PRINT],
        ),
        (
            "a window's name",
            &[READ, "- window: {session: {gap: 1h}}", count, PRINT],
        ),
        (
            "a trigger's option",
            &[
                READ,
                "- window: {trigger: {watermark: {erly: {count: 1}}}}",
                count,
                PRINT,
            ],
        ),
        (
            "an expression in SQL",
            &[READ, "- filter: origin = 'JFK'", PRINT],
        ),
        (
            "a function's name",
            &[READ, "- filter: origin.startswith('J')", PRINT],
        ),
        (
            "a negation without quotes",
            &[READ, "- filter: !origin.contains('J')", PRINT],
        ),
        (
            "an option that is not indented",
            &["- read:\n  type: csv\n  path: flights.csv", PRINT],
        ),
        ("a missing dash", &[READ, "  filter: origin != ''", PRINT]),
        (
            "a missing bracket",
            &[READ, "- combine: {by: [origin, fields: [count]}", PRINT],
        ),
        (
            "a missing file",
            &["- read: {type: csv, path: flight.csv}", PRINT],
        ),
        (
            "a step that is not there",
            &[
                READ,
                "  name: flights",
                "- {from: flight, filter: 'true'}",
                PRINT,
            ],
        ),
        (
            "a variable that is not set",
            &["- read:\n    type: csv\n    path: ${NOT_SET}", PRINT],
        ),
        (
            "windows without event times",
            &[
                "- read: {type: csv, path: flights.csv}",
                "- window: {fixed: {size: 1h}}",
                count,
                PRINT,
            ],
        ),
        (
            "the input as output",
            &[READ, "- write: {type: csv, path: ./flights.csv}"],
        ),
        (
            "the input as rejects",
            &[
                "- read: {type: csv, path: flights.csv, rejects: flights.csv}",
                PRINT,
            ],
        ),
        (
            "an output that the pattern matches",
            &[
                "- read: {type: csv, path: 'fl*.csv'}",
                "- write: {type: csv, path: ./flown.csv}",
            ],
        ),
        (
            "a name that may be missing",
            &[READ, "- filter: coalesce(dep_dely, 0) > 0", PRINT],
        ),
        (
            "text without quotes",
            &[READ, "- filter: origin == JFK", PRINT],
        ),
        (
            "a field's name, with only a header",
            &[
                "- read: {type: csv, path: empty.csv, mode: stream}",
                "- select: [orgin]",
                PRINT,
            ],
        ),
        (
            "a constant in YAML's quotes",
            &[READ, "- compute: {source: \"csv\"}", PRINT],
        ),
        (
            "a date without quotes",
            &[READ, "- filter: scheduled > 2013-01-01", PRINT],
        ),
        (
            "a comma within braces",
            &[READ, "- compute: {x: round(dep_delay, 2)}", PRINT],
        ),
        (
            "an aggregate as a call",
            &[READ, "- combine: {fields: {total: sum(dep_delay)}}", PRINT],
        ),
        (
            "a fixed month",
            &[READ, "- window: {fixed: {size: 1month}}", count, PRINT],
        ),
        (
            "a window below its combine",
            &[READ, count, "- window: {fixed: {size: 1h}}", PRINT],
        ),
        (
            "a window above a lookup",
            &[
                READ,
                "  name: all",
                "- window: {fixed: {size: 1h}}",
                "- join: {with: all, on: origin, rule: latest}",
                count,
                PRINT,
            ],
        ),
        (
            "a window below a join by window",
            &[
                READ,
                "  name: all",
                "- join: {with: all, on: origin}",
                "- window: {fixed: {size: 1h}}",
                count,
                PRINT,
            ],
        ),
        (
            "a joined field",
            &[
                READ,
                "  name: all",
                "- read: {type: csv, path: empty.csv}",
                "- join: {with: all, on: origin}",
                "- select: [dep_delay]",
                PRINT,
            ],
        ),
        ("no output", &[READ, count]),
        (
            "two at once",
            &[
                READ,
                "- window: {fixed: {sise: 1h}}",
                "- wirte: {type: csv, path: out.csv}",
            ],
        ),
    ];
    let messages = cases.iter().map(|(title, steps)| {
        let folder = flights().job(steps);
        let message = folder.panewise(&["check", "job.yaml"]).unwrap_err();
        assert_eq!(folder.panewise(&["run", "job.yaml"]), Err(message.clone()));
        format!("# {title}\n{message}")
    });
    insta::assert_snapshot!(Vec::from_iter(messages).join("\n"));
}

#[test]
fn an_output_is_never_an_input() {
    let check = |read: &str, write: &str| {
        let folder = Folder::new();
        let (root, name) = (
            folder.0.path().to_owned(),
            folder.0.path().file_name().unwrap().to_owned(),
        );
        std::fs::create_dir(root.join("in")).unwrap();
        let write = write
            .replace("ROOT", root.to_str().unwrap())
            .replace("NAME", name.to_str().unwrap());
        let steps = [
            format!("- read: {{type: csv, {read}}}"),
            format!("- write: {{type: csv, {write}}}"),
        ];
        let folder = folder
            .with("in/jan.csv", "n\n1\n")
            .job(&[&steps[0], &steps[1]]);
        folder.panewise(&["check", "job.yaml"]).map(drop)
    };
    for (read, write) in [
        ("path: in/*.csv", "path: ROOT/in/jan.csv"),
        ("path: in/*.csv", "path: ../NAME/in/new.csv"),
        ("path: in/**", "path: in/new/all.csv"),
        ("path: in/../*/j*.csv", "path: in/jan.csv"),
        ("path: '*/../in/*.csv'", "path: in/jan.csv"),
        ("path: in/*2.csv, mode: watch", "path: in, parts: true"),
        ("path: in/**", "path: in/done, parts: true"),
        ("path: in/*.csv, mode: watch, rejects: in", "path: '-'"),
    ] {
        assert!(
            check(read, write)
                .unwrap_err()
                .contains("the job's own inputs"),
            "{read} {write}"
        );
    }
    for (read, write) in [
        ("path: in/*", "path: in/done, parts: true"),
        ("path: in/jan.csv", "path: in, parts: true"),
        ("path: in/*, mode: watch, rejects: in/bad", "path: '-'"),
    ] {
        assert_eq!(check(read, write), Ok(()));
    }
}

#[test]
fn a_window_is_refused_only_where_it_would_do_nothing() {
    let (window, count) = (
        "- window: {fixed: {size: 1h}}",
        "- combine: {by: [origin], fields: [count]}",
    );
    let check = |steps: &[&str]| {
        flights()
            .job(&[&[READ, "  name: all"], steps, &[PRINT]].concat())
            .panewise(&["check", "job.yaml"])
    };
    let (lookup, discard) = (
        "- join: {with: all, on: origin, rule: latest}",
        "- write: {type: discard}",
    );
    let refused: &[(&[&str], &str)] = &[
        (&[count, window, "- with_panes"], "no step below"),
        (
            &[count, window, discard, count, "  from: all"],
            "no step below",
        ),
        (
            &[window, lookup, "- window: {too_late: drop}", count],
            "out of their windows",
        ),
        (
            &[
                window,
                lookup,
                "  name: looked",
                "- join: {with: looked, on: origin}",
            ],
            "out of their windows",
        ),
        (
            &["- window: {sliding: {size: 90d, period: 1month}}", count],
            "no fixed size",
        ),
        (
            &["- window: {sliding: {size: 2d, period: 1d}}", window, count],
            "once for every sliding window",
        ),
        (
            &["- window: {fixed: {size: 1h}, lateness: 1y}", count],
            "no fixed size",
        ),
    ];
    for (steps, cause) in refused {
        assert!(check(steps).unwrap_err().contains(cause), "{steps:?}");
    }
    assert!(
        !check(&[count, window, "- combnie: {by: origin}"])
            .unwrap_err()
            .contains("no step below")
    );
    check(&[window, count, window, discard, count]).unwrap();
    check(&[
        "- window: {sliding: {size: 2d, period: 1d}}",
        count,
        "- window: global",
        count,
    ])
    .unwrap();
    check(&[window, lookup, "- window: global", count]).unwrap();
    check(&[
        window,
        count,
        window,
        "  name: totals",
        window,
        "  from: all",
        "- join: {with: totals, on: origin}",
    ])
    .unwrap();
}

#[test]
fn no_row_is_blamed_for_a_mistake_in_the_job() {
    for (steps, cause) in [
        (
            "- filter: formatTime(scheduled, '%Q') == ''",
            "is not a pattern",
        ),
        (
            "- filter: scheduled.getHours('Europe/Berln') > 1",
            "no time zone",
        ),
        (
            "- filter: scheduled + duration('1month') > scheduled",
            "no fixed size",
        ),
        ("- filter: origin.matches(r'${V:-\\d}')", "write it without"),
        (
            "  name: a\n- compute: {a_origin: 1}\n- join: {with: a, on: origin}",
            "two columns `a_origin`",
        ),
    ] {
        let message = flights()
            .job(&[READ, steps, PRINT])
            .panewise(&["check", "job.yaml"])
            .unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_fault_of_an_input_is_found_before_a_job_is_packed() {
    let with = |path: &str| {
        let read = format!("- read: {{type: csv, path: {path}}}");
        let folder =
            Folder::new()
                .with("in.csv", "a,b,b\n1,2,3\n")
                .job(&[&read, "- filter: b > 0", PRINT]);
        folder.run_on(&["--runner", "flink", "--explain"])
    };
    assert!(with("in.csv").unwrap_err().contains("two columns for `b`"));
    with("/on/the/cluster.csv").unwrap();
}

#[test]
fn a_file_beyond_a_limit_is_refused() {
    let aliases = String::from_iter((1..60).map(|level| {
        format!(
            "l{level}: &l{level} [*l{0}, *l{0}, *l{0}, *l{0}]\n",
            level - 1
        )
    }));
    let deep = String::from_iter(
        (1..9000).map(|level| format!("l{level}: &l{level} [*l{}]\n", level - 1)),
    );
    let filter = |text: String| format!("steps:\n{READ}\n- filter: {text}\n{PRINT}");
    let joins = String::from_iter(
        (0..90).map(|n| format!("  name: s{n}\n- join: {{with: s{n}, on: origin}}\n")),
    );
    for (file, cause) in [
        (
            format!("steps:\n{READ}\n{joins}{PRINT}"),
            "more than 100000 fields",
        ),
        (
            format!("l0: &l0 x\n{aliases}"),
            "once its aliases are expanded",
        ),
        (format!("l0: &l0 x\n{deep}"), "nested more than 64 deep"),
        ("steps: &all [*all]".into(), "that contains it"),
        (format!("{}x", "- ".repeat(200_000)), "job.yaml:1: "),
        ("#".repeat(2 << 20), "limit of 1 MiB"),
        (
            format!("steps:\n{}", "- final_values\n".repeat(201)),
            "more than 200 steps",
        ),
        (filter(format!("1{}", "+1".repeat(1900))), "Recursion limit"),
        (
            filter(format!("{}1{}", "(".repeat(1900), ")".repeat(1900))),
            "not a valid expression",
        ),
        (filter("1".repeat(5000)), "limit of 4000 bytes"),
    ] {
        let message = flights()
            .with("job.yaml", file)
            .panewise(&["check", "job.yaml"])
            .unwrap_err();
        assert!(message.contains(cause), "{cause}: {message}");
    }
}

#[test]
fn a_value_that_does_not_fit_fails_the_job() {
    for (step, cause) in [
        (
            "- filter: orign == 'JFK'",
            "there is no field `orign`; did you mean `origin`?",
        ),
        (
            "- filter: delay == 2.5",
            "`2,5` is not a number; a comma could mark decimals or thousands, so state `decimal_comma`",
        ),
        (
            "- combine: {fields: {most: {max: delay}}}",
            "`2,5` is not a number",
        ),
        (
            "- compute: {both: origin + origin}",
            "to join text, write `string(a) + b`",
        ),
        ("- compute: {at: timestamp(20130131)}", "may be a date"),
        (
            "- compute: {at: timestamp(1359590400000)}",
            "use `timestamp_ms(…)`",
        ),
        (
            "- compute: {at: timestamp('2013111 10:00')}",
            "is not a valid time",
        ),
        (
            "- combine: {fields: {most: {max: \"'100us'\"}}}",
            "`100us` is not a number",
        ),
        ("- filter: origin", "`JFK` is neither true nor false"),
    ] {
        let folder = Folder::new()
            .with("in.jsonl", r#"{"origin":"JFK","delay":"2,5"}"#)
            .job(&["- read: {type: jsonl, path: in.jsonl}", step, PRINT]);
        let message = folder.run_on(&[]).unwrap_err();
        assert!(
            message.contains("(job.yaml:3): in `")
                && message.contains("`, for in.jsonl, line 1: ")
                && message.contains(cause),
            "{message}"
        );
    }
}

#[test]
fn a_bad_value_is_named_with_its_line_in_any_piece_of_a_file() {
    let rows = "2026-05-01,\"a\nb\",1\n\n".repeat(40_000);
    let folder = Folder::new()
        .with(
            "in.csv",
            format!("Sales\nday,note,price\n{rows}2026-05-02,c,free\n"),
        )
        .job(&[
            "- read: {type: csv, path: in.csv, event_time: day}",
            "- select: [price]",
            "- combine: {fields: {total: {sum: price}}}",
            PRINT,
        ]);
    for workers in ["1", "3"] {
        let message = folder.run_on(&["--parallelism", workers]).unwrap_err();
        assert!(
            message.contains("in `price`, for in.csv, line 120003: `free` is not a number"),
            "{message}"
        );
    }
}

#[test]
fn a_row_without_a_time_is_a_bad_record() {
    let with = |options: &str| {
        let read = format!("- read: {{type: csv, path: in.csv, event_time: at, {options}}}");
        Folder::new().with("in.csv", "at,seen\n2026-05-01,2026-05-01\nsoon,2026-05-01\n,2026-05-01\n2026-05-02,never\n2026-05-03,2026-05-03\n").job(&[&read, "- select: [at]", PRINT])
    };
    let message = with("").run_on(&[]).unwrap_err();
    assert!(
        message.contains("in.csv, line 3, column at: ") && message.contains("`rejects`"),
        "{message}"
    );
    let folder = with("rejects: bad.csv, replay: 0s, clock: seen");
    assert_eq!(folder.run(), ["at", "2026-05-01", "2026-05-03"]);
    let rejects = std::fs::read_to_string(folder.0.path().join("bad.csv")).unwrap();
    let places = rejects
        .lines()
        .map(|line| Vec::from_iter(line.split(',').take(3)).join(" "));
    assert_eq!(
        Vec::from_iter(places),
        [
            "input line column",
            "in.csv 3 at",
            "in.csv 4 at",
            "in.csv 5 seen"
        ]
    );
}

#[test]
fn a_number_and_a_time_have_no_least() {
    let folder = Folder::new().with("in.csv", "n\n5\n2026-05-01\n7\n").job(&[
        "- read: {type: csv, path: in.csv}",
        "- combine: {fields: {least: {min: n}}}",
        PRINT,
    ]);
    for runner in crate::RUNNERS {
        let message = folder
            .run_on(&["--runner", runner, "--batch-size", "1"])
            .unwrap_err();
        assert!(
            message.contains("`min(n)` has met more than one of numbers, times"),
            "{message}"
        );
    }
}

#[test]
fn an_array_is_not_json_lines() {
    for array in ["[\n  {\"n\": 1}\n]", r#"[{"n": 1}]"#] {
        let folder = Folder::new()
            .with("in.json", array)
            .job(&["- read: {type: jsonl, path: in.json}", PRINT]);
        assert!(
            folder
                .run_on(&[])
                .unwrap_err()
                .contains("if the file is one JSON array")
        );
    }
}
