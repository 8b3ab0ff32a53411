//! The flights sample as people save it, through a job file and through the typed reader.

use std::io::Read;

use panewise::chrono::{DateTime, TimeDelta, Utc};
use panewise::prelude::*;
use panewise::time::DateOrder;

use crate::{Folder, PRINT};

#[derive(serde::Deserialize)]
struct Flight {
    scheduled: Timestamp,
    origin: String,
    dep_delay: f64,
}

/// Its columns are `scheduled`, `origin` and `dep_delay`. The delays have decimals, and one airport
/// an accent.
fn sample() -> Vec<(DateTime<Utc>, String, String)> {
    let mut text = String::new();
    flate2::read::GzDecoder::new(&include_bytes!("../../../examples/data/flights-week.csv.gz")[..])
        .read_to_string(&mut text)
        .unwrap();
    let rows = Vec::from_iter(
        text.lines()
            .take(1500)
            .map(|line| Vec::from_iter(line.split(','))),
    );
    let [time, origin, delay] = ["scheduled", "origin", "dep_delay"]
        .map(|name| rows[0].iter().position(|own| *own == name).unwrap());
    Vec::from_iter(rows[1..].iter().map(|row| {
        (
            row[time].parse().unwrap(),
            row[origin].replace("LGA", "LGÄ"),
            format!("{}.5", row[delay]),
        )
    }))
}

fn saved(header: &str, row: impl Fn(DateTime<Utc>, &str, &str) -> String) -> String {
    String::from_iter(
        [format!("{header}\n")].into_iter().chain(
            sample()
                .iter()
                .map(|(time, origin, delay)| row(*time, origin, delay) + "\n"),
        ),
    )
}

fn with_dates(format: &str, hours: i64) -> String {
    saved("scheduled,origin,dep_delay", |time, origin, delay| {
        format!(
            "{},{origin},{delay}",
            (time + TimeDelta::hours(hours)).format(format)
        )
    })
}

type Setting = (&'static str, fn(Csv<Flight>) -> Csv<Flight>);
const NONE: Setting = ("", |file| file);

/// The answer of each reader.
fn answers(file: &[u8], (option, state): Setting) -> [Result<Vec<String>, String>; 2] {
    let folder = Folder::new().with("in.csv", file).job(&[
        &format!("- read: {{type: csv, path: in.csv, event_time: scheduled, {option}}}"),
        "- window: {fixed: {size: 1h}}",
        "- combine: {by: origin, fields: {total: {sum: dep_delay}}}",
        "- select: {window_start, origin, total: double(total)}",
        PRINT,
    ]);
    let pipeline = Pipeline::new();
    let flights = pipeline.read(
        state(Csv::new(folder.0.path().join("in.csv"))).event_time(|flight| flight.scheduled),
    );
    let totals = flights
        .map(|flight| (flight.origin, flight.dep_delay))
        .window_into(Window::fixed(hours(1)))
        .sum_per_key();
    let totals = totals
        .map_with(|(origin, total), info| format!("{},{origin},{total}", info.window.start))
        .collect();
    let typed = pipeline
        .run(&RunOptions::default())
        .map_err(|error| error.to_string())
        .map(|_| {
            let mut rows = totals.take();
            rows.sort();
            rows
        });
    [folder.run_on(&[]).map(|lines| lines[1..].to_vec()), typed]
}

#[test]
fn each_gives_the_clean_answer_or_names_the_option_that_does() {
    let clean = with_dates("%FT%TZ", 0);
    let [expected, typed] = answers(clean.as_bytes(), NONE);
    assert!(
        expected == typed && expected.as_ref().unwrap().len() > 90,
        "{expected:?} {typed:?}"
    );
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        Vec::from_iter(format!("\u{feff}{clean}").encode_utf16().flat_map(bytes))
    };
    let same: [Vec<u8>; 13] = [
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).into(),
        clean.replace(',', ";").into(),
        clean.replace(',', "\t").into(),
        clean.replace(',', " , ").into(),
        saved("DEP DELAY,Origin,Scheduled", |time, origin, delay| {
            format!("{delay},\"{origin}\",{time}")
        })
        .into(),
        format!("Flights, as of January\n\n{clean}").into(),
        format!("Flights;;\n;;\n{}", clean.replace(',', ";")).into(),
        clean.replace('\n', "\n\n,,\n").into(),
        with_dates("%Y/%m/%d %H:%M", 0).into(),
        with_dates("%d %b %Y %I:%M %p", 0).into(),
        with_dates("%F %T-05:00", -5).into(),
    ];
    for (index, file) in same.iter().enumerate() {
        assert_eq!(
            answers(file, NONE),
            [expected.clone(), expected.clone()],
            "file {index}"
        );
    }
    let ambiguous: [(Vec<u8>, Setting); 4] = [
        (
            with_dates("%d.%m.%Y %H:%M", 0).into(),
            ("dates: day_first", |file| file.dates(DateOrder::DayFirst)),
        ),
        (
            with_dates("%-m/%-d/%Y %H:%M", 0).into(),
            ("dates: month_first", |file| {
                file.dates(DateOrder::MonthFirst)
            }),
        ),
        (
            clean.replace(',', ";").replace('.', ",").into(),
            ("decimal_comma: true", Csv::decimal_comma),
        ),
        (
            clean.chars().map(|letter| letter as u8).collect(),
            ("encoding: windows-1252", |file| {
                file.encoding("windows-1252")
            }),
        ),
    ];
    for (file, option) in ambiguous {
        let name = format!("`{}`", option.0.split(':').next().unwrap());
        answers(&file, NONE).into_iter().for_each(|answer| {
            assert!(
                answer.as_ref().is_err_and(|error| error.contains(&name)),
                "{name}: {answer:?}"
            )
        });
        assert_eq!(
            answers(&file, option),
            [expected.clone(), expected.clone()],
            "{name}"
        );
    }
    let zone: Setting = ("zone: America/New_York", |file| {
        file.zone("America/New_York".parse().unwrap())
    });
    assert_eq!(
        answers(with_dates("%F %R", -5).as_bytes(), zone),
        [expected.clone(), expected]
    );
}
