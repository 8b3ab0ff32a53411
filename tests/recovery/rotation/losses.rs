//! The errors for lines that rotation may have put out of the job's reach.

use std::fs;
use std::time::SystemTime;

use panewise::prelude::*;

use super::LogFolder;

#[test]
fn the_error_for_a_removed_log_names_the_log_and_its_folder() {
    let folder = LogFolder::already_read("a\n");
    fs::remove_file(folder.path("app.log")).unwrap();
    let error = folder.follow().error();
    let searched = format!("is not in {},", folder.0.path().display());
    assert!(
        error.contains("app.log has been rotated out of reach") && error.contains(&searched),
        "{error}"
    );
}

#[test]
fn a_gap_in_the_rotation_numbers_is_an_error() {
    let cases: [(&[&str], u32); 4] = [
        (&["app.log.3", "app.log.1"], 2),
        (&["app.log.3", "app.log.2"], 1),
        (&["app.log.2"], 1),
        (&["app.log.1", "app.log.3"], 2),
    ];
    // The jobs run together, because each waits for its gap to close.
    let jobs = cases.map(|(names, missing)| {
        let folder = LogFolder::already_read("a\n");
        folder.rotate_to(names);
        (folder.follow(), folder, missing)
    });
    for (job, _folder, missing) in jobs {
        let error = job.error();
        let expected = format!("number {missing} is missing");
        assert!(error.contains(&expected), "{error}");
    }
}

#[test]
fn a_gap_that_a_rotation_in_progress_closes_is_no_error() {
    let folder = LogFolder::already_read("a\n");
    folder.rotate_to(&["app.log.3", "app.log.1"]);
    folder.append("app.log", "b\n");
    let job = folder.follow();
    assert!(job.lines.recv_timeout(millis(300)).is_err());
    fs::rename(folder.path("app.log.1"), folder.path("app.log.2")).unwrap();
    folder.rename_log("app.log.1");
    job.expect(["app.log.3", "app.log.1", "b"]).stop();
}

#[test]
fn dates_and_earlier_gaps_are_no_error() {
    for names in [
        ["app.log.5", "app.log.6"],
        ["app.log.20270101", "app.log.20270105"],
        ["app.log.30-Jan-2027", "app.log.02-Feb-2027"],
        ["app.log-2027-January-02", "app.log-2027-March-02"],
        ["app-30-Jan-2027.log", "app-02-Feb-2027.log"],
    ] {
        let folder = LogFolder::already_read("a\n");
        folder.rotate_to(&names);
        folder.append("app.log.may", "not a date\n");
        folder.append("app.log", "b\n");
        folder.follow().expect(names).expect(["b"]).stop();
    }
}

#[test]
fn the_error_for_an_unreadable_archive_names_the_file_and_its_format() {
    let folder = LogFolder::already_read("a\n");
    folder.append("app.log.1.xz", "compressed");
    fs::remove_file(folder.path("app.log")).unwrap();
    let error = folder.follow().error();
    assert!(
        error.contains("app.log.1.xz") && error.contains("the xz format"),
        "{error}"
    );
}

#[test]
fn a_copy_of_a_repetitive_log_that_may_hide_a_truncation_is_an_error() {
    let folder = LogFolder::already_read(&"ping\n".repeat(2));
    folder.append("app.log", "ping\n");
    folder.copy_and_truncate("app.log.1");
    folder.append("app.log", &"ping\n".repeat(4));
    let error = folder.follow().error();
    assert!(
        error.contains("app.log.1") && error.contains("emptied and refilled"),
        "{error}"
    );
}

#[test]
fn a_file_that_may_be_a_rotation_or_another_log_is_an_error() {
    let folder = LogFolder::already_read("a\n");
    folder.rename_log("app-1.log");
    folder.append("app.log", "b\n");
    folder.append("app-2.log", "whose?\n");
    let later = SystemTime::now() + secs(1);
    folder.open("app-2.log").set_modified(later).unwrap();
    let error = folder.follow().error();
    assert!(
        error.contains("app-2.log has been rotated out of"),
        "{error}"
    );
}
