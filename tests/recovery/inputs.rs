//! Resuming each kind of input, and noticing when it has changed.

use std::fs;
use std::io::Write;

use panewise::prelude::*;
use panewise::runner::Report;

use crate::support::{RUNNERS, Site, code, eventually};

#[derive(serde::Deserialize)]
struct Row {
    id: u32,
    note: String,
}

/// Rows that span several blocks, of which every thousandth is bad.
fn table(rows: u32) -> String {
    let rows = (0..rows).map(|id| {
        format!(
            "{};\"line\r\nbreak é\"\r\n",
            if id % 1000 == 999 {
                "x".into()
            } else {
                id.to_string()
            }
        )
    });
    "A title\r\nId;Note\r\n".to_owned() + &String::from_iter(rows)
}

#[test]
fn every_sort_of_file_resumes_in_the_middle_of_a_block_with_each_row_and_reject_once() {
    let text = table(14_000);
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(text.as_bytes()).unwrap();
    let utf16 = "\u{feff}"
        .encode_utf16()
        .chain(text.encode_utf16())
        .flat_map(u16::to_le_bytes)
        .collect();
    let files = [
        ("in.csv", format!("\u{feff}{text}").into_bytes()),
        ("in.csv.gz", gzip.finish().unwrap()),
        ("in.csv", utf16),
    ];
    for (turn, (name, bytes)) in files.into_iter().enumerate() {
        let (mut site, mut ids, mut lines) = (Site::new(), Vec::new(), Vec::new());
        fs::write(site.path(name), bytes).unwrap();
        site.options.batch_size = 100;
        for (run, stop_at) in [Some(1), Some(7000), None].into_iter().enumerate() {
            let pipeline = Pipeline::new();
            let source = Csv::new(site.path(name))
                .event_time(|_: &Row| Timestamp::EPOCH)
                .rate(if stop_at.is_some() { 20_000.0 } else { 1e9 });
            let (rows, rejects) = pipeline.read_with_rejects(source);
            let (rows, rejects) = (
                rows.filter(|row| row.note == "line\r\nbreak é")
                    .map(|row| row.id)
                    .collect(),
                rejects.collect(),
            );
            let job = pipeline
                .spawn(&site.on(RUNNERS[(run + turn) % 3], 1 + run).options)
                .unwrap();
            if let Some(read) = stop_at {
                eventually(|| job.report().read >= read);
                job.stop();
            }
            job.wait().unwrap();
            ids.extend(rows.take());
            lines.extend(
                rejects
                    .take()
                    .into_iter()
                    .map(|reject| reject.line.unwrap()),
            );
        }
        ids.sort();
        assert_eq!(
            ids,
            Vec::from_iter((0..14_000).filter(|id| id % 1000 != 999))
        );
        assert_eq!(
            lines,
            Vec::from_iter((1..=14).map(|thousands| thousands * 2000 + 1))
        );
    }
}

fn count(site: &Site) -> panewise::Result<(Report, Vec<u64>)> {
    let run = site.run(|pipeline| {
        pipeline
            .read(Text::new(site.path("*.txt")))
            .count_globally()
            .collect()
    });
    run.map(|(report, counts)| (report, counts.take()))
}

#[test]
fn a_finished_job_repeats_nothing_and_notices_a_changed_input() {
    let site = Site::new();
    let write = |name, text| fs::write(site.path(name), text).unwrap();
    write("a.txt", "one\ntwo\n");
    write("b.txt", "three\n");
    assert_eq!(count(&site).unwrap().1, [3]);
    let is_finished = || {
        count(&site).is_ok_and(|(report, counts)| {
            report.ending == Ending::AlreadyFinished && counts.is_empty()
        })
    };
    assert!(is_finished());

    for changed in ["one\ntwo\nmore\n", "one\n", "one\nTWO\n"] {
        write("a.txt", changed);
        fs::File::open(site.path("a.txt"))
            .unwrap()
            .set_modified(std::time::UNIX_EPOCH)
            .unwrap();
        assert!(
            site.message(&count(&site).unwrap_err())
                .starts_with("step `read` (HERE): DIR/a.txt: it has changed")
        );
    }
    // A copy with another date is the same input.
    write("a.txt", "one\ntwo\n");
    assert!(is_finished());
    write("c.txt", "");
    assert_eq!(code(count(&site)), "input_changed");
}

#[test]
fn a_bad_record_can_be_corrected_and_the_job_resumed() {
    let mut site = Site::new();
    site.options = site.options.with_checkpoint_interval(millis(1));
    let text = String::from_iter((0..60_000).map(|number| format!("{number}\n")));
    let run = |last: &str| {
        fs::write(site.path("in.jsonl"), format!("{text}{last}\n")).unwrap();
        let source = Jsonl::<u64>::new(site.path("in.jsonl"))
            .event_time(|_| Timestamp::EPOCH)
            .rate(400_000.0);
        site.run(|pipeline| pipeline.read(source).sum_globally().collect())
    };
    assert_eq!(
        run("oops").unwrap_err().kind(),
        panewise::ErrorKind::BadRecord
    );
    assert_eq!(run("60000").unwrap().1.take(), [1_800_030_000]);
}

#[test]
fn an_iterator_must_give_the_same_items_again() {
    let site = Site::new();
    let run = |items: u32| {
        site.run(|pipeline| pipeline.create(0..items).discard())
            .map(|(report, ())| report.ending)
    };
    assert_eq!(
        (run(5).unwrap(), run(5).unwrap()),
        (Ending::Completed, Ending::AlreadyFinished)
    );
    assert_eq!([code(run(4)), code(run(6))], ["input_changed"; 2]);
}

#[test]
fn a_stop_loses_nothing_that_a_live_input_has_handed_over() {
    for runner in RUNNERS {
        let mut site = Site::new();
        let mut run = |items: std::ops::Range<u64>, ends: bool| {
            let (pipeline, (sender, receiver)) = (
                Pipeline::new(),
                panewise::futures::channel::mpsc::unbounded(),
            );
            let total = pipeline
                .read(FromStream::new(receiver))
                .window_into(Window::global().trigger(Never))
                .sum_globally()
                .collect();
            items.for_each(|item| sender.unbounded_send(item).unwrap());
            let job = pipeline.spawn(&site.on(runner, 2).options).unwrap();
            if ends {
                drop(sender)
            } else {
                job.stop()
            }
            job.wait().unwrap();
            total.take()
        };
        assert_eq!(
            (run(0..20_000, false), run(20_000..20_001, true)),
            (vec![], vec![200_010_000])
        );
    }
}

#[test]
fn a_live_input_that_never_pauses_does_not_keep_a_stop_from_its_checkpoint() {
    let (site, pipeline) = (Site::new(), Pipeline::new());
    pipeline
        .read(FromStream::new(panewise::futures::stream::repeat(millis(
            1,
        ))))
        .for_each(std::thread::sleep);
    let job = pipeline
        .spawn(&site.options.clone().with_batch_size(1))
        .unwrap();
    job.stop();
    assert_eq!(job.wait().unwrap().checkpoints.count, 1);
}

#[test]
fn a_file_with_only_a_header_is_the_same_when_it_is_saved_again() {
    let site = Site::new();
    let run = |text, seconds| {
        fs::write(site.path("in.csv"), text).unwrap();
        fs::File::open(site.path("in.csv"))
            .unwrap()
            .set_modified(std::time::UNIX_EPOCH + secs(seconds))
            .unwrap();
        site.run(|pipeline| {
            pipeline
                .read(Csv::<Row>::new(site.path("in.csv")))
                .discard()
        })
        .map(|(report, ())| report.ending)
    };
    assert_eq!(
        (run("id,note\n", 1).unwrap(), run("id,note\n", 2).unwrap()),
        (Ending::Completed, Ending::AlreadyFinished)
    );
    assert_eq!(code(run("id,note\n1,x\n", 3)), "input_changed");
}

/// Following a log through rotations that happen faster than the job polls.
mod rotation {
    use std::fs::{self, File};
    use std::io::Write;
    use std::path::PathBuf;
    use std::sync::mpsc::{Receiver, channel};
    use std::time::SystemTime;

    use flate2::write::GzEncoder;
    use panewise::prelude::*;
    use panewise::runner::{Job, JobStatus};
    use tempfile::TempDir;

    use crate::support::eventually;

    /// A folder with the log `app.log`.
    struct LogFolder(TempDir);

    /// A job that follows the log, and the lines that it reads.
    struct Following {
        job: Job,
        lines: Receiver<String>,
    }

    impl LogFolder {
        /// Creates the log, and has a job read it and stop.
        fn already_read(text: &str) -> Self {
            let folder = Self(TempDir::new().unwrap());
            folder.append("app.log", text);
            folder.follow().expect(text.lines()).stop();
            folder
        }

        fn path(&self, name: &str) -> PathBuf {
            self.0.path().join(name)
        }

        fn open(&self, name: &str) -> File {
            let path = self.path(name);
            File::options()
                .create(true)
                .append(true)
                .open(path)
                .unwrap()
        }

        fn append(&self, name: &str, text: &str) {
            self.open(name).write_all(text.as_bytes()).unwrap();
        }

        fn modified(&self, name: &str) -> SystemTime {
            self.path(name).metadata().unwrap().modified().unwrap()
        }

        fn rename_log(&self, name: &str) {
            fs::rename(self.path("app.log"), self.path(name)).unwrap();
        }

        fn copy_and_truncate(&self, name: &str) {
            fs::copy(self.path("app.log"), self.path(name)).unwrap();
            fs::write(self.path("app.log"), "").unwrap();
        }

        /// Writes the name to the log and renames the log, once for each name.
        fn rotate_to(&self, names: &[&str]) {
            for name in names {
                self.append("app.log", &format!("{name}\n"));
                self.rename_log(name);
                // Dates order the files, and the file system's clock is coarse.
                std::thread::sleep(millis(15));
            }
        }

        /// Replaces a file with its archive, which keeps the file's date, as `gzip` does.
        fn gzip(&self, name: &str) {
            let mut archive = self.open(&format!("{name}.gz"));
            let text = fs::read(self.path(name)).unwrap();
            archive.write_all(&compress(&text)).unwrap();
            archive.set_modified(self.modified(name)).unwrap();
            fs::remove_file(self.path(name)).unwrap();
        }

        fn follow(&self) -> Following {
            let pipeline = Pipeline::new();
            let (sender, lines) = channel();
            pipeline
                .read(Text::new(self.path("app.log")).follow())
                .for_each(move |line| _ = sender.send(line));
            let options = RunOptions::default().with_checkpoint_dir(self.path("state"));
            let job = pipeline.spawn(&options).unwrap();
            Following { job, lines }
        }
    }

    impl Following {
        #[track_caller]
        fn expect<'a>(self, lines: impl IntoIterator<Item = &'a str>) -> Self {
            for line in lines {
                assert_eq!(self.lines.recv_timeout(secs(20)).unwrap(), line);
            }
            self
        }

        #[track_caller]
        fn stop(self) {
            self.job.stop();
            self.job.wait().unwrap();
            assert_eq!(self.lines.try_recv().ok(), None);
        }

        /// Returns the job's error, which must come before any line.
        #[track_caller]
        fn error(self) -> String {
            eventually(|| matches!(self.job.status(), JobStatus::Failed(_)));
            assert_eq!(self.lines.try_recv().ok(), None);
            self.job.wait().unwrap_err().to_string()
        }
    }

    fn compress(text: &[u8]) -> Vec<u8> {
        let mut archive = GzEncoder::new(Vec::new(), Default::default());
        archive.write_all(text).unwrap();
        archive.finish().unwrap()
    }

    #[test]
    fn archives_with_the_same_date_are_all_read_once() {
        let folder = LogFolder::already_read("a\n");
        let date = folder.modified("app.log");
        for (name, text) in [
            ("app.log.1", "b\n"),
            ("app.log.2", "c\n"),
            ("app.log.3", "d\n"),
        ] {
            folder.append("app.log", text);
            folder.open("app.log").set_modified(date).unwrap();
            folder.rename_log(name);
            folder.gzip(name);
        }
        folder.append("app.log", "e\n");
        folder.follow().expect(["b", "c", "d", "e"]).stop();

        folder.rename_log("app.log.4");
        folder.gzip("app.log.4");
        folder.append("app.log", "f\n");
        folder.follow().expect(["f"]).stop();
    }

    #[test]
    fn a_half_written_archive_is_waited_for() {
        let folder = LogFolder::already_read("a\n");
        let archive = compress(b"a\nb\n");
        let (start, end) = archive.split_at(12);
        folder.open("app.log.1.gz").write_all(start).unwrap();
        fs::remove_file(folder.path("app.log")).unwrap();
        folder.append("app.log", "c\n");
        let job = folder.follow();
        assert!(job.lines.recv_timeout(millis(300)).is_err());
        folder.open("app.log.1.gz").write_all(end).unwrap();
        job.expect(["b", "c"]).stop();
    }

    #[test]
    fn a_running_job_reads_every_line_of_a_burst_of_compressed_rotations() {
        let folder = LogFolder::already_read("first\n");
        let job = folder.follow();
        let lines: Vec<String> = (0..200).map(|number| format!("line {number}")).collect();
        for (number, line) in lines.iter().enumerate() {
            let name = format!("app.log.{number}");
            folder.append("app.log", &format!("{line}\n"));
            folder.rename_log(&name);
            folder.append("app.log", "");
            folder.gzip(&name);
            std::thread::sleep(millis(5));
        }
        job.expect(lines.iter().map(String::as_str)).stop();
    }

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
    fn a_truncated_log_that_starts_as_before_is_recognized_by_its_copy() {
        let folder = LogFolder::already_read("started\n");
        folder.append("app.log", "old\n");
        folder.copy_and_truncate("app.log.1");
        folder.append("app.log", "started\nnew and longer\n");
        let expected = ["old", "started", "new and longer"];
        folder.follow().expect(expected).stop();

        // A copy without a truncation is not read.
        folder.append("app.log", "before\n");
        fs::copy(folder.path("app.log"), folder.path("app.log.2")).unwrap();
        folder.append("app.log", "after\n");
        folder.follow().expect(["before", "after"]).stop();
    }

    #[test]
    fn a_dated_backup_beside_a_rotated_file_is_not_read_again() {
        let rotations: [fn(&LogFolder); 3] = [
            |folder| folder.rename_log("app.log.1"),
            |folder| folder.copy_and_truncate("app.log.1"),
            |folder| {
                folder.rename_log("app.log.1");
                folder.gzip("app.log.1");
            },
        ];
        for rotate in rotations {
            for after_backup in ["", "c\n"] {
                let folder = LogFolder::already_read("a\n");
                folder.append("app.log", "b\n");
                fs::copy(folder.path("app.log"), folder.path("app.log.20270102")).unwrap();
                // Dates order the files, and the file system's clock is coarse.
                std::thread::sleep(millis(15));
                folder.append("app.log", after_backup);
                rotate(&folder);
                folder.append("app.log", "d\n");
                let following = folder.follow().expect(["b"]).expect(after_backup.lines());
                following.expect(["d"]).stop();
                folder.append("app.log", "e\n");
                folder.follow().expect(["e"]).stop();
            }

            // Here the backup is made after the rotation, of the new live file.
            let folder = LogFolder::already_read("a\n");
            rotate(&folder);
            std::thread::sleep(millis(15));
            folder.append("app.log", "b\n");
            fs::copy(folder.path("app.log"), folder.path("app.log.20270102")).unwrap();
            folder.append("app.log", "c\n");
            folder.follow().expect(["b", "c"]).stop();
            folder.append("app.log", "d\n");
            folder.follow().expect(["d"]).stop();
        }
    }

    #[test]
    fn a_backup_of_a_log_that_the_job_never_saw_is_not_read_again() {
        let folder = LogFolder::already_read("a\n");
        folder.rename_log("app.log.2");
        std::thread::sleep(millis(15));
        folder.append("app.log", "b\n");
        fs::copy(folder.path("app.log"), folder.path("app.log.20270102")).unwrap();
        std::thread::sleep(millis(15));
        folder.rotate_to(&["app.log.1"]);
        fs::copy(folder.path("app.log.2"), folder.path("app.log.20270103")).unwrap();
        folder.append("app.log", "c\n");
        folder.follow().expect(["b", "app.log.1", "c"]).stop();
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
    fn numbers_before_the_extension_are_followed_and_other_logs_are_left_alone() {
        for name in ["app.N.log", "app-2027-01-0N.log", "app_2027010N.log"] {
            let folder = LogFolder::already_read("a\n");
            for (number, text) in [("1", "b\n"), ("2", "c\n"), ("3", "d\n")] {
                folder.append("app.log", text);
                folder.rename_log(&name.replace('N', number));
                // Dates order the files, and the file system's clock is coarse.
                std::thread::sleep(millis(15));
            }
            folder.gzip(&name.replace('N', "2"));
            folder.append("app-1.log", "another log\n");
            folder.append("app2.log", "another log\n");
            folder.append("app.log", "e\n");
            folder.follow().expect(["b", "c", "d", "e"]).stop();
        }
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
}
