//! Each connector against the kit that third parties get.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use panewise::io::amqp::{AmqpSink, AmqpSource};
use panewise::io::codec::Json;
use panewise::io::kafka::{Bound, KafkaSink, KafkaSource};
use panewise::io::mqtt::{MqttSink, MqttSource};
use panewise::io::postgres::{PostgresChanges, PostgresQuery, PostgresSink};
use panewise::io::tcp::{TcpSink, TcpSource};
use panewise::prelude::*;
use panewise::testing::{check_sink, check_source};

use crate::brokers::{amqp, declare, mqtt, publish};
use crate::support::*;

/// The kit's first crash falls between a checkpoint and its acknowledgement, and with these the
/// broker's window is full then.
const OVER_A_WINDOW: std::ops::Range<u32> = 0..10_000;

fn numbers() -> Vec<u32> {
    Vec::from_iter(0..300)
}

#[test]
fn kafka_passes() {
    let (_servers, topic) = (shared(), topic(3));
    let source = || KafkaSource::<u32>::new(kafka(&topic), Json);
    let read_back = || {
        // A commit reaches the partitions a moment after it has been confirmed.
        until(|| read(source().until(Bound::Latest)).unwrap().len() >= 300);
        read(source().until(Bound::Latest)).unwrap()
    };
    check_sink(
        numbers(),
        || KafkaSink::new(kafka(&topic), Json).key(Json, |&number: &u32| number),
        read_back,
    );
    check_source(source, numbers());
    check_source(|| source().until(Bound::Latest), numbers());
}

#[test]
fn postgres_passes() {
    let (_servers, name, rows) = (
        shared(),
        table("n int"),
        Vec::from_iter(numbers().into_iter().map(|number| (number,))),
    );
    let query = || PostgresQuery::<(u32,)>::new(DATABASE, format!("TABLE {name}"));
    check_sink(
        rows.clone(),
        || PostgresSink::new(DATABASE, &name),
        || read(query()).unwrap(),
    );
    check_source(query, &rows);

    let slot = format!("FROM pg_replication_slots WHERE slot_name = 'panewise_{name}'");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            until(|| psql(&format!("SELECT confirmed_flush_lsn IS NOT NULL {slot}")) == "t");
            (30..60).for_each(|tens| {
                _ = psql(&format!(
                    "INSERT INTO {name} SELECT generate_series({tens}0, {tens}9)"
                ))
            });
        });
        check_source(
            || PostgresChanges::<(u32,)>::new(DATABASE, &name),
            (0..600).map(|number| Change::Insert((number,))),
        );
    });
    until(|| psql(&format!("SELECT active {slot}")) == "f");
    psql(&format!(
        "SELECT pg_drop_replication_slot(slot_name) {slot}"
    ));
}

/// Reads until a last number, which is left out.
fn until_last(job: Watched<u32>) -> Vec<u32> {
    until(|| job.at_least(1).last() == Some(&u32::MAX));
    job.stop()
        .into_iter()
        .filter(|&number| number != u32::MAX)
        .collect()
}

#[test]
fn mqtt_passes() {
    let (_servers, topic, folder) = (shared(), fresh("tests/t"), TempDir::new().unwrap());
    let source = || MqttSource::<u32>::new(mqtt(&format!("{topic}?client_id={topic}")), Json);
    publish(&topic, &["--retain"], [u32::MAX]);
    let job = Watched::new(&durable(&folder), |pipeline| pipeline.read(source()));
    job.at_least(1);
    check_sink(
        numbers(),
        || MqttSink::new(mqtt(&topic), Json),
        || {
            (
                publish(&topic, &[], [u32::MAX]),
                job.at_least(302),
                until_last(job),
            )
                .2
        },
    );
    // The session is there now, and keeps these.
    publish(&topic, &[], OVER_A_WINDOW);
    check_source(source, OVER_A_WINDOW);
}

#[test]
fn amqp_passes() {
    let (_servers, queue, folder) = (shared(), fresh("queue"), TempDir::new().unwrap());
    let (source, sink) = (
        || AmqpSource::<u32>::new(amqp(&queue), Json),
        || AmqpSink::new(amqp(&queue), Json),
    );
    declare(&queue);
    check_sink(numbers(), sink, || {
        write(vec![u32::MAX], sink(), &RunOptions::default()).unwrap();
        until_last(Watched::new(&durable(&folder), |pipeline| {
            pipeline.read(source())
        }))
    });
    write(
        Vec::from_iter(OVER_A_WINDOW),
        sink(),
        &RunOptions::default(),
    )
    .unwrap();
    check_source(source, OVER_A_WINDOW);
}

#[test]
fn tcp_passes() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("tcp://{}", server.local_addr().unwrap());
    check_sink(
        numbers(),
        || TcpSink::new(&url, Json),
        || {
            server.set_nonblocking(true).unwrap();
            let lines = server
                .incoming()
                .map_while(Result::ok)
                .flat_map(|client| BufReader::new(client).lines());
            Vec::from_iter(lines.map(|line| line.unwrap().parse::<u32>().unwrap()))
        },
    );
    server.set_nonblocking(false).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            server.accept().map(|(mut client, _)| {
                (0..300).for_each(|number| writeln!(client, "{number}").unwrap())
            })
        });
        check_source(|| TcpSource::<u32>::new(&url, Json), numbers());
    });
}
