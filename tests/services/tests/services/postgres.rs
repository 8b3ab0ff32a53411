use std::collections::BTreeMap;

use panewise::io::postgres::{PostgresChanges, PostgresQuery, PostgresSink};
use panewise::prelude::*;
use serde::{Deserialize, Serialize};

use crate::support::*;

fn query<T: panewise::Element + serde::de::DeserializeOwned>(
    sql: &str,
) -> panewise::Result<Vec<T>> {
    read(PostgresQuery::new(DATABASE, sql))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Everything {
    text: String,
    missing: Option<String>,
    truth: bool,
    ratio: f64,
    money: String,
    at: Timestamp,
    bytes: Vec<u8>,
    words: Vec<Option<String>>,
    grid: Vec<Vec<i32>>,
    extra: BTreeMap<String, Vec<u32>>,
}

#[test]
fn values_go_in_and_come_out_as_they_were() {
    let _servers = shared();
    let name = table(
        "id serial, extra jsonb, text text, missing text, truth bool, ratio float8, money numeric, at timestamptz, bytes bytea, words text[], grid int[]",
    );
    let nasty = "\\N\t'); DROP TABLE x; --\r\n\\.\n\"é\"";
    let row = Everything {
        text: nasty.into(),
        missing: None,
        truth: true,
        ratio: f64::NEG_INFINITY,
        money: "12345678901234567890.10".into(),
        at: "2013-01-01T05:00:00.000123-05:00".parse().unwrap(),
        bytes: vec![0, 92, 255],
        words: vec![
            Some(nasty.into()),
            None,
            Some("NULL".into()),
            Some("{a,b}".into()),
            Some(String::new()),
        ],
        grid: vec![vec![1, 2], vec![3, 4]],
        extra: [(nasty.into(), vec![7])].into(),
    };
    let empty = Everything {
        missing: Some(String::new()),
        words: Vec::new(),
        ratio: 0.1 + 0.2,
        ..row.clone()
    };
    let rows = vec![row, empty];
    write(
        rows.clone(),
        PostgresSink::new(DATABASE, &name),
        &RunOptions::default().with_parallelism(1),
    )
    .unwrap();
    assert_eq!(
        query::<Everything>(&format!("SELECT * FROM {name} ORDER BY id")).unwrap(),
        rows
    );
    let facts = "missing IS NULL, length(text), encode(bytes, 'hex'), extract(epoch FROM at), words[2] IS NULL, words[3], grid[2][1]";
    assert_eq!(
        psql(&format!("SELECT {facts} FROM {name} WHERE id = 1")),
        "t,31,005cff,1357034400.000123,t,NULL,3"
    );
    assert_eq!(
        query::<(u8, String)>("SELECT 1, '00123'").unwrap(),
        [(1, "00123".into())]
    );
    assert_fails("column n: it is NULL", || {
        query::<(u8,)>("SELECT NULL AS n")
    });
    assert_fails("no column `text`", || query::<Everything>("SELECT 1 AS n"));
    assert_fails("read-only", || {
        query::<(u8,)>(&format!("DELETE FROM {name} RETURNING id"))
    });
}

#[test]
fn retracted_sessions_leave_the_table_under_each_guarantee() {
    let _servers = shared();
    for guarantee in [
        Guarantee::ExactlyOnce,
        Guarantee::AtLeastOnce,
        Guarantee::AtMostOnce,
    ] {
        let name = table(
            "\"the user\" text, window_start timestamptz, window_end timestamptz, points int, PRIMARY KEY (\"the user\", window_start, window_end)",
        );
        let (pipeline, folder) = (Pipeline::new(), TempDir::new().unwrap());
        let points = [
            ('a', 1, "12:00"),
            ('a', 2, "12:15"),
            ('b', 4, "12:00"),
            ('a', 8, "12:08"),
        ];
        let points = pipeline.read(
            FromIter::repeatable(points)
                .event_time(|point| at(point.2))
                .replay(hours(1))
                .rate(5.0),
        );
        let sessions = Window::sessions(mins(10))
            .trigger(AtCount(1).repeat())
            .retracting()
            .too_late(TooLate::Fail);
        let sums = points
            .map(|(user, points, _)| (user, points))
            .window_into(sessions)
            .sum_per_key();
        sums.upserts().write(PostgresSink::upserts(DATABASE, &name));
        pipeline
            .run(&durable(&folder).with_guarantee(guarantee))
            .unwrap();
        assert_eq!(
            psql(&format!(
                "SELECT \"the user\", window_end - window_start, points FROM {name} ORDER BY 1"
            )),
            "a,00:25:00,11\nb,00:10:00,4"
        );
    }
}

#[test]
fn without_checkpoints_all_rows_appear_or_none_even_beyond_memory() {
    let (_servers, name) = (shared(), table("n bigint CHECK (n < 400000), padding text"));
    let options = RunOptions::default().with_memory_limit(1 << 20);
    let load = |count: u64| {
        write(
            Vec::from_iter((0..count).map(|n| (n, "0123456789"))),
            PostgresSink::new(DATABASE, &name),
            &options,
        )
    };
    assert_fails("violates check constraint", || load(400_001));
    load(400_000).and_then(|()| load(2)).unwrap();
    assert_eq!(
        psql(&format!("SELECT count(*), count(DISTINCT n) FROM {name}")),
        "400002,400000"
    );
}

#[test]
fn tls_works_and_mistakes_are_named() {
    let (_servers, name, options) = (
        shared(),
        table("n int NOT NULL, s text"),
        RunOptions::default(),
    );
    let secure = format!("{DATABASE}?sslrootcert={}", file("ca.pem"));
    let uses_tls = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    assert_eq!(
        read(PostgresQuery::<(bool,)>::new(&secure, uses_tls)).unwrap(),
        [(true,)]
    );
    for (url, table, cause) in [
        (format!("{DATABASE}?sslmode=require"), &*name, "certificate"),
        (
            DATABASE.replace("only-for-tests", "wrong-password"),
            &name,
            "password authentication failed",
        ),
        (
            DATABASE.replace("127.0.0.1:15432", &nowhere()),
            &name,
            "Connection refused",
        ),
        (DATABASE.into(), "missing", "missing"),
    ] {
        assert_fails(cause, || {
            write(vec![(1, "")], PostgresSink::new(&url, table), &options)
        });
        assert_fails(cause, || {
            read(PostgresQuery::<(u8,)>::new(&url, format!("TABLE {table}")))
        });
        assert_fails(cause, || read(PostgresChanges::<(u8,)>::new(&url, table)));
    }
    assert_fails("1 values without names for 2 columns", || {
        write(vec![1], PostgresSink::new(DATABASE, &name), &options)
    });
    assert_fails("its `n` is null", || {
        write(
            vec![(None::<u8>, "")],
            PostgresSink::new(DATABASE, &name),
            &options,
        )
    });
    assert_fails("NUL", || {
        write(
            vec![(1, "\0")],
            PostgresSink::new(DATABASE, &name),
            &options,
        )
    });
    assert_fails("no column `m`", || {
        write(
            vec![BTreeMap::from([("m", 1)])],
            PostgresSink::new(DATABASE, &name),
            &options,
        )
    });
    let row = Upsert {
        key: 1,
        window: Interval::GLOBAL,
        value: "",
        delete: false,
    };
    assert_fails("CREATE UNIQUE INDEX", || {
        write(vec![row], PostgresSink::upserts(DATABASE, &name), &options)
    });

    psql(&format!("ALTER TABLE {name} REPLICA IDENTITY DEFAULT"));
    assert_fails("REPLICA IDENTITY FULL", || {
        read(PostgresChanges::<(u8,)>::new(DATABASE, &name))
    });
    assert_eq!(
        psql(&format!(
            "SELECT count(*) FROM pg_publication_tables WHERE tablename = '{name}'"
        )),
        "0"
    );
}

type Row = (i32, String);

fn capture(name: &str, options: &RunOptions) -> Watched<Change<Row>> {
    let url = format!("{DATABASE}?sslrootcert={}", file("ca.pem"));
    Watched::new(options, |pipeline| {
        pipeline.read(PostgresChanges::new(url, name))
    })
}

#[test]
fn a_large_value_that_an_update_leaves_alone_is_whole_in_both_rows() {
    let (_servers, name) = (shared(), table("n int, large text"));
    psql(&format!(
        "INSERT INTO {name} SELECT 1, string_agg(md5(n::text), '') FROM generate_series(1, 9000) n"
    ));
    let (job, large) = (
        capture(&name, &RunOptions::default()),
        psql(&format!("SELECT large FROM {name}")),
    );
    job.at_least(1);
    psql(&format!("UPDATE {name} SET n = 2; DELETE FROM {name}"));
    let [one, two] = [1, 2].map(|n| (n, large.clone()));
    assert!(
        job.at_least(4)
            == [
                Change::Insert(one.clone()),
                Change::Retract(one),
                Change::Insert(two.clone()),
                Change::Retract(two)
            ]
    );
    psql(&format!("TRUNCATE {name}"));
    assert_fails("truncated", || job.0.wait());
    until(|| {
        psql(&format!(
            "SELECT count(*) FROM pg_replication_slots WHERE slot_name ~ '{name}'"
        )) == "0"
    });
}

#[test]
fn the_slot_follows_the_checkpoints_and_must_still_have_what_they_need() {
    let (_servers, name, other, [folder, second]) = (
        shared(),
        table("n int, s text"),
        table("n int"),
        [(); 2].map(|()| TempDir::new().unwrap()),
    );
    let (slot, job) = (
        format!("panewise_{name}"),
        capture(&name, &durable(&folder)),
    );
    psql(&format!("INSERT INTO {name} VALUES (1, 'a')"));
    job.at_least(1);
    psql(&format!(
        "INSERT INTO {other} SELECT generate_series(1, 1000)"
    ));
    let end = psql("SELECT pg_current_wal_lsn()");
    until(|| {
        psql(&format!(
            "SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots WHERE slot_name = '{slot}'"
        )) == "t"
    });
    assert!(job.0.report().steps[0].lag.is_some() && job.stop().len() == 1);

    psql(&format!("INSERT INTO {name} VALUES (2, 'b')"));
    let job = capture(&name, &durable(&folder));
    assert_eq!(
        (job.at_least(1), job.stop()).1,
        [Change::Insert((2, "b".into()))]
    );
    assert_fails("the job is starting from nothing", || {
        capture(&name, &durable(&second)).0.wait()
    });

    until(|| {
        psql(&format!(
            "SELECT active FROM pg_replication_slots WHERE slot_name = '{slot}'"
        )) == "f"
    });
    psql(&format!("INSERT INTO {name} VALUES (3, 'c')"));
    psql(&format!(
        "SELECT pg_replication_slot_advance('{slot}', pg_current_wal_lsn())"
    ));
    assert_fails("has moved past", || {
        capture(&name, &durable(&folder)).0.wait()
    });
    psql(&format!("SELECT pg_drop_replication_slot('{slot}')"));
    assert_fails("does not exist any more", || {
        capture(&name, &durable(&folder)).0.wait()
    });
}

#[test]
fn retractions_equal_their_insertions_whatever_becomes_of_the_table() {
    #[derive(Clone, Debug, PartialEq, Deserialize)]
    struct Visit {
        at: String,
    }

    let (_servers, domain) = (shared(), fresh("moment"));
    psql(&format!("CREATE DOMAIN {domain} AS timestamptz"));
    let start = || {
        let name = table(&format!("unread int, at {domain}"));
        psql(&format!(
            "INSERT INTO {name} VALUES (1, '2020-01-01 00:00Z')"
        ));
        let job = Watched::new(&RunOptions::default(), |pipeline| {
            pipeline.read(PostgresChanges::<Visit>::new(DATABASE, &name))
        });
        job.at_least(1);
        (name, job)
    };
    let ((name, job), visit) = (
        start(),
        Visit {
            at: "2020-01-01T00:00:00Z".into(),
        },
    );
    psql(&format!(
        "ALTER TABLE {name} DROP unread, ADD added int DEFAULT 5; DELETE FROM {name}"
    ));
    assert_eq!(
        job.at_least(2),
        [Change::Insert(visit.clone()), Change::Retract(visit)]
    );
    psql(&format!(
        "ALTER TABLE {name} ALTER at TYPE date; INSERT INTO {name} VALUES ('2020-01-02')"
    ));
    assert_fails("has been given another type", || job.0.wait());

    let (name, job) = start();
    psql(&format!(
        "ALTER TABLE {name} RENAME TO {name}_old; CREATE TABLE {name} (LIKE {name}_old)"
    ));
    assert_fails("has been replaced", || job.0.wait());
}

#[test]
fn an_absent_struct_is_null_in_each_of_its_columns_and_a_list_loses_no_number() {
    #[derive(Clone, Serialize)]
    struct Trip {
        during: Option<Interval>,
        speeds: Vec<f64>,
    }

    let (_servers, name) = (
        shared(),
        table("during_start timestamptz DEFAULT now(), during_end timestamptz, speeds float8[]"),
    );
    let load = |during, speed| {
        write(
            vec![Trip {
                during,
                speeds: vec![speed],
            }],
            PostgresSink::new(DATABASE, &name),
            &RunOptions::default(),
        )
    };
    load(None, 1.5)
        .and_then(|()| load(Some(Interval::new(at("12:00"), at("13:00"))), 2.0))
        .unwrap();
    load(None, f64::NAN).unwrap();
    assert_eq!(
        psql(&format!(
            "SELECT during_start IS NULL, during_end - during_start, speeds FROM {name}"
        )),
        "t,,{1.5}\nf,01:00:00,{2}\nt,,{NaN}"
    );
}

#[test]
fn a_job_that_has_ended_leaves_no_connection_open() {
    // No other test may have connections while they are counted.
    let _servers = alone();
    let name = table("n int");
    let started = psql("SELECT now()");
    let folder = TempDir::new().unwrap();
    for options in [RunOptions::default(), durable(&folder)] {
        let sink = PostgresSink::new(DATABASE, &name).id(fresh("sink"));
        write(vec![BTreeMap::from([("n".to_string(), 1)])], sink, &options).unwrap();
    }
    assert_eq!(psql(&format!("SELECT count(*) FROM {name}")), "2");
    let others = format!(
        "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend' \
         AND backend_start > '{started}' AND pid <> pg_backend_pid()"
    );
    until(|| psql(&others) == "0");
}
