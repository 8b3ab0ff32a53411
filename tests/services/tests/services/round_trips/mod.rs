//! Job files send values of every type between each pair of formats. Each value arrives equal, or is
//! refused where [`may_refuse`] says so. Set `SEED` to try other values.

mod formats;
mod parquet;
mod values;

use panewise::prelude::*;
use panewise::source::Reject;

use self::formats::{FORMATS, Format, Store};
use self::values::{Case, Kind, cases};
use crate::support::*;

/// Returns whether a job may refuse to send a value from one format to another.
fn may_refuse(case: &Case, from: &Format, to: &Format) -> bool {
    // CSV has a list as JSON text, which the job would have to parse.
    let is_unparsed_list = case.kind == Kind::List
        && from.name == "CSV"
        && matches!(to.name, "PostgreSQL" | "Kafka with Avro" | "Parquet");
    is_unparsed_list || !(to.holds)(case)
}

/// Sends the cases in `source` to another format, and returns a line for each that goes wrong.
fn send(cases: &[&Case], source: &dyn Store, from: &Format, to: &Format) -> Vec<String> {
    let folder = TempDir::new().unwrap();
    let destination = (to.create)(folder.path());
    let kinds = Kind::ALL
        .into_iter()
        .filter(|&kind| (from.has_kind)(kind) && (to.has_kind)(kind));
    let columns: Vec<_> = kinds.map(Kind::column).collect();
    let steps = [
        format!("read: {{{}}}", source.read_options()),
        format!("select: [id, {}]", columns.join(", ")),
        format!(
            "write: {{{}, rejects: rejects.csv}}",
            destination.write_options()
        ),
    ];
    let pair = format!("{} to {}", from.name, to.name);
    spawn_job_file(&folder, &steps.each_ref().map(String::as_str))
        .and_then(|job| job.wait())
        .unwrap_or_else(|error| panic!("{pair}: {error}"));

    let rows = destination.rows();
    let rejects = read(Csv::<Reject>::new(folder.path().join("rejects.csv"))).unwrap();
    assert_eq!(rows.len() + rejects.len(), cases.len(), "{pair}");
    // CSV has one spelling for null and for empty text.
    let is_empty_null = from.name == "CSV" || to.name == "CSV";
    let mut faults = Vec::new();
    for case in cases.iter().filter(|case| (to.has_kind)(case.kind)) {
        let id = Some(case.id.to_string());
        match rows.iter().find(|row| row["id"] == id) {
            Some(row) if case.matches(row, is_empty_null) => {}
            Some(row) => {
                let arrived: Vec<_> = row.iter().filter(|(_, value)| value.is_some()).collect();
                faults.push(format!("{pair}: {case:?} arrives as {arrived:?}"));
            }
            None if may_refuse(case, from, to) => {}
            None => faults.push(format!("{pair}: {case:?} is refused")),
        }
    }
    faults
}

/// Sends the cases that a format holds to every format, with all the jobs running at once.
fn send_from(from: &Format, cases: &[Case]) -> Vec<String> {
    let folder = TempDir::new().unwrap();
    let cases: Vec<_> = cases
        .iter()
        .filter(|case| (from.has_kind)(case.kind) && (from.holds)(case))
        .collect();
    let source = (from.create)(folder.path());
    source.fill(&cases);
    std::thread::scope(|scope| {
        let jobs = FORMATS
            .each_ref()
            .map(|to| scope.spawn(|| send(&cases, &*source, from, to)));
        let faults = jobs.into_iter().flat_map(|job| job.join().unwrap());
        faults.collect()
    })
}

/// Checks the cases for which `is_chosen` holds, from each format that has any.
fn check(is_chosen: impl Fn(&Format, &Case) -> bool) {
    // The registry's database may lock up when two schemas come at once.
    let _servers = alone();
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut faults = Vec::new();
    for from in &FORMATS {
        let mut cases = cases(seed);
        cases.retain(|case| is_chosen(from, case));
        if !cases.is_empty() {
            faults.extend(send_from(from, &cases));
        }
    }
    assert!(faults.is_empty(), "SEED={seed}\n{}", faults.join("\n"));
}

fn is_long_json_number(from: &Format, case: &Case) -> bool {
    from.name.contains("JSON") && case.kind == Kind::Decimal && case.digit_count() > 15
}

#[test]
fn each_value_arrives_equal_or_is_refused() {
    check(|from, case| !is_long_json_number(from, case));
}

#[test]
fn a_long_number_from_json_keeps_its_digits() {
    check(is_long_json_number);
}
