//! The folder of part files.

use std::fs;

use panewise::prelude::*;

use crate::support::{SUMS, Site, code, eventually, first, names, points, sums};

fn hidden(site: &Site) -> usize {
    names(&site.path("out"))
        .iter()
        .filter(|name| name.starts_with('.'))
        .count()
}

#[test]
fn each_format_and_compression_is_read_back() {
    let mut site = Site::new();
    site.options = RunOptions::default().with_parallelism(1);
    site.run(|pipeline| {
        let pairs = pipeline.create([('a', 1), ('b', 2)]);
        pairs
            .clone()
            .write(Csv::new(site.path("csv")).header(["key", "n"]).parts());
        pairs
            .clone()
            .write(Jsonl::new(site.path("deep/jsonl")).parts().zstd());
        pairs
            .keys()
            .write(Text::new(site.path("text")).parts().gzip());
    })
    .unwrap();
    let read = |pattern| {
        site.run(|pipeline| pipeline.read(Text::new(site.path(pattern))).collect())
            .unwrap()
            .1
            .take()
            .join(" ")
    };
    assert_eq!(
        ["csv/part-*.csv", "deep/jsonl/*.jsonl.zst", "text/*.txt.gz"].map(read),
        ["key,n a,1 b,2", r#"["a",1] ["b",2]"#, "a b"]
    );
}

#[test]
fn parts_are_cut_by_size_and_each_has_the_header() {
    let mut site = Site::new();
    site.on("microbatch", 1);
    site.run(|pipeline| {
        pipeline.create((100..200).map(|n| (n,))).write(
            Csv::new(site.path("out"))
                .header(["n"])
                .parts()
                .max_bytes(45),
        )
    })
    .unwrap();
    let parts = Vec::from_iter(
        names(&site.path("out"))
            .iter()
            .map(|name| fs::read_to_string(site.path("out").join(name)).unwrap()),
    );
    assert!(
        parts.len() == 10
            && parts
                .iter()
                .all(|part| part.starts_with("n\n") && part.len() == 42),
        "{parts:?}"
    );
    assert_eq!(
        parts.concat().replace("n\n", ""),
        String::from_iter((100..200).map(|n| format!("{n}\n")))
    );
}

#[test]
fn a_windows_part_appears_when_the_watermark_has_passed_it() {
    let mut site = Site::new();
    site.options = site
        .on("streaming", 1)
        .options
        .clone()
        .with_checkpoint_interval(millis(1));
    let build = |points: PCollection<(char, i64)>| {
        points
            .window_into(Window::fixed(mins(5)))
            .write(Csv::new(site.path("out")).parts().by_window())
    };
    let (job, _) = site.start(&points(), build).unwrap();
    eventually(|| site.lines("out").len() == 2 && hidden(&site) == 1);
    let seen = job.report().checkpoints.count;
    eventually(|| job.report().checkpoints.count > seen + 2);
    assert_eq!(site.lines("out"), ["a,1", "b,2"]);
    drop(job);
    let starts = Vec::from_iter(
        names(&site.path("out"))
            .iter()
            .map(|name| name.split_once("part-").unwrap().0.to_owned()),
    );
    assert_eq!(
        starts,
        [
            "19700101T120000Z-19700101T120500Z-",
            "19700101T120500Z-19700101T121000Z-"
        ]
    );
}

#[test]
fn a_windows_file_is_never_replaced() {
    const FIRST: &str = "out/19700101T120000Z-19700101T120500Z.csv";
    let site = Site::new();
    let build = |points: PCollection<(char, i64)>| {
        points
            .window_into(Window::fixed(mins(5)))
            .apply(Csv::new(site.path("out")).per_window())
    };
    site.stop_after(&first(&points(), 1), build).unwrap();
    fs::write(site.path(FIRST), "other\n").unwrap();
    assert_eq!(code(site.finish(&points(), build)), "output_ahead");
    assert_eq!(fs::read_to_string(site.path(FIRST)).unwrap(), "other\n");
    fs::remove_file(site.path(FIRST)).unwrap();
    site.finish(&points(), build).unwrap();
    assert_eq!(site.lines("out").len(), 5);
    assert_eq!(fs::read_to_string(site.path(FIRST)).unwrap(), "a,1\nb,2\n");
}

#[test]
fn a_float_that_is_not_finite_is_rejected_by_json_lines() {
    let site = Site::new();
    site.run(|pipeline| {
        let written = pipeline
            .create([Some(1.5), Some(f64::NAN), None])
            .write(Jsonl::new(site.path("out")).parts());
        written.rejects().write(Csv::new(site.path("bad")).parts());
    })
    .unwrap();
    assert_eq!(site.lines("out"), ["1.5", "null"]);
    assert!(site.lines("bad").concat().contains("NaN is not finite"));
}

#[test]
fn a_followed_log_is_read_across_a_rotation_between_two_runs() {
    let site = Site::new();
    let run = || {
        let (report, _) = site
            .run(|pipeline| {
                let log = Text::new(site.path("app.log")).follow().until_caught_up();
                pipeline
                    .read(log)
                    .write(Text::new(site.path("out")).parts())
            })
            .unwrap();
        assert_eq!(report.ending, Ending::CaughtUp);
        site.lines("out")
    };
    fs::write(site.path("app.log"), "a\n").unwrap();
    assert_eq!(run(), ["a"]);
    fs::write(site.path("app.log"), "a\nb\n").unwrap();
    fs::rename(site.path("app.log"), site.path("app.log.1")).unwrap();
    fs::write(site.path("app.log"), "c\n").unwrap();
    assert_eq!(run(), ["a", "b", "c"]);
}

#[test]
fn a_part_appears_at_its_age() {
    let mut site = Site::new();
    site.options = site.options.with_checkpoint_interval(millis(1));
    let (_job, _) = site
        .start(&points(), |points| {
            points
                .clone()
                .write(Csv::new(site.path("old")).parts().max_age(hours(1)));
            points.write(Csv::new(site.path("out")).parts().max_age(millis(30)))
        })
        .unwrap();
    eventually(|| site.lines("out").len() == 5);
    assert!(site.lines("old").is_empty());
}

#[test]
fn a_part_that_a_crash_left_open_keeps_just_the_rows_of_the_checkpoint() {
    let (mut site, crashed) = (Site::new(), Site::new());
    site.options = site
        .on("streaming", 1)
        .options
        .clone()
        .with_checkpoint_interval(millis(1));
    let build = |site: &Site, points| {
        drop(sums(points).write(Csv::new(site.path("out")).parts().max_age(hours(1))))
    };
    let (job, ()) = site
        .start(&first(&points(), 4), |points| build(&site, points))
        .unwrap();
    eventually(|| hidden(&site) == 1);
    let seen = job.report().checkpoints.count;
    eventually(|| job.report().checkpoints.count > seen + 1);
    // A second copy fences the job off, which leaves the folder as a crash would.
    site.options = site.options.clone().with_checkpoint_interval(hours(1));
    let (rival, ()) = site
        .start(&first(&points(), 4), |points| build(&site, points))
        .unwrap();
    job.wait().unwrap_err();
    crate::support::copy(&site.path(""), &crashed.path(""));
    drop(rival);

    let open = crashed.path("out").join(&names(&crashed.path("out"))[0]);
    let rows = fs::read_to_string(&open).unwrap();
    fs::remove_file(&open).unwrap();
    assert_eq!(
        code(crashed.finish(&points(), |points| build(&crashed, points))),
        "staged_output_missing"
    );
    fs::write(&open, rows + "not,covered\nhalf a r").unwrap();
    fs::write(crashed.path("out/.part-1-00000000-7"), "abandoned\n").unwrap();
    crashed
        .finish(&points(), |points| build(&crashed, points))
        .unwrap();
    assert_eq!(
        (crashed.lines("out"), hidden(&crashed)),
        (SUMS.map(String::from).into(), 0)
    );
}

#[test]
fn a_reader_may_take_parts_away() {
    let site = Site::new();
    let build = |points| sums(points).write(Csv::new(site.path("out")).parts());
    site.stop_after(&first(&points(), 4), build).unwrap();
    for name in names(&site.path("out")) {
        fs::remove_file(site.path("out").join(name)).unwrap();
    }
    site.finish(&points(), build).unwrap();
    assert_eq!(site.lines("out"), ["a,12", "b,16"]);
}

#[test]
fn a_clean_up_that_has_removed_the_folder_of_committed_parts_is_noticed() {
    let mut site = Site::new();
    let out = site.path("out");
    let build = |points| sums(points).write(Csv::new(&out).parts());
    site.stop_after(&first(&points(), 4), build).unwrap();
    fs::remove_dir_all(&out).unwrap();
    assert_eq!(code(site.finish(&points(), build)), "output_missing");
    site.options.checkpoints.allow_data_loss = true;
    site.finish(&points(), build).unwrap();
    assert_eq!(site.lines("out"), ["a,12", "b,16"]);
}

#[test]
fn without_checkpoints_parts_appear_only_on_success_and_only_once() {
    let mut site = Site::new();
    site.options = RunOptions::default().with_batch_size(1);
    let run = |bad| {
        site.run(|pipeline| {
            pipeline
                .create(0..9)
                .map(move |n| 10 / (bad - n))
                .write(Text::new(site.path("out")).parts().max_bytes(1))
        })
    };
    assert!(run(8).is_err() && names(&site.path("out")).is_empty());
    assert!(run(9).is_ok() && site.lines("out").len() == 9 && hidden(&site) == 0);
    assert_eq!(code(run(9)), "output_ahead");
}

#[test]
fn a_single_file_gathers_the_rows_of_every_run() {
    let mut site = Site::new();
    let path = site.path("sums.csv.gz");
    let build = |points| sums(points).write(Csv::new(&path).header(["key", "sum"]));
    site.on("direct", 3)
        .stop_after(&first(&points(), 4), build)
        .unwrap();
    assert!(!path.exists());
    site.on("streaming", 2).finish(&points(), build).unwrap();
    let mut text = String::new();
    std::io::Read::read_to_string(
        &mut flate2::read::MultiGzDecoder::new(fs::File::open(&path).unwrap()),
        &mut text,
    )
    .unwrap();
    let mut rows = Vec::from_iter(text.strip_prefix("key,sum\n").unwrap().lines());
    rows.sort();
    assert_eq!(
        (rows, names(&site.path(""))),
        (SUMS.into(), vec!["state".into(), "sums.csv.gz".into()])
    );
}
