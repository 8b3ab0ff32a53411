//! Functions that parse text, and the zones that times keep.

use crate::{Folder, job_over};

const BERLIN: &str = "zone: Europe/Berlin";

/// Returns a job that evaluates an expression for one row, whose field `x` is `text`.
fn evaluating(expression: &str, text: &str, options: &str) -> Folder {
    let content = format!("id,x\na,\"{}\"\n", text.replace('"', "\"\""));
    let select = format!("- select: {{id, y: '{expression}'}}");
    job_over("csv", &content, options, &[&select])
}

#[track_caller]
fn assert_values(text: &str, options: &str, cases: &[(&str, &str)]) {
    for (expression, expected) in cases {
        let rows = evaluating(expression, text, options).run();
        assert_eq!(rows[1..], [format!("a,{expected}")], "{expression}");
    }
}

#[test]
fn capture_gives_text_a_list_or_a_map() {
    let cases = [
        (r#"x.capture(r"\d+")"#, "404"),
        (r#"x.capture(r"in (\d+)ms") * 2"#, "50"),
        (r#"x.capture(r"(\w+) (/\S+)")[1]"#, "/cart"),
        (r#"x.capture(r"(?P<verb>\w+) (?P<path>\S+)").verb"#, "GET"),
        (r#"x.capture("POST") == null"#, "true"),
    ];
    assert_values("GET /cart 404 in 25ms", "", &cases);
    evaluating(r#"x.capture("(")"#, "a", "").assert_fails(&["the pattern is not valid"]);
}

#[test]
fn named_groups_are_csv_columns_even_if_the_first_row_does_not_match() {
    let capture = r#"- compute: {m: 'line.capture(r"(?P<code>\d+)")'}"#;
    let job = job_over("csv", "id,line\n1,junk\n2,GET 200\n", "", &[capture]);
    assert_eq!(job.run(), ["id,line,m_code", "1,junk,", "2,GET 200,200"]);
}

#[test]
fn a_result_that_is_too_large_for_a_decimal_is_a_float() {
    let cases = [
        ("x * x > 1e57 && x * x < 3e57", "true"),
        ("x + x == 1e29", "true"),
        ("-x - x == -1e29", "true"),
    ];
    assert_values("5e28", "", &cases);
    evaluating("x / 0", "5", "").assert_fails(&["is divided by zero"]);
}

#[test]
fn parse_json_gives_nested_values() {
    let cases = [
        ("parseJson(x).tags[1]", "b"),
        ("parseJson(x).size.width + 1", "3.5"),
        ("parseJson(x).id", "12345678901234567890123"),
    ];
    let text = r#"{"tags": ["a", "b"], "size": {"width": 2.5}, "id": 12345678901234567890123}"#;
    assert_values(text, "", &cases);
    evaluating("parseJson(x)", "{oops", "").assert_fails(&["line 2", "not valid JSON"]);
}

#[test]
fn parse_time_uses_the_offset_or_the_stated_zone_or_that_of_the_input() {
    let local = r#"parseTime(x, "%y%m%d %Hh%M")"#;
    let in_tokyo = r#"parseTime(x, "%y%m%d %Hh%M", "Asia/Tokyo")"#;
    assert_values("260501 10h30", "", &[(local, "2026-05-01T10:30:00Z")]);
    let cases = [
        (local, "2026-05-01T08:30:00Z"),
        (in_tokyo, "2026-05-01T01:30:00Z"),
    ];
    assert_values("260501 10h30", BERLIN, &cases);
    let with_offset = r#"parseTime(x, "%d.%m.%Y %H:%M %z")"#;
    let cases = [(with_offset, "2026-05-01T15:30:00Z")];
    assert_values("01.05.2026 10:30 -0500", BERLIN, &cases);
    evaluating(local, "May", "").assert_fails(&["line 2", "not a time in the format"]);
    evaluating(local, "260329 02h30", BERLIN).assert_fails(&["line 2", "skip"]);
}

#[test]
fn parse_time_reads_a_time_that_is_marked_as_utc_in_utc() {
    let cases = [
        ("260501T1030Z", r#"parseTime(x, "%y%m%dT%H%MZ")"#),
        ("260501 1030 GMT", r#"parseTime(x, "%y%m%d %H%M GMT")"#),
        ("[260501 1030Z]", r#"parseTime(x, "[%y%m%d %H%MZ]")"#),
        (
            "260501 1230 GMT +2",
            r#"parseTime(x, "%y%m%d %H%M GMT +2")"#,
        ),
        ("260501 1030 UTC", r#"parseTime(x, "%y%m%d %H%M UTC")"#),
        (
            "260501 1130 GMT+0100",
            r#"parseTime(x, "%y%m%d %H%M GMT%z")"#,
        ),
    ];
    for (text, call) in cases {
        assert_values(text, BERLIN, &[(call, "2026-05-01T10:30:00Z")]);
    }
}

#[test]
fn parse_time_reads_fractions_epoch_seconds_and_the_starts_of_periods() {
    let cases = [
        (
            "2026-03-01 12:00:01.123456",
            "%F %T.%f",
            "2026-03-01T12:00:01.123456Z",
        ),
        (
            "2026-03-01 12:00:01.123456",
            "%F %T%.f",
            "2026-03-01T12:00:01.123456Z",
        ),
        (
            "2026-03-01 12:00:01:123456 +0100",
            "%F %T:%f %z",
            "2026-03-01T11:00:01.123456Z",
        ),
        ("1700000000", "%s", "2023-11-14T22:13:20Z"),
        ("2026-03-01 3 PM", "%F %I %p", "2026-03-01T15:00:00Z"),
        ("2026-03-01 +0100", "%F %z", "2026-02-28T23:00:00Z"),
        ("2026-03", "%Y-%m", "2026-03-01T00:00:00Z"),
        ("2026-060", "%Y-%j", "2026-03-01T00:00:00Z"),
        ("2026-W10", "%G-W%V", "2026-03-02T00:00:00Z"),
        ("2026-Q2", "%Y-Q%q", "2026-04-01T00:00:00Z"),
        ("2026", "%Y", "2026-01-01T00:00:00Z"),
    ];
    for (text, pattern, expected) in cases {
        let call = format!(r#"parseTime(x, "{pattern}")"#);
        assert_values(text, "", &[(&call, expected)]);
    }
}

#[test]
fn parse_time_refuses_zone_abbreviations_and_leftover_text() {
    let text = "2026-03-01 12:00 EST";
    evaluating(r#"parseTime(x, "%F %R %Z")"#, text, "").assert_fails(&["`%Z` is ambiguous"]);
    evaluating(r#"parseTime(x, "%F %R")"#, text, "").assert_fails(&["after the end"]);
    let with_zone = r#"parseTime(x, "%F %R EST", "America/New_York")"#;
    assert_values(text, "", &[(with_zone, "2026-03-01T17:00:00Z")]);
}

#[test]
fn patterns_and_split_know_unicode() {
    let cases = [
        (r#"x.matches("(?i)^émile")"#, "true"),
        (r#"x.matches(r"^\p{Lu}+.$")"#, "true"),
        (r#"x.matches("^.{6}$")"#, "true"),
        // As in RE2, `\d` matches only ASCII digits.
        (r#"x.matches(r"\d")"#, "false"),
        (r#"size(x.split(""))"#, "6"),
        (r#"x.split("")[0]"#, "É"),
    ];
    assert_values("ÉMILE٣", "", &cases);
}

#[test]
fn a_time_keeps_its_zone_through_conversion_and_addition() {
    let cases = [
        ("timestamp(x)", "2026-04-30T22:30:00Z"),
        ("timestamp(x).getDate()", "1"),
        (r#"timestamp(x).getDate("UTC")"#, "30"),
        (r#"(x + duration("1h")).getHours()"#, "1"),
        (r#"(duration("1h") + timestamp(x)).getHours()"#, "1"),
        (
            r#"formatTime(timestamp(x) - duration("10m"), "%F %R")"#,
            "2026-05-01 00:20",
        ),
    ];
    assert_values("2026-05-01 00:30", BERLIN, &cases);
}

#[test]
fn a_time_keeps_its_zone_through_min_and_a_calendar_window() {
    let content = "at\n2026-05-01 23:30\n2026-05-01 00:30\n2026-05-02 00:10\n";
    let steps = [
        "- window: {calendar: {unit: day, zone: Europe/Berlin}}",
        "- combine: {fields: {first: {min: at}, last: {max: timestamp(at)}}}",
        r#"- select: {day: 'formatTime(window_start, "%F")', first: 'formatTime(first, "%R")', last: last.getHours()}"#,
    ];
    let options = format!("{BERLIN}, event_time: at");
    assert_eq!(
        job_over("csv", content, &options, &steps).run(),
        [
            "day,first,last",
            "2026-05-01,00:30,23",
            "2026-05-02,00:10,0"
        ]
    );
}

#[test]
fn a_filter_can_tell_which_text_will_parse() {
    let cases = [
        ("isJson(x)", "false"),
        (r#"isJson("[" + string(2) + "]")"#, "true"),
        (r#"isJson("")"#, "false"),
        (r#"isTime(x, "%d.%m.%Y")"#, "true"),
        (r#"isTime(x, "%m.%d.%Y", "Europe/Berlin")"#, "false"),
        (r#"isTime("", "%Y")"#, "false"),
    ];
    assert_values("31.01.2026", "", &cases);
    evaluating(r#"isTime(x, "%Q")"#, "a", "").assert_fails(&["is not a pattern"]);
    evaluating(r#"isTime(x, "%Y", "Berlin")"#, "a", "").assert_fails(&["Berlin"]);
}

#[test]
fn the_greatest_of_some_dates_is_a_date_in_any_zone() {
    let combine = "- combine: {fields: {first: {min: day}, last: {max: day}}}";
    let content = "id,day\na,2026-03-31\nb,09.02.2026\n";
    let options = format!("{BERLIN}, dates: day_first");
    let rows = job_over("csv", content, &options, &[combine]).run();
    assert_eq!(rows, ["first,last", "2026-02-09,2026-03-31"]);
}
