//! Sets the connectors against their bare clients, in runs that take turns. It needs the servers
//! `kafka` and `postgres`.

use std::pin::pin;
use std::time::{Instant, SystemTime};

use futures::SinkExt;
use panewise::io::codec::Json;
use panewise::io::kafka::{Bound, KafkaSink, KafkaSource};
use panewise::io::postgres::PostgresSink;
use panewise::prelude::*;
use panewise_service_tests::{
    DATABASE, PATIENCE, client, kafka, produce, psql, send, table, topic,
};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord};
use rdkafka::{Message, Offset, TopicPartitionList};
use serde::{Deserialize, Serialize};

const COUNT: u64 = 2_000_000;
const RUNS: usize = 3;
/// The records for the delay, at a thousand a second.
const PACED: u64 = 4000;
const GUARANTEES: [Guarantee; 3] = [
    Guarantee::ExactlyOnce,
    Guarantee::AtLeastOnce,
    Guarantee::AtMostOnce,
];
const PRODUCER: [(&str, &str); 2] = [("enable.idempotence", "true"), ("compression.type", "lz4")];

#[derive(Clone, Serialize, Deserialize)]
struct Sale {
    id: u64,
    shop: String,
    cents: u64,
}

fn sale(id: u64) -> Sale {
    Sale {
        id,
        shop: format!("shop-{}", id % 1000),
        cents: id * 7919 % 100_000,
    }
}

fn json(id: u64) -> (i32, String) {
    (0, serde_json::to_string(&sale(id)).unwrap())
}

/// Prints the median rate of each contender, and its share of the first one's.
fn compare(contenders: &[(String, &dyn Fn())]) {
    let time = |work: &dyn Fn()| (Instant::now(), work()).0.elapsed().as_secs_f64();
    let rounds = Vec::from_iter(
        (0..RUNS).map(|_| Vec::from_iter(contenders.iter().map(|(_, work)| time(work)))),
    );
    for (index, (name, _)) in contenders.iter().enumerate() {
        let median = |of: &dyn Fn(&Vec<f64>) -> f64| {
            let mut all = Vec::from_iter(rounds.iter().map(of));
            all.sort_by(f64::total_cmp);
            all[RUNS / 2]
        };
        let (rate, share) = (
            median(&|round| COUNT as f64 / 1e6 / round[index]),
            median(&|round| round[0] / round[index]),
        );
        println!("{name}: {rate:.2} million a second, {share:.2} of the first");
    }
}

fn consume(topic: &str, count: u64, mut each: impl FnMut(&[u8])) {
    let consumer: BaseConsumer = client(&[
        ("group.id", "rates"),
        ("fetch.queue.backoff.ms", "5"),
        ("fetch.wait.max.ms", "100"),
    ]);
    let mut start = TopicPartitionList::new();
    start
        .add_partition_offset(topic, 0, Offset::Beginning)
        .unwrap();
    consumer.assign(&start).unwrap();
    consumer
        .iter()
        .take(count as usize)
        .for_each(|message| each(message.unwrap().payload().unwrap()));
}

fn run(guarantee: Option<Guarantee>, build: impl FnOnce(&Pipeline)) {
    let (pipeline, folder, options) = (
        Pipeline::new(),
        tempfile::TempDir::new().unwrap(),
        RunOptions::default().with_runner("streaming"),
    );
    build(&pipeline);
    let durable = |guarantee| {
        options
            .clone()
            .with_checkpoint_dir(&folder)
            .with_checkpoint_interval(secs(1))
            .with_guarantee(guarantee)
    };
    pipeline
        .run(&guarantee.map_or(options.clone().with_parallelism(1), durable))
        .unwrap();
}

fn now() -> Timestamp {
    SystemTime::now().into()
}

fn delay(name: &str, write: impl FnOnce(&str)) {
    let (topic, mut delays) = (topic(1), Vec::new());
    std::thread::scope(|scope| {
        let note = |sent: &[u8]| {
            delays.push(now().as_micros() - serde_json::from_slice::<i64>(sent).unwrap())
        };
        scope.spawn(|| consume(&topic, PACED, note));
        write(&topic);
    });
    // The first second has the connecting.
    let delays = &mut delays[1000..];
    delays.sort_unstable();
    println!(
        "{name}: median {} ms, p99 {} ms",
        delays[delays.len() / 2] / 1000,
        delays[delays.len() * 99 / 100] / 1000
    );
}

async fn copy(table: &str, rows: bytes::Bytes) {
    let socket = tokio::net::TcpStream::connect("127.0.0.1:15432")
        .await
        .unwrap();
    let config = DATABASE.parse::<tokio_postgres::Config>().unwrap();
    let (client, connection) = config
        .connect_raw(socket, tokio_postgres::NoTls)
        .await
        .unwrap();
    tokio::spawn(connection);
    let mut sink = pin!(
        client
            .copy_in(&format!("COPY {table} FROM STDIN"))
            .await
            .unwrap()
    );
    for start in (0..rows.len()).step_by(1 << 20) {
        sink.send(rows.slice(start..rows.len().min(start + (1 << 20))))
            .await
            .unwrap();
    }
    assert_eq!(sink.finish().await.unwrap(), COUNT);
}

fn main() {
    let (input, total) = (topic(1), (0..COUNT).map(|id| sale(id).cents).sum::<u64>());
    produce(&input, (0..COUNT).map(json));
    let bare = || {
        let mut sum = 0;
        consume(&input, COUNT, |bytes| {
            sum += serde_json::from_slice::<Sale>(bytes).unwrap().cents
        });
        assert_eq!(sum, total);
    };
    let source = || {
        run(None, |pipeline| {
            let sales =
                pipeline.read(KafkaSource::<Sale>::new(kafka(&input), Json).until(Bound::Latest));
            sales
                .map(|sale| sale.cents)
                .sum_globally()
                .for_each(move |sum| assert_eq!(sum, total));
        })
    };
    compare(&[
        ("read: rdkafka and serde_json".into(), &bare),
        ("read: KafkaSource".into(), &source),
    ]);

    let (sales, runtime) = (
        table("id bigint, shop text, cents bigint"),
        tokio::runtime::Runtime::new().unwrap(),
    );
    let rows = bytes::Bytes::from(String::from_iter(
        (0..COUNT)
            .map(sale)
            .map(|Sale { id, shop, cents }| format!("{id}\t{shop}\t{cents}\n")),
    ));
    let empty = || assert_eq!(psql(&format!("TRUNCATE {sales}")), "");
    let bare = || (runtime.block_on(copy(&sales, rows.clone())), empty()).1;
    let sink = || {
        (
            run(None, |pipeline| {
                _ = pipeline
                    .create(0..COUNT)
                    .map(sale)
                    .write(PostgresSink::new(DATABASE, &sales))
            }),
            empty(),
        )
            .1
    };
    compare(&[
        ("append: COPY of text that is ready".into(), &bare),
        ("append: PostgresSink".into(), &sink),
    ]);

    let output = topic(1);
    let bare = || send(&client(&PRODUCER), &output, (0..COUNT).map(json));
    let sinks = GUARANTEES.map(|guarantee| {
        let sink =
            || KafkaSink::new(kafka(&output), Json).id(panewise_service_tests::fresh("rates"));
        move || {
            run(Some(guarantee), |pipeline| {
                _ = pipeline
                    .read(FromIter::repeatable(0..COUNT))
                    .map(sale)
                    .write(sink())
            })
        }
    });
    let sinks = GUARANTEES
        .iter()
        .zip(&sinks)
        .map(|(guarantee, sink)| (format!("write: {guarantee}"), sink as &dyn Fn()));
    compare(&Vec::from_iter(
        [("write: rdkafka".into(), &bare as &dyn Fn())]
            .into_iter()
            .chain(sinks),
    ));

    delay("delay: rdkafka", |topic| {
        let producer: BaseProducer = client(&PRODUCER);
        for _ in 0..PACED {
            producer
                .send(BaseRecord::<(), _>::to(topic).payload(&now().as_micros().to_string()))
                .unwrap();
            std::thread::sleep(millis(1));
        }
        rdkafka::producer::Producer::flush(&producer, PATIENCE).unwrap();
    });
    for guarantee in GUARANTEES {
        delay(&format!("delay: {guarantee}"), |topic| {
            let ticks = FromIter::repeatable(0..PACED)
                .event_time(|_| Timestamp::EPOCH)
                .rate(1000.0);
            run(Some(guarantee), |pipeline| {
                _ = pipeline
                    .read(ticks)
                    .map(|_| now().as_micros())
                    .write(KafkaSink::new(kafka(topic), Json))
            });
        });
    }
}
