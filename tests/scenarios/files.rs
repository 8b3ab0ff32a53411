use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use flate2::write::GzEncoder;
use panewise::io::Origin;
use panewise::prelude::*;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::support::{RUNNERS, eventually, failure, output, setups};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Sale {
    sold_at: Timestamp,
    shop: String,
    cents: Option<i64>,
}

fn sales() -> Vec<Sale> {
    let sale = |time, shop: &str, cents| Sale {
        sold_at: at(time),
        shop: shop.into(),
        cents,
    };
    vec![
        sale("2013-01-31 09:00", "Köln", Some(250)),
        sale("2013-02-01 00:00", "Ulm", None),
    ]
}

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn with(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), content).unwrap();
        self.path(name)
    }

    fn names(&self) -> Vec<String> {
        fs::read_dir(&self.0)
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect()
    }

    fn hide(&self, message: String) -> String {
        message.replace(&format!("{}/", self.0.path().display()), "") + "\n\n"
    }
}

fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

const CLEAN: &str =
    "sold_at,shop,cents\n2013-01-31T09:00:00Z,Köln,250\n2013-02-01T00:00:00Z,Ulm,\n";

#[test]
fn csv_as_people_save_it_reads_like_the_clean_file() {
    let utf16 = "\u{feff}"
        .encode_utf16()
        .chain(CLEAN.encode_utf16())
        .flat_map(u16::to_le_bytes)
        .collect();
    let (front, back) = CLEAN.as_bytes().split_at(30);
    let variants: [(&str, Vec<u8>); 14] = [
        (
            "joined.csv",
            CLEAN.replace("250\n", "250\nsold_at,shop,cents\n").into(),
        ),
        ("clean.csv", CLEAN.into()),
        ("crlf.csv", CLEAN.replace('\n', "\r\n").trim_end().into()),
        ("cr.csv", CLEAN.replace('\n', "\r").into()),
        (
            "bom.csv",
            CLEAN.replace("sold_at", "\u{feff}\"sold_at\"").into(),
        ),
        ("utf16.csv", utf16),
        (
            "semicolons.csv",
            format!("sep=;\n{}", CLEAN.replace(',', ";")).into(),
        ),
        ("tabs.csv", CLEAN.replace(',', "\t").into()),
        (
            "typed.csv",
            CLEAN.replace(',', ", ").replace("Ulm", "\"Ulm\"").into(),
        ),
        (
            "title.csv",
            format!("Sales, by shop\n\n,,\n{}", CLEAN.replace('\n', "\n,,\n\n")).into(),
        ),
        ("trailing.csv", CLEAN.replace('\n', ",\n").into()),
        (
            "names.csv",
            "Note,CENTS,Shop,Sold At\n\"a\nb\",+250,Köln,2013/01/31 9:00\n,,Ulm,1 Feb 2013\n"
                .into(),
        ),
        ("members.csv.gz", [gzip(front), gzip(back)].concat()),
        (
            "frames.csv.ZST",
            [front, back]
                .map(|part| zstd::encode_all(part, 0).unwrap())
                .concat(),
        ),
    ];
    let folder = Folder::new();
    for (name, content) in variants {
        let path = folder.with(name, content);
        assert_eq!(
            output(|pipeline| pipeline.read(Csv::<Sale>::new(&path))),
            sales(),
            "{name}"
        );
    }
    let path = folder.with("bare.csv", CLEAN.split_once('\n').unwrap().1);
    assert_eq!(
        output(|pipeline| pipeline.read(Csv::<Sale>::new(&path).has_header(false))),
        sales()
    );
    assert_eq!(
        output(|pipeline| pipeline.read(Csv::<Sale>::new(folder.with("empty.csv", "")))),
        []
    );
}

#[test]
fn a_bad_file_stops_the_job_with_its_place_and_cause() {
    let folder = Folder::new();
    let csv = |name, content: &[u8]| {
        let path = folder.with(name, content);
        folder.hide(failure(|pipeline| {
            pipeline
                .read(Csv::<Sale>::new(&path).max_record_bytes(200))
                .discard()
        }))
    };
    let row = |name, row: &str| {
        csv(
            name,
            format!("{CLEAN}\r\n{row}\n2013-02-03,Bonn,1\n").as_bytes(),
        )
    };
    let jsonl = |name, content: &str| {
        let path = folder.with(name, content);
        folder.hide(failure(|pipeline| {
            pipeline
                .read(Jsonl::<BTreeMap<String, serde_json::Value>>::new(&path))
                .discard()
        }))
    };
    let missing = |name| {
        folder.hide(failure(|pipeline| {
            pipeline.read(Text::new(folder.path(name))).discard()
        }))
    };
    let texts = String::from_iter([
        row("number.csv", "2013-02-02,Ulm,\"2,50\""),
        row("date.csv", "03/04/2013,Ulm,1"),
        row("short.csv", "2013-02-02,Ulm"),
        row("long.csv", "2013-02-02,Ulm,2,50"),
        row("unclosed.csv", "2013-02-02,Ulm,\"1"),
        row("stray.csv", "2013-02-02,\"Ulm,1\n2013-02-02,\"Ulm\",1"),
        row("huge.csv", &format!("2013-02-02,{},1", "x".repeat(200))),
        csv("latin1.csv", b"sold_at,shop,cents\n2013-01-31,K\xf6ln,1\n"),
        csv("column.csv", b"sold_at,store,cents\n2013-01-31,Ulm,1\n"),
        csv("twice.csv", b"sold_at,Shop,SHOP,cents\n"),
        csv("headless.csv", b"2013-01-31,Ulm,1\n"),
        csv("cut.csv.gz", &gzip(CLEAN.as_bytes())[..60]),
        folder.hide(failure(|pipeline| {
            pipeline
                .read(Csv::<(String, String)>::new(
                    folder.with("pairs.csv", "a,b\n"),
                ))
                .discard()
        })),
        jsonl("syntax.jsonl", "{}\n\n{\"a\": tru}\n"),
        jsonl("pretty.jsonl", "{\n  \"a\": 1\n}\n"),
        jsonl("deep.jsonl", &format!("{{\"a\":{}", "[".repeat(100_000))),
        missing("absent.txt"),
        missing("*.absent"),
    ]);
    insta::assert_snapshot!(texts);
}

#[test]
fn a_row_is_taken_for_the_header_only_beyond_doubt() {
    #[derive(Debug, Deserialize)]
    struct Shop {
        name: String,
        city: Option<String>,
    }
    let folder = Folder::new();
    let read = |content: &str, skipped: Option<usize>| {
        let (pipeline, source) = (
            Pipeline::new(),
            Csv::<Shop>::new(folder.with("a.csv", content)),
        );
        let shops = pipeline.read(skipped.into_iter().fold(source, Csv::skip_lines));
        let shops = shops
            .map(|shop| shop.name + &shop.city.unwrap_or_default())
            .collect();
        pipeline
            .run(&RunOptions::default().with_parallelism(1))
            .map(|_| shops.take().join(" "))
            .map_err(|error| error.to_string())
    };
    assert_eq!(
        read("name,town\na,x\nname,city\nb,y\n", None).unwrap(),
        "a name b"
    );
    assert!(
        read("store,town\na,x\nname,y\nb,z\n", None)
            .unwrap_err()
            .contains("whether line 3 is its header")
    );
    let preamble = "Name,North\nPeriod,Jan\n\nname,town\na,x\n";
    assert!(read(preamble, None).unwrap_err().contains("skip_lines"));
    assert_eq!(read(preamble, Some(3)).unwrap(), "a");

    let titled = folder.with("b.csv", "Sales report\na;b\n1;2\n");
    assert!(
        failure(|pipeline| pipeline
            .read(Csv::<BTreeMap<String, String>>::new(&titled))
            .discard())
        .contains("skip_lines")
    );
    let sparse = folder.with("c.csv", "v\n1\n\"\"\n\n3\n");
    assert_eq!(
        output(|pipeline| pipeline.read(Csv::<(Option<u8>,)>::new(&sparse).has_header(true))),
        [(None,), (Some(1),), (Some(3),)]
    );
}

#[test]
fn a_column_without_a_title_is_read_by_its_empty_name() {
    #[derive(Deserialize)]
    struct Indexed {
        #[serde(rename = "")]
        index: Option<u64>,
        a: u64,
    }
    let folder = Folder::new();
    let path = folder.with("a.csv", ",a\n7,1\n");
    let rows = output(|pipeline| {
        pipeline
            .read(Csv::<Indexed>::new(&path))
            .map(|row| (row.index, row.a))
    });
    assert_eq!(rows, [(Some(7), 1)]);
}

#[test]
fn a_stray_quote_is_never_set_aside_with_the_rows_that_it_swallowed() {
    let folder = Folder::new();
    let path = folder.with(
        "a.csv",
        format!("{CLEAN}2013-02-02,\"Ulm,1\n2013-02-03,Bonn,1\n"),
    );
    let message = failure(|pipeline| {
        let (sales, rejects) = pipeline.read_with_rejects(Csv::<Sale>::new(&path));
        sales.discard();
        rejects.discard();
    });
    assert!(
        message.contains("line 4, column shop: a quote is never closed"),
        "{message}"
    );
}

#[test]
fn an_unbounded_pattern_is_read_one_file_after_another() {
    let folder = Folder::new();
    ["a", "b", "c"]
        .into_iter()
        .for_each(|name| drop(folder.with(name, format!("{name}1\n{name}2\n{name}3\n"))));
    for options in setups() {
        let pipeline = Pipeline::new();
        let lines = pipeline
            .read(Text::new(folder.path("**")).unbounded())
            .collect();
        pipeline.run(&options).unwrap();
        assert_eq!(lines.take().concat(), "a1a2a3b1b2b3c1c2c3");
    }
}

/// Large enough to be cut into pieces and blocks. Every row holds a line break, and one in a
/// thousand is bad.
fn large_csv(rows: u64) -> String {
    let row = |id: u64| {
        format!(
            "{},\"line\r\n\"\"{id}\"\",end\"\r\n",
            if id % 1000 == 999 {
                "x".into()
            } else {
                id.to_string()
            }
        )
    };
    std::iter::once("id,text\r\n".into())
        .chain((0..rows).map(row))
        .collect()
}

#[derive(Deserialize)]
struct Numbered {
    id: u64,
    text: String,
}

#[test]
fn a_file_read_in_parallel_gives_each_row_and_each_reject_once_with_its_line() {
    let (folder, content) = (Folder::new(), large_csv(40_000));
    let paths = [
        folder.with("plain.csv", &content),
        folder.with("packed.csv.gz", gzip(content.as_bytes())),
    ];
    for (path, runner) in paths
        .iter()
        .flat_map(|path| RUNNERS.map(|runner| (path, runner)))
    {
        let pipeline = Pipeline::new();
        let (rows, rejects) = pipeline.read_with_rejects(Csv::<Numbered>::new(path));
        let ids = rows
            .filter(|row| row.text == format!("line\r\n\"{}\",end", row.id))
            .map(|row| row.id)
            .collect();
        let rejects = rejects
            .map(|reject| {
                (
                    reject.line.unwrap(),
                    reject.column.unwrap(),
                    reject.record.starts_with("x,"),
                )
            })
            .collect();
        let report = pipeline
            .run(
                &RunOptions::default()
                    .with_runner(runner)
                    .with_parallelism(3),
            )
            .unwrap();
        assert_eq!(
            ids.take_sorted(),
            Vec::from_iter((0..40_000).filter(|id| id % 1000 != 999))
        );
        assert_eq!(
            rejects.take_sorted(),
            Vec::from_iter((1..=40).map(|nth| (nth * 2000, "id".to_owned(), true)))
        );
        assert_eq!(report.rejected(), 40);
    }
}

#[test]
fn a_replay_of_several_files_is_parsed_in_parallel_and_keeps_its_order() {
    let folder = Folder::new();
    for part in 0..3 {
        folder.with(
            &format!("{part}.jsonl"),
            String::from_iter((part * 60_000..(part + 1) * 60_000).map(|n| format!("{n}\r\n"))),
        );
    }
    folder.with(".unfinished.jsonl", "x");
    for runner in RUNNERS {
        let pipeline = Pipeline::new();
        let replay = Jsonl::new(folder.path("*.jsonl"))
            .event_time(|&n| Timestamp::from_secs(n))
            .replay(secs(0));
        let numbers = pipeline.read(replay).collect();
        pipeline
            .run(
                &RunOptions::default()
                    .with_runner(runner)
                    .with_parallelism(4),
            )
            .unwrap();
        assert!(numbers.take().into_iter().eq(0..180_000));
    }
}

#[test]
fn what_is_written_reads_back_the_same() {
    let mut awkward = sales();
    awkward[0].shop = " a,\"b\"\r\n;c ".into();
    for (options, ending) in setups().zip(["", ".gz", ".zst"].into_iter().cycle()) {
        let (folder, pipeline) = (Folder::new(), Pipeline::new());
        let [csv, jsonl, text] =
            ["csv", "jsonl", "txt"].map(|format| folder.path(&format!("out.{format}{ending}")));
        let sales = pipeline.create(awkward.clone()).reshuffle();
        sales.clone().write(Csv::new(&csv));
        sales.clone().write(Jsonl::new(&jsonl));
        sales.map(|sale| sale.sold_at).write(Text::new(&text));
        pipeline.run(&options).unwrap();

        assert_eq!(folder.names().len(), 3);
        assert_eq!(
            output(|pipeline| pipeline.read(Csv::<Sale>::new(&csv))),
            awkward
        );
        assert_eq!(
            output(|pipeline| pipeline.read(Jsonl::<Sale>::new(&jsonl))),
            awkward
        );
        assert_eq!(
            output(|pipeline| pipeline.read(Text::new(&text))),
            ["2013-01-31T09:00:00Z", "2013-02-01T00:00:00Z"]
        );
    }
}

fn written<T: Serialize + Send + 'static>(
    build: impl Fn(&Pipeline) -> PCollection<T>,
    sink: impl Fn(&Path) -> Csv<T>,
) -> String {
    let (folder, pipeline) = (Folder::new(), Pipeline::new());
    build(&pipeline).write(sink(&folder.path("out.csv")));
    match pipeline.run(&RunOptions::default().with_parallelism(1)) {
        Ok(_) => fs::read_to_string(folder.path("out.csv")).unwrap() + "\n",
        Err(error) => {
            crate::support::message(&error).replace(folder.0.path().to_str().unwrap(), "DIR")
                + "\n\n"
        }
    }
}

#[test]
fn csv_output_flattens_records_and_has_a_header_where_columns_have_names() {
    let panes = |pipeline: &Pipeline| {
        pipeline
            .create(sales())
            .with_timestamps(|sale| sale.sold_at)
            .window_into(Window::fixed(days(1)))
            .with_panes()
    };
    let texts = String::from_iter([
        written(panes, |path| Csv::new(path)),
        written(
            |pipeline| pipeline.create([("a", (1, 0.5))]),
            |path| Csv::new(path),
        ),
        written(
            |pipeline| pipeline.create(0..0),
            |path| Csv::new(path).header(["only", "header"]).separator(b';'),
        ),
        written(
            |pipeline| pipeline.create([vec![1], vec![1, 2]]),
            |path| Csv::new(path),
        ),
    ]);
    insta::assert_snapshot!(texts);
}

#[test]
fn a_failed_or_stopped_job_leaves_the_old_file_and_nothing_else() {
    for options in setups() {
        let folder = Folder::new();
        let (old, new) = (folder.with("old.txt", "old\n"), folder.path("new.txt"));

        let pipeline = Pipeline::new();
        pipeline.create(0..9).write(Text::new(&new));
        pipeline
            .create(0..9)
            .try_map(|n| if n < 8 { Ok(n) } else { Err("too big") })
            .write(Text::new(&old));
        pipeline.run(&options).unwrap_err();

        let pipeline = Pipeline::new();
        pipeline.create(0_u64..).write(Text::new(&old));
        let job = pipeline.spawn(&options).unwrap();
        while job.report().written == 0 {
            std::thread::yield_now();
        }
        job.stop();
        assert_eq!(job.wait().unwrap().ending, Ending::Stopped);

        assert_eq!(
            (folder.names(), fs::read_to_string(&old).unwrap()),
            (vec!["old.txt".into()], "old\n".into())
        );
    }
}

#[cfg(unix)]
#[test]
fn replacing_a_file_keeps_its_permissions_and_the_links_to_it() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let (folder, pipeline) = (Folder::new(), Pipeline::new());
    let private = folder.with("private.txt", "old\n");
    fs::set_permissions(&private, fs::Permissions::from_mode(0o600)).unwrap();
    symlink(&private, folder.path("link.txt")).unwrap();
    pipeline
        .create(["new"])
        .write(Text::new(folder.path("link.txt")));
    pipeline.run(&RunOptions::default()).unwrap();
    assert_eq!(fs::read_to_string(&private).unwrap(), "new\n");
    assert_eq!(
        private.metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
}

#[cfg(unix)]
#[test]
fn a_link_to_a_file_that_does_not_exist_yet_is_written_through() {
    let (folder, pipeline) = (Folder::new(), Pipeline::new());
    std::os::unix::fs::symlink("today.txt", folder.path("link.txt")).unwrap();
    pipeline
        .create(["new"])
        .write(Text::new(folder.path("link.txt")));
    pipeline.run(&RunOptions::default()).unwrap();
    let written = fs::read_to_string(folder.path("today.txt"));
    assert_eq!(written.unwrap(), "new\n");
}

#[test]
fn an_optional_field_that_is_nearly_a_columns_name_is_an_error_unless_that_column_is_read_too() {
    #[derive(Deserialize)]
    #[allow(dead_code)]
    struct Misspelt {
        shop: String,
        discont: Option<u8>,
    }

    #[derive(Deserialize)]
    struct Meant {
        discont: Option<u8>,
        discount: Option<serde::de::IgnoredAny>,
    }

    let folder = Folder::new();
    let path = folder.with("sales.csv", "shop,discount\nUlm,5\n");
    let message = failure(|pipeline| pipeline.read(Csv::<Misspelt>::new(&path)).discard());
    assert!(
        message.contains("no column `discont`, but has `discount`"),
        "{message}"
    );
    let read = |pipeline: &Pipeline| {
        pipeline
            .read(Csv::<Meant>::new(&path))
            .map(|row| (row.discont, row.discount.is_some()))
    };
    assert_eq!(output(read), [(None, true)]);
}

#[test]
fn an_origin_survives_spilling_and_a_skipped_field_is_lost_on_the_direct_runner_too() {
    #[derive(Clone, Serialize, Deserialize)]
    struct Row {
        n: u32,
        #[serde(default)]
        origin: Option<Origin>,
        #[serde(skip)]
        is_marked: bool,
    }

    let folder = Folder::new();
    let path = folder.with("rows.csv", "n\n7\n8\n");
    let run = |options: RunOptions| {
        let pipeline = Pipeline::new();
        let rows = pipeline
            .read(Csv::<Row>::new(&path).with_origin(|row, origin| row.origin = Some(origin)));
        let groups = rows
            .map(|row| {
                (
                    row.n,
                    Row {
                        is_marked: true,
                        ..row
                    },
                )
            })
            .group_by_key();
        let rows = groups
            .flat_map(|(_, rows)| rows)
            .map(|row| (row.origin.unwrap().line(), row.is_marked))
            .collect();
        pipeline.run(&options).unwrap();
        rows.take_sorted()
    };
    assert_eq!(
        run(RunOptions::default().with_runner("direct")),
        [(Some(2), false), (Some(3), false)]
    );
    for runner in RUNNERS {
        let rows = run(RunOptions::default()
            .with_runner(runner)
            .with_memory_limit(1));
        assert_eq!([rows[0].0, rows[1].0], [Some(2), Some(3)]);
    }
}

#[test]
fn a_partial_file_that_a_killed_job_has_left_is_removed_and_that_of_a_running_job_is_not() {
    let (folder, pipeline) = (Folder::new(), Pipeline::new());
    let (lines, received) = std::sync::mpsc::channel::<u8>();
    pipeline
        .read(LiveIter::new(received))
        .write(Text::new(folder.path("slow.txt")));
    let running = pipeline.spawn(&RunOptions::default()).unwrap();
    lines.send(1).unwrap();
    eventually(|| running.report().written == 1);

    let abandoned = folder.with(".panewise-partial-abc123", "half");
    let pipeline = Pipeline::new();
    pipeline
        .create([2])
        .write(Text::new(folder.path("quick.txt")));
    pipeline.run(&RunOptions::default()).unwrap();
    assert!(!abandoned.exists());
    drop(lines);
    running.wait().unwrap();
    assert_eq!(fs::read_to_string(folder.path("slow.txt")).unwrap(), "1\n");
}

#[test]
fn a_record_that_a_file_cannot_hold_goes_to_the_rejects() {
    for options in setups() {
        let (folder, pipeline) = (Folder::new(), Pipeline::new());
        let written = pipeline
            .create([vec![1], vec![2, 3], vec![4]])
            .write(Csv::new(folder.path("out.csv")).header(["n"]));
        let rejects = written.rejects().map(|reject| reject.record).collect();
        let report = pipeline.run(&options).unwrap();
        assert_eq!(
            (report.written, report.rejected(), rejects.take()),
            (2, 1, vec!["[2,3]".to_owned()])
        );
        assert_eq!(
            fs::read_to_string(folder.path("out.csv"))
                .unwrap()
                .lines()
                .count(),
            3
        );
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_name_that_is_not_utf8_beside_the_input_does_no_harm() {
    let folder = Folder::new();
    let name = <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(b"caf\xe9.jpg");
    fs::write(folder.0.path().join(name), "").unwrap();
    folder.with("a.txt", "a\n");
    folder.with(".hidden.txt", "hidden\n");
    assert_eq!(
        output(|pipeline| pipeline.read(Text::new(folder.path("**/*.txt")))),
        ["a"]
    );
}
