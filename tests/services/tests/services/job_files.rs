//! Each connector, from a job file.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use panewise::io::codec::Utf8;
use panewise::io::kafka::{Bound, KafkaSource};
use panewise::prelude::*;
use panewise::runner::Job;
use panewise_jobs::JobFile;

use crate::brokers::{amqp, declare, mqtt, publish};
use crate::support::*;

fn start(folder: &TempDir, steps: &[&str]) -> Job {
    let (path, state) = (
        folder.path().join("job.yaml"),
        folder.path().join(fresh("state")),
    );
    std::fs::write(&path, format!("steps:\n- {}", steps.join("\n- "))).unwrap();
    let options = RunOptions::default()
        .with_checkpoint_dir(state)
        .with_checkpoint_interval(millis(200));
    JobFile::read(path, &[])
        .unwrap()
        .pipeline()
        .unwrap()
        .spawn(&options)
        .unwrap()
}

#[test]
fn money_stays_exact_through_postgres_parquet_and_kafka() {
    // The registry's database may lock up when two schemas come at once.
    let (_servers, folder, [json, avro]) = (
        alone(),
        TempDir::new().unwrap(),
        [topic(1), topic(1)].map(|topic| kafka(&topic)),
    );
    let totals = table(
        "code text, window_start timestamptz, total numeric, PRIMARY KEY (code, window_start)",
    );
    let query = "SELECT '007'::text AS code, price, timestamptz '2026-05-01 12:10Z' AS at FROM unnest(array[0.10, 0.20]) AS price";
    let schema = "message row { required binary code (STRING); required int64 price (DECIMAL(12,2)); required int64 at (TIMESTAMP(MICROS,true)); }";
    let record = r#"{"type": "record", "name": "Sale", "fields": [{"name": "code", "type": "string"}, {"name": "price", "type": "double"}, {"name": "at", "type": "string"}]}"#;
    let format = format!(
        "{{avro: {{registry: 'http://127.0.0.1:18081/apis/ccompat/v6', schema: '{record}'}}}}"
    );
    let jobs: [&[&str]; 4] = [
        &[
            &format!("read: {{type: postgres, url: '{DATABASE}', query: \"{query}\"}}"),
            &format!("write: {{type: parquet, path: sales.parquet, schema: '{schema}'}}"),
        ],
        &[
            "read: {type: parquet, path: sales.parquet}",
            "compute: {price: decimal(price)}",
            &format!("write: {{type: kafka, url: '{json}', key: code}}"),
        ],
        &[
            &format!("read: {{type: kafka, url: '{json}', until: latest}}"),
            &format!("write: {{type: kafka, url: '{avro}', format: {format}}}"),
        ],
        &[
            &format!(
                "read: {{type: kafka, url: '{avro}', format: {format}, until: latest, event_time: at}}"
            ),
            "window: {fixed: {size: 1h}}",
            "combine: {by: code, fields: {total: {sum: price}}}",
            &format!(
                "write: {{type: postgres, url: '{DATABASE}', table: {totals}, upserts: true}}"
            ),
        ],
    ];
    jobs.iter()
        .for_each(|steps| drop(start(&folder, steps).wait().unwrap()));
    assert_eq!(
        psql(&format!(
            "SELECT code, extract(hour FROM window_start AT TIME ZONE 'UTC'), total FROM {totals}"
        )),
        "007,12,0.3"
    );
}

#[test]
fn names_are_checked_against_a_schema() {
    let (_servers, folder, sales) = (
        shared(),
        TempDir::new().unwrap(),
        table("shop text, price numeric"),
    );
    let (path, parquet) = (
        folder.path().join("wrong.yaml"),
        "type: parquet, path: none.parquet",
    );
    let query = format!("type: postgres, url: '{DATABASE}', query: SELECT * FROM {sales}");
    let write = format!("write: {{{parquet}, schema: 'message row {{ required int64 price; }}'}}");
    start(
        &folder,
        &[&format!("read: {{{query}}}"), "select: [price]", &write],
    )
    .wait()
    .unwrap();
    for input in [
        &query,
        parquet,
        &format!("type: postgres_changes, url: '{DATABASE}', table: {sales}"),
    ] {
        let job =
            format!("steps:\n- read: {{{input}}}\n- filter: prise > 0\n- write: {{type: discard}}");
        std::fs::write(&path, job).unwrap();
        let message = JobFile::read(&path, &[])
            .unwrap()
            .pipeline()
            .err()
            .unwrap()
            .to_string();
        assert!(
            message.contains("wrong.yaml:3): there is no field `prise`; did you mean `price`?"),
            "{message}"
        );
    }
}

#[test]
fn changes_keep_a_table_and_a_topic_right() {
    let (_servers, folder, topic) = (shared(), TempDir::new().unwrap(), kafka(&topic(1)));
    let (sales, totals) = (
        table("shop text, price numeric"),
        table("shop text PRIMARY KEY, total numeric"),
    );
    psql(&format!(
        "INSERT INTO {sales} VALUES ('north', 0.10), ('north', 0.25), ('south', 1)"
    ));
    let job = start(
        &folder,
        &[
            &format!("read: {{type: postgres_changes, url: '{DATABASE}', table: {sales}}}"),
            "window: {trigger: {repeat: {count: 1}}}",
            "combine: {by: shop, fields: {total: {sum: price}}}",
            &format!(
                "write: {{type: postgres, url: '{DATABASE}', table: {totals}, upserts: true}}"
            ),
            &format!("write: {{type: kafka, url: '{topic}', upserts: true}}"),
        ],
    );
    until(|| psql(&format!("SELECT * FROM {totals} ORDER BY 1")) == "north,0.35\nsouth,1");
    psql(&format!("DELETE FROM {sales} WHERE price > 0.2"));
    until(|| psql(&format!("SELECT * FROM {totals}")) == "north,0.10");
    job.stop();
    job.wait().unwrap();
    until(|| {
        psql(&format!(
            "SELECT active FROM pg_replication_slots WHERE slot_name = 'panewise_{sales}'"
        )) == "f"
    });
    psql(&format!(
        "SELECT pg_drop_replication_slot('panewise_{sales}')"
    ));
    let messages = read(KafkaSource::messages(topic, Utf8).until(Bound::Latest)).unwrap();
    let values = Vec::from_iter(
        messages
            .iter()
            .rev()
            .take(2)
            .map(|message| message.value.as_deref()),
    );
    assert!(
        values.contains(&None) && values.contains(&Some(r#"{"shop":"north","total":0.10}"#)),
        "{values:?}"
    );
}

#[test]
fn a_message_goes_through_each_broker() {
    let (_servers, folders, queue, topic) = (
        shared(),
        [(); 3].map(|()| TempDir::new().unwrap()),
        fresh("queue"),
        fresh("tests/t"),
    );
    let [first, last] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [from, to] = [&first, &last]
        .map(|listener| format!("type: tcp, url: 'tcp://{}'", listener.local_addr().unwrap()));
    let (by_amqp, by_mqtt) = (
        format!("type: amqp, url: '{}'", amqp(&queue)),
        format!("type: mqtt, url: '{}'", mqtt(&topic)),
    );
    declare(&queue);
    publish(&topic, &["--retain"], [r#"{"n": 1}"#]);
    let out = start(
        &folders[0],
        &[
            &format!("read: {{{by_amqp}}}"),
            "select: [n]",
            &format!("write: {{{to}, format: text}}"),
        ],
    );
    let middle = start(
        &folders[1],
        &[
            &format!("read: {{{by_mqtt}}}"),
            &format!("write: {{{by_amqp}}}"),
        ],
    );
    let received = last.accept().unwrap().0;
    received.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut lines = BufReader::new(received).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "1");
    let into = start(
        &folders[2],
        &[
            &format!("read: {{{from}, format: text}}"),
            "select: {n: line * 2}",
            &format!("write: {{{by_mqtt}}}"),
        ],
    );
    let mut sent = first.accept().unwrap().0;
    writeln!(sent, "21").unwrap();
    assert_eq!(lines.next().unwrap().unwrap(), "42");
    drop((out, middle, into));
}
