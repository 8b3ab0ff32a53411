//! Records that a server rejects: they fail the job by name, or go to the sink's rejects while the
//! rest are written.

use std::fs;
use std::sync::{Arc, Mutex};

use panewise::Element;
use panewise::io::amqp::{AmqpSink, AmqpSource};
use panewise::io::codec::Utf8;
use panewise::io::kafka::{Bound, KafkaSink, KafkaSource};
use panewise::io::mqtt::MqttSink;
use panewise::io::postgres::PostgresSink;
use panewise::io::tcp::TcpSink;
use panewise::prelude::*;
use panewise::sink::Sink;
use panewise::source::Reject;
use rand::SeedableRng;
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::SmallRng;

use crate::brokers::{amqp, declare, mqtt};
use crate::support::*;

const GUARANTEES: [Guarantee; 3] = [
    Guarantee::ExactlyOnce,
    Guarantee::AtLeastOnce,
    Guarantee::AtMostOnce,
];

/// Writes the items, and returns the rejects in order of their records.
fn rejects_of<T: Element + Clone + Sync>(
    items: Vec<T>,
    sink: impl Sink<T>,
    options: &RunOptions,
) -> Vec<Reject> {
    let (pipeline, rejects) = (Pipeline::new(), Arc::<Mutex<Vec<Reject>>>::default());
    let shared = Arc::clone(&rejects);
    let written = pipeline.read(FromIter::repeatable(items)).write(sink);
    written
        .rejects()
        .for_each(move |reject| shared.lock().unwrap().push(reject));
    pipeline.run(options).unwrap();
    let mut rejects = rejects.lock().unwrap().clone();
    rejects.sort_by(|one, other| one.record.cmp(&other.record));
    rejects
}

fn records(rejects: &[Reject]) -> Vec<&str> {
    rejects
        .iter()
        .map(|reject| reject.record.as_str())
        .collect()
}

/// Text that hardly compresses.
fn noise(length: usize) -> String {
    Alphanumeric.sample_string(&mut SmallRng::seed_from_u64(1), length)
}

#[test]
fn postgres_takes_every_row_but_those_that_break_a_rule() {
    let (_servers, parents) = (shared(), table("id int PRIMARY KEY"));
    psql(&format!("INSERT INTO {parents} VALUES (1)"));
    let mut rows = Vec::from_iter((0..2000_i64).map(|id| (id, id, 1, "ok".to_owned())));
    rows[10].1 = 3_000_000_000;
    rows[11].1 = -1;
    rows[12].2 = 2;
    rows[13].3 = "too long".into();
    rows[1999] = (14, 0, 1, "a\tb\\".into());
    for guarantee in GUARANTEES {
        let name = table(&format!(
            "id int PRIMARY KEY, n int CHECK (n >= 0), parent int REFERENCES {parents} DEFERRABLE INITIALLY DEFERRED, s varchar(4)"
        ));
        let folder = TempDir::new().unwrap();
        let options = durable(&folder)
            .with_guarantee(guarantee)
            .with_parallelism(1);
        let rejects = rejects_of(rows.clone(), PostgresSink::new(DATABASE, &name), &options);
        let expected = [
            (
                r#"{"id":10,"n":3000000000,"parent":1,"s":"ok"}"#,
                "out of range",
            ),
            (
                r#"{"id":11,"n":-1,"parent":1,"s":"ok"}"#,
                "check constraint",
            ),
            (r#"{"id":12,"n":12,"parent":2,"s":"ok"}"#, "foreign key"),
            (r#"{"id":13,"n":13,"parent":1,"s":"too long"}"#, "too long"),
            (
                r#"{"id":14,"n":0,"parent":1,"s":"a\tb\\"}"#,
                "duplicate key",
            ),
        ];
        assert_eq!(
            records(&rejects),
            expected.map(|(record, _)| record),
            "{guarantee}"
        );
        for (reject, (_, cause)) in rejects.iter().zip(expected) {
            assert!(
                reject.cause.contains(cause) && reject.input.ends_with(&name),
                "{reject}"
            );
        }
        assert_eq!(psql(&format!("SELECT count(*) FROM {name}")), "1995");
    }
}

#[test]
fn a_malformed_time_is_one_rejected_row() {
    let (_servers, name) = (shared(), table("id int, at timestamptz"));
    let rows = vec![
        (1, "2027-01-02 10:00+01"),
        (2, "abc123"),
        (3, "2027-01-02 10:00 UTC+2"),
    ];
    let rejects = rejects_of(
        rows,
        PostgresSink::new(DATABASE, &name),
        &RunOptions::default().with_parallelism(1),
    );
    assert_eq!(rejects.len(), 2);
    assert!(
        rejects
            .iter()
            .all(|reject| reject.cause.contains("sure to read")),
        "{rejects:?}"
    );
    assert_eq!(psql(&format!("SELECT id FROM {name}")), "1");
}

#[test]
fn an_empty_record_and_a_time_with_stray_text_are_rejected_rows() {
    let (_servers, name) = (shared(), table("at timestamp"));
    let rows = vec![
        serde_json::json!({"at": "2027-01-02 10:00"}),
        serde_json::json!({}),
        serde_json::json!({"at": "2027-01-02 10:00:00,123"}),
        serde_json::json!({"at": "2027-01-02 10:00 approx"}),
    ];
    let rejects = rejects_of(
        rows,
        PostgresSink::new(DATABASE, &name),
        &RunOptions::default().with_parallelism(1),
    );
    assert_eq!(rejects.len(), 3);
    for reject in &rejects {
        let is_empty = reject.record == "{}";
        let cause = if is_empty {
            "no fields"
        } else {
            "sure to read"
        };
        assert!(reject.cause.contains(cause), "{reject:?}");
    }
    assert_eq!(
        psql(&format!("SELECT at FROM {name}")),
        "2027-01-02 10:00:00"
    );
}

#[test]
fn a_row_is_not_rejected_for_coming_before_the_row_that_it_refers_to() {
    let (_servers, name) = (
        shared(),
        table("id int PRIMARY KEY CHECK (id <> 13), parent int"),
    );
    psql(&format!(
        "ALTER TABLE {name} ADD FOREIGN KEY (parent) REFERENCES {name}"
    ));
    let rows = vec![(1, 2), (2, 3), (13, 3), (4, 9), (3, 3)];
    let rejects = rejects_of(
        rows,
        PostgresSink::new(DATABASE, &name),
        &RunOptions::default().with_parallelism(1),
    );
    assert_eq!(
        records(&rejects),
        [r#"{"id":13,"parent":3}"#, r#"{"id":4,"parent":9}"#]
    );
}

#[test]
fn nothing_is_committed_if_the_rejects_cannot_be_written() {
    let (_servers, name, pipeline) = (shared(), table("n int CHECK (n > 0)"), Pipeline::new());
    let rejects = pipeline
        .create([1, 0, 2])
        .write(PostgresSink::new(DATABASE, &name))
        .rejects();
    rejects.try_map(|_| Err::<(), _>("no room")).discard();
    assert!(
        pipeline
            .run(&RunOptions::default())
            .unwrap_err()
            .to_string()
            .contains("no room")
    );
    assert_eq!(psql(&format!("SELECT count(*) FROM {name}")), "0");
}

#[test]
fn a_job_file_sets_aside_rows_that_lack_a_value_or_do_not_fit_a_schema() {
    let (_servers, name, folder) = (
        alone(),
        table("id int, status text NOT NULL"),
        TempDir::new().unwrap(),
    );
    fs::write(
        folder.path().join("in.jsonl"),
        "{\"id\":1,\"status\":\"NEW\"}\n{\"id\":2}\n",
    )
    .unwrap();
    let schema =
        r#"{"type": "record", "name": "Order", "fields": [{"name": "id", "type": "long"}]}"#;
    let format = format!(
        "{{avro: {{registry: 'http://127.0.0.1:18081/apis/ccompat/v6', schema: '{schema}'}}}}"
    );
    let steps = [
        "read: {type: jsonl, path: in.jsonl}",
        &format!("write: {{type: postgres, url: '{DATABASE}', table: {name}, rejects: table.csv}}"),
        &format!(
            "write: {{type: kafka, url: '{}', format: {format}, rejects: topic.csv}}",
            kafka(&topic(1))
        ),
    ];
    assert_eq!(
        spawn_job_file(&folder, &steps)
            .unwrap()
            .wait()
            .unwrap()
            .written,
        2
    );
    let rejects = |file| read(Csv::<Reject>::new(folder.path().join(file))).unwrap();
    assert_eq!(records(&rejects("table.csv")), [r#"{"id":2}"#]);
    assert_eq!(
        records(&rejects("topic.csv")),
        [r#"{"id":1,"status":"NEW"}"#]
    );
}

#[test]
fn a_rejected_upsert_leaves_the_others_in_their_order() {
    let (_servers, name) = (shared(), table("k int PRIMARY KEY, n int CHECK (n <> 13)"));
    let row = |key, value, delete| Upsert {
        key,
        window: Interval::GLOBAL,
        value,
        delete,
    };
    let rows = vec![
        row(1, 1, false),
        row(2, 2, false),
        row(3, 13, false),
        row(1, 4, false),
        row(2, 2, true),
    ];
    let rejects = rejects_of(
        rows,
        PostgresSink::upserts(DATABASE, &name),
        &RunOptions::default().with_parallelism(1),
    );
    assert_eq!(records(&rejects), [r#"{"k":3,"n":13}"#]);
    assert_eq!(psql(&format!("TABLE {name}")), "1,4");
}

#[test]
fn a_job_file_that_is_stuck_on_a_row_goes_on_once_it_has_rejects() {
    let (_servers, name, folder) = (
        shared(),
        table("id int, n int CHECK (n <> 50)"),
        TempDir::new().unwrap(),
    );
    let rows = String::from_iter((0..100).map(|id| format!("{id},{id}\n")));
    fs::write(folder.path().join("in.csv"), format!("id,n\n{rows}")).unwrap();
    let run = |options: &str| {
        let write = format!("write: {{type: postgres, url: '{DATABASE}', table: {name}{options}}}");
        spawn_job_file(&folder, &["read: {type: csv, path: in.csv}", &write])?.wait()
    };
    for _ in 0..2 {
        assert_fails(r#"record: {"id":50,"n":50}"#, || run(""));
    }
    for _ in 0..2 {
        run(", rejects: rejects.csv").unwrap();
        assert_eq!(
            psql(&format!("SELECT count(*), count(DISTINCT id) FROM {name}")),
            "99,99"
        );
        let rejects = read(Csv::<Reject>::new(folder.path().join("rejects.csv"))).unwrap();
        assert_eq!(records(&rejects), [r#"{"id":50,"n":50}"#]);
    }
}

#[test]
fn kafka_takes_every_record_but_those_that_are_too_large() {
    let _servers = shared();
    // Only the cluster can tell that the first is too large. The last compresses to fit.
    let large = [
        noise(22_000),
        noise(100_000),
        noise(1_100_000),
        "x".repeat(100_000),
    ];
    let mut values = Vec::from_iter((0..3000).map(|number| number.to_string()));
    values.splice(1500..1500, large.clone());
    let folder = TempDir::new().unwrap();
    let options = |guarantee| {
        let options = RunOptions::default().with_checkpoint_dir(folder.path().join(fresh("state")));
        options.with_guarantee(guarantee).with_parallelism(1)
    };
    let limited = || {
        let name = fresh("topic");
        create_topic_with(&name, 1, &[("max.message.bytes", "20000")]);
        kafka(&name)
    };
    for guarantee in GUARANTEES {
        let url = limited();
        let rejects = rejects_of(
            values.clone(),
            KafkaSink::new(&url, Utf8),
            &options(guarantee),
        );
        assert!(
            records(&rejects) == large[..3],
            "{guarantee}: {} rejects",
            rejects.len()
        );
        let written = || read(KafkaSource::new(&url, Utf8).until(Bound::Latest)).unwrap();
        until(|| written().len() >= 3001);
        let (mut written, mut expected) = (written(), values.clone());
        expected.drain(1500..1503);
        if guarantee != Guarantee::ExactlyOnce {
            written.sort();
            expected.sort();
        }
        assert!(written == expected, "{guarantee}");

        let sink = KafkaSink::new(limited(), Utf8);
        assert_fails("max.message.bytes", || {
            write(large[..1].into(), sink, &options(guarantee))
        });
    }
}

#[test]
fn kafka_rejects_a_record_without_a_key_or_a_topic() {
    let (_servers, plain, compacted) = (shared(), topic(1), fresh("topic"));
    create_topic_with(&compacted, 1, &[("cleanup.policy", "compact")]);
    let topics = vec![
        plain.clone(),
        compacted.clone(),
        "absent".into(),
        "no name".into(),
    ];
    let sink = KafkaSink::new(kafka(""), Utf8)
        .topic(String::clone)
        .id(fresh("sink"));
    assert_eq!(
        records(&rejects_of(topics, sink, &RunOptions::default())),
        ["absent", "no name", &compacted]
    );
    until(|| {
        read(KafkaSource::new(kafka(&plain), Utf8).until(Bound::Latest)).unwrap() == [plain.clone()]
    });
}

#[test]
fn the_brokers_reject_single_messages() {
    let (_servers, options, queue) = (
        shared(),
        RunOptions::default().with_parallelism(1),
        fresh("queue"),
    );
    let large = "x".repeat(1_000_001);
    let route = |other: String| {
        move |text: &String| {
            if text.len() < 300 {
                text.clone()
            } else {
                other.clone()
            }
        }
    };

    let messages = ["tests/a", "forbidden", &large, "tests/+", "tests/b"].map(String::from);
    let sink = MqttSink::new(mqtt(""), Utf8).topic(route("tests/large".into()));
    assert!(
        records(&rejects_of(messages.into(), sink, &options)) == ["forbidden", "tests/+", &large]
    );

    declare(&queue);
    let sink = || AmqpSink::new(amqp(&queue), Utf8).topic(route(queue.clone()));
    assert_eq!(
        records(&rejects_of(
            vec![queue.clone(), "nowhere".into(), queue.clone()],
            sink(),
            &options
        )),
        ["nowhere"]
    );
    assert!(
        records(&rejects_of(
            vec![large.clone(), queue.clone()],
            sink(),
            &options
        )) == [&large]
    );
    let folder = TempDir::new().unwrap();
    let job = Watched::new(&durable(&folder), |pipeline| {
        pipeline.read(AmqpSource::new(amqp(&queue), Utf8))
    });
    assert_eq!(job.at_least(3), [queue.clone(), queue.clone(), queue]);

    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let sink = TcpSink::new(format!("tcp://{}", server.local_addr().unwrap()), Utf8);
    assert_eq!(
        records(&rejects_of(vec!["a", "b\nc", "d"], sink, &options)),
        ["b\nc"]
    );
    assert_eq!(
        std::io::read_to_string(server.accept().unwrap().0).unwrap(),
        "a\nd\n"
    );
}
