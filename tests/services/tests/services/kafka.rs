use futures::executor::block_on;
use panewise::io::codec::{Avro, Decode, Json, Raw, Utf8};
use panewise::io::kafka::{Bound, KafkaSink, KafkaSource, Message};
use panewise::prelude::*;
use rdkafka::admin::NewPartitions;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{Offset, TopicPartitionList};
use serde::{Deserialize, Serialize};

use crate::support::*;

fn numbers(topic: &str) -> KafkaSource<i64> {
    KafkaSource::new(kafka(topic), Json)
}

fn all(topic: &str) -> Vec<i64> {
    let mut all = read(numbers(topic).until(Bound::Latest)).unwrap();
    all.sort_unstable();
    all
}

fn offsets(topic: &str, offsets: &[i64]) -> Bound {
    Bound::Offsets(
        (0..)
            .zip(offsets)
            .map(|(partition, &offset)| ((topic.into(), partition), offset))
            .collect(),
    )
}

fn transactional() -> BaseProducer {
    let producer: BaseProducer = client(&[("transactional.id", &fresh("test"))]);
    producer.init_transactions(PATIENCE).unwrap();
    producer
}

#[test]
fn a_bounded_read_ends_behind_commit_markers_and_aborted_records_and_the_group_has_no_lag() {
    let (_servers, topic, group, producer) = (shared(), topic(3), fresh("group"), transactional());
    producer.begin_transaction().unwrap();
    send(&producer, &topic, [(0, 1), (0, 2)]);
    producer.commit_transaction(PATIENCE).unwrap();
    producer.begin_transaction().unwrap();
    send(&producer, &topic, [(0, 3), (1, 4)]);
    producer.abort_transaction(PATIENCE).unwrap();
    let (observer, mut places) = (
        client::<BaseConsumer>(&[("group.id", &group)]),
        TopicPartitionList::new(),
    );
    until(|| {
        [0, 1].map(|partition| {
            observer
                .fetch_watermarks(&topic, partition, PATIENCE)
                .unwrap()
                .1
        }) == [5, 2]
    });
    assert_eq!(all(&topic), [1, 2]);

    let folder = TempDir::new().unwrap();
    let job = Watched::new(&durable(&folder), |pipeline| {
        pipeline.read(numbers(&format!("{topic}?group.id={group}")))
    });
    places.add_partition_range(&topic, 0, 1);
    let committed = || {
        observer
            .committed_offsets(places.clone(), PATIENCE)
            .unwrap()
    };
    until(|| {
        committed()
            .elements()
            .iter()
            .map(|place| place.offset())
            .eq([5, 2].map(Offset::Offset))
    });
    assert_eq!(
        (job.0.report().steps[0].lag, job.stop()),
        (Some(0), vec![1, 2])
    );
}

#[test]
fn it_starts_and_ends_at_times_and_offsets() {
    let (_servers, topic, producer) = (shared(), topic(1), client::<BaseProducer>(&[]));
    let now = Timestamp::from(std::time::SystemTime::now());
    for number in 0..6 {
        let (text, time) = (number.to_string(), (now + secs(number)).as_millis());
        producer
            .send(
                BaseRecord::<(), _>::to(&topic)
                    .payload(&text)
                    .timestamp(time),
            )
            .unwrap();
    }
    producer.flush(PATIENCE).unwrap();
    let between = |start, end| read(numbers(&topic).start(start).until(end));
    assert_eq!(
        between(Bound::Time(now + secs(2)), Bound::Time(now + secs(4))).unwrap(),
        [2, 3]
    );
    assert_eq!(
        between(offsets(&topic, &[4]), Bound::Time(now + hours(1))).unwrap(),
        [4, 5]
    );
    assert_eq!(
        between(Bound::Earliest, offsets(&topic, &[1])).unwrap(),
        [0]
    );
    assert_eq!(between(Bound::Latest, Bound::Latest).unwrap(), [0; 0]);
    assert_fails("no offset 7", || {
        between(offsets(&topic, &[7]), Bound::Latest)
    });

    let ((admin, options), mut expired) = (admin(), TopicPartitionList::new());
    expired
        .add_partition_offset(&topic, 0, Offset::Offset(3))
        .unwrap();
    block_on(admin.delete_records(&expired, &options)).unwrap();
    assert_fails("does not hold offset 1", || {
        between(offsets(&topic, &[1]), Bound::Latest)
    });
}

#[test]
fn a_job_that_started_at_the_end_reads_new_partitions_and_topics_from_their_start() {
    let (_servers, topic, folder) = (shared(), topic(1), TempDir::new().unwrap());
    let grow = |count, number| {
        let (admin, options) = admin();
        block_on(admin.create_partitions([&NewPartitions::new(&topic, count)], &options))
            .unwrap()
            .remove(0)
            .unwrap();
        await_partitions(&topic, count as i32);
        produce(&topic, [(count as i32 - 1, number)]);
    };
    let source = || {
        numbers("")
            .matching(format!("{topic}.*"))
            .start(Bound::Latest)
    };
    produce(&topic, [(0, 0)]);
    let job = Watched::new(&durable(&folder), |pipeline| pipeline.read(source()));
    grow(2, 1);
    job.at_least(1);
    create_topic(&format!("{topic}b"), 1);
    produce(&format!("{topic}b"), [(0, 2)]);
    job.at_least(2);
    assert_eq!(job.stop(), [1, 2]);

    grow(3, 3);
    let job = Watched::new(&durable(&folder).with_parallelism(3), |pipeline| {
        pipeline.read(source())
    });
    job.at_least(1);
    job.await_checkpoint();
    assert_eq!(job.stop(), [3]);
}

fn sums(times: PCollection<i64>) -> PCollection<i64> {
    times
        .window_into(Window::fixed(secs(10)).too_late(TooLate::Fail))
        .sum_globally()
}

#[test]
fn silent_partitions_do_not_hold_windows_open_and_those_with_input_do() {
    let (_servers, topic) = (shared(), topic(3));
    produce(
        &topic,
        (0..20_000)
            .map(|number| (0, number / 100))
            .chain([(1, 5), (1, 500)]),
    );
    let source = numbers(&topic)
        .event_time(|&time| Timestamp::from_secs(time))
        .watermark_lag(secs(0))
        .idle_after(secs(1));
    let job = Watched::new(
        &RunOptions::default()
            .with_parallelism(1)
            .with_batch_size(50),
        |pipeline| sums(pipeline.read(source)),
    );
    assert_eq!(job.at_least(19)[..2], [4505, 14_500]);
    job.stop();
}

#[test]
fn history_hands_over_to_the_topic_without_gap_or_overlap() {
    let (_servers, topic, folder) = (shared(), topic(2), TempDir::new().unwrap());
    std::fs::write(
        folder.path().join("history"),
        String::from_iter((0..28).map(|time| format!("{time}\n"))),
    )
    .unwrap();
    produce(&topic, (22..=42).map(|time| (time % 2, time)));
    let time = |&time: &i64| Timestamp::from_secs(time);
    let source = || {
        let history = Jsonl::new(folder.path().join("history"))
            .event_time(time)
            .replay(secs(0));
        history
            .then(
                numbers(&topic)
                    .event_time(time)
                    .watermark_lag(secs(0))
                    .idle_after(None),
            )
            .at(Timestamp::from_secs(25))
    };
    let state = TempDir::new().unwrap();
    let job = Watched::new(&durable(&state).with_parallelism(1), |pipeline| {
        sums(pipeline.read(source()))
    });
    assert_eq!((job.at_least(4), job.stop()).1, [45, 145, 245, 345]);
    std::fs::remove_file(folder.path().join("history")).unwrap();
    produce(&topic, [(0, 50), (1, 51)]);
    let job = Watched::new(&durable(&state), |pipeline| sums(pipeline.read(source())));
    assert_eq!((job.at_least(1), job.stop()).1, [123]);
}

#[test]
fn keys_headers_tombstones_and_computed_topics_arrive() {
    let (_servers, even, odd, options) = (shared(), topic(8), topic(1), RunOptions::default());
    let topics = [even.clone(), odd.clone()];
    let sink = KafkaSink::new(kafka(""), Utf8)
        .topic(move |number: &usize| topics[number % 2].clone())
        .key(Raw, |_| "21");
    let headers = vec![("a".to_owned(), Some(vec![0, 255])), ("a".to_owned(), None)];
    let own = headers.clone();
    write(vec![1, 2], sink.headers(move |_| own.clone()), &options).unwrap();
    let messages =
        |topic: &str| read(KafkaSource::messages(kafka(topic), Utf8).until(Bound::Latest)).unwrap();
    until(|| messages(&even).len() == 1);
    let Message {
        key,
        headers: found,
        value,
        partition,
        ..
    } = messages(&even).remove(0);
    // Java's murmur2 of "21" is -973932308.
    assert_eq!(
        (key, found, value, partition),
        (
            Some(b"21".into()),
            headers,
            Some("2".into()),
            (-973_932_308 & 0x7fff_ffff) % 8
        )
    );
    assert_eq!(all(&odd), [1]);

    let (table, pipeline) = (topic(1), Pipeline::new());
    let points = pipeline.read(
        TestStream::new()
            .element(('a', 3), at("12:00"))
            .element(('a', 4), at("12:01")),
    );
    let sums = points
        .window_into(Window::global().trigger(AtCount(1).repeat()).retracting())
        .sum_per_key();
    sums.filter(|&(_, sum)| sum < 5)
        .upserts()
        .write(KafkaSink::upserts(kafka(&table), Json));
    pipeline.run(&options).unwrap();
    until(|| messages(&table).len() == 2);
    let rows = Vec::from_iter(
        messages(&table)
            .into_iter()
            .map(|row| (row.key.unwrap(), row.value)),
    );
    assert_eq!(
        rows,
        [(b"\"a\"".into(), Some("3".into())), (b"\"a\"".into(), None)]
    );
    assert_fails("offset 1: it is a tombstone", || {
        read(numbers(&table).until(Bound::Latest))
    });
}

#[test]
fn a_bad_record_stops_the_job_or_is_set_aside() {
    let (_servers, topic, pipeline) = (shared(), topic(2), Pipeline::new());
    produce(&topic, [(1, "1"), (1, "{"), (1, "3")]);
    let place = format!("topic `{topic}`, partition 1, offset 1");
    assert_fails(&place, || read(numbers(&topic).until(Bound::Latest)));
    let (good, bad) = pipeline.read_with_rejects(numbers(&topic).until(Bound::Latest));
    let (good, bad) = (
        good.collect(),
        bad.map(|reject| (reject.input, reject.record)).collect(),
    );
    pipeline.run(&RunOptions::default()).unwrap();
    assert_eq!(
        (good.take(), bad.take()),
        (vec![1, 3], vec![(place, "{".into())])
    );
}

#[test]
fn avro_goes_through_the_registry() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Sale {
        cents: i64,
        note: Option<String>,
    }

    let (_servers, topic, avro) = (
        shared(),
        topic(1),
        Avro::new("http://127.0.0.1:18081/apis/ccompat/v6"),
    );
    let schema = r#"{"type": "record", "name": "Sale", "fields": [{"name": "note", "type": ["null", "string"]}, {"name": "cents", "type": "long"}]}"#;
    let sales = vec![
        Sale {
            cents: -2,
            note: Some("é".into()),
        },
        Sale {
            cents: 64,
            note: None,
        },
    ];
    let options = RunOptions::default()
        .with_parallelism(1)
        .with_guarantee(Guarantee::AtLeastOnce);
    write(
        sales.clone(),
        KafkaSink::new(kafka(&topic), avro.clone().with_schema(schema)),
        &options,
    )
    .unwrap();
    let bytes = read(KafkaSource::new(kafka(&topic), Raw).until(Bound::Latest)).unwrap();
    assert_eq!(
        (bytes[0][0], &bytes[0][5..], &bytes[1][5..]),
        (0, &[2, 4, 0xc3, 0xa9, 3][..], &[0, 0x80, 1][..])
    );

    let source = |avro: Avro| KafkaSource::<Sale>::new(kafka(&topic), avro).until(Bound::Latest);
    assert_eq!(
        read(source(Avro::new("http://127.0.0.1:18081/apis/ccompat/v6/"))).unwrap(),
        sales
    );
    assert_fails("answers 404", || {
        read(source(Avro::new("http://127.0.0.1:18081/elsewhere")))
    });
    assert_fails("cannot reach", || {
        read(source(Avro::new(format!("http://{LOGIN}@{}", nowhere()))))
    });
    let narrow = KafkaSink::new(
        kafka(&topic),
        avro.clone().with_schema(schema.replace("long", "int")),
    );
    assert_fails("too large for an `int`", || {
        write(
            vec![Sale {
                cents: 1 << 32,
                note: None,
            }],
            narrow,
            &options,
        )
    });
    assert!(Decode::<Sale>::decode(&avro, "", &bytes[0][..5]).is_err());
    write(
        vec![vec![0, 0, 9, 9, 9, 1]],
        KafkaSink::new(kafka(&topic), Raw),
        &options,
    )
    .unwrap();
    assert_fails("offset 2: the registry has no schema", || {
        read(source(avro))
    });
}

#[test]
fn tls_and_a_password_work_and_mistakes_are_named() {
    let (_servers, topic, folder) = (shared(), topic(1), TempDir::new().unwrap());
    let secure = |login: &str| {
        format!(
            "kafkas://{login}@127.0.0.1:19093/{topic}?ssl.ca.location={}",
            file("ca.pem")
        )
    };
    let source = |url: String| read(KafkaSource::<i64>::new(url, Json).until(Bound::Latest));
    let sink = |url: String| write(vec![7], KafkaSink::new(url, Json), &RunOptions::default());
    write(
        vec![7],
        KafkaSink::new(secure(LOGIN), Json),
        &durable(&folder),
    )
    .unwrap();
    until(|| source(secure(LOGIN)).unwrap() == [7]);
    let mistakes = [
        (secure("panewise:wrong-password"), "cannot log in"),
        (
            format!("kafkas://{LOGIN}@127.0.0.1:19093/{topic}"),
            "certificate",
        ),
        (
            format!("kafka://{}/{topic}", nowhere()),
            "Connection refused",
        ),
        (kafka("missing"), "there is no topic `missing`"),
        (
            kafka(&format!("{topic}?sasl.pasword=wrong-password")),
            "sasl.pasword",
        ),
        (BROKER.into(), "kafka://"),
    ];
    std::thread::scope(|scope| {
        for (url, cause) in &mistakes {
            scope.spawn(|| assert_fails(cause, || source(url.clone())));
            scope.spawn(|| assert_fails(cause, || sink(url.clone())));
        }
    });
    let large = vec![vec![0; 1_000_000]];
    assert_fails("the limit is 1000000", || {
        write(
            large,
            KafkaSink::new(kafka(&topic), Raw).id("large"),
            &RunOptions::default(),
        )
    });
}

#[test]
fn a_marker_that_is_ahead_or_missing_is_refused_even_behind_an_open_transaction() {
    let (_servers, input, output) = (shared(), topic(1), topic(1));
    let ([first, second, third], id) = ([(); 3].map(|()| TempDir::new().unwrap()), fresh("sink"));
    let start = |folder: &TempDir, id: &str| {
        let pipeline = Pipeline::new();
        pipeline
            .read(numbers(&input))
            .write(KafkaSink::new(kafka(&output), Json).id(id))
            .named("out");
        pipeline.spawn(&durable(folder))
    };
    // This makes sure that the topic of markers exists.
    write(
        vec![0],
        KafkaSink::new(kafka(&output), Json),
        &durable(&third),
    )
    .unwrap();
    let job = start(&first, &id).unwrap();
    produce(&input, [(0, 1)]);
    until(|| all(&output) == [0, 1]);
    job.stop();
    job.wait().unwrap();
    assert_fails("output from an earlier run", || start(&second, &id)?.wait());
    assert_fails("has no record of checkpoint", || {
        start(&first, "another")?.wait()
    });

    let (id, hider, [third, fourth]) = (
        fresh("sink"),
        transactional(),
        [(); 2].map(|()| TempDir::new().unwrap()),
    );
    let job = start(&third, &id).unwrap();
    until(|| all(&output) == [0, 1, 1]);
    hider.begin_transaction().unwrap();
    hider
        .send(
            BaseRecord::to("panewise-commits")
                .key("hider")
                .payload("null"),
        )
        .unwrap();
    hider.flush(PATIENCE).unwrap();
    job.savepoint(&fourth.path().join("saved").display().to_string())
        .unwrap();
    produce(&input, [(0, 2)]);
    until(|| all(&output) == [0, 1, 1, 2]);
    job.stop();
    job.wait().unwrap();
    let pipeline = Pipeline::new();
    pipeline
        .read(numbers(&input))
        .write(KafkaSink::new(kafka(&output), Json).id(&id))
        .named("out");
    let options = RunOptions::default()
        .with_checkpoint_dir(fourth.path().join("state"))
        .with_savepoint(fourth.path().join("saved"));
    let job = pipeline.spawn(&options).unwrap();
    until(|| {
        job.report()
            .notices
            .iter()
            .any(|notice| notice.contains("waits for another's transaction"))
    });
    hider.abort_transaction(PATIENCE).unwrap();
    assert_fails("would go back and repeat", || job.wait());
    assert_eq!(all(&output), [0, 1, 1, 2]);
}

#[test]
fn a_topic_that_is_created_again_fails_the_job_until_the_loss_is_accepted() {
    let (_servers, topic, folder) = (shared(), topic(1), TempDir::new().unwrap());
    let start = |options| Watched::new(&options, |pipeline| pipeline.read(numbers(&topic)));
    let replace = |values: std::ops::Range<i64>| {
        delete_topic(&topic);
        create_topic(&topic, 1);
        produce(&topic, values.map(|value| (0, value)));
    };
    produce(&topic, (0..10).map(|value| (0, value)));
    let job = start(durable(&folder));
    job.at_least(10);
    job.stop();

    replace(100..130);
    assert_fails("has been deleted and created again", || {
        start(durable(&folder)).0.wait()
    });
    let job = start(accepting_loss(durable(&folder)));
    assert!(job.at_least(30).into_iter().eq(100..130));
    job.stop();

    let job = start(durable(&folder));
    job.await_checkpoint();
    replace(200..290);
    assert_fails(&topic, || job.0.wait());
}

#[test]
fn records_that_expire_in_a_partition_that_was_empty_are_missed_only_on_request() {
    let (_servers, topic, folder) = (shared(), topic(2), TempDir::new().unwrap());
    let start = |options| Watched::new(&options, |pipeline| pipeline.read(numbers(&topic)));
    produce(&topic, [(0, 1)]);
    let job = start(durable(&folder));
    job.at_least(1);
    job.stop();

    produce(&topic, [(1, 2), (1, 3)]);
    let ((admin, options), mut first) = (admin(), TopicPartitionList::new());
    first
        .add_partition_offset(&topic, 1, Offset::Offset(1))
        .unwrap();
    block_on(admin.delete_records(&first, &options)).unwrap();
    assert_fails("partition 1 does not hold offset 0", || {
        start(durable(&folder)).0.wait()
    });
    assert_eq!(start(accepting_loss(durable(&folder))).at_least(1), [3]);
}

#[test]
fn a_job_goes_on_after_a_deleted_topic_and_reads_it_if_it_returns() {
    let (_servers, stem, folder) = (shared(), fresh("topic"), TempDir::new().unwrap());
    let [gone, kept] = ["a", "b"].map(|ending| format!("{stem}_{ending}"));
    let start = |options: RunOptions| {
        Watched::new(&options.with_parallelism(2), |pipeline| {
            let seconds = numbers(&format!("{gone},{kept}"))
                .event_time(|&second| Timestamp::from_secs(second));
            let seconds = pipeline.read(seconds.watermark_lag(secs(0)));
            let eager = Window::fixed(secs(100))
                .trigger(AtCount(1).repeat())
                .discarding();
            seconds
                .window_into(eager.too_late(TooLate::Fail))
                .sum_globally()
        })
    };
    for (topic, second) in [(&gone, 1), (&kept, 2)] {
        create_topic(topic, 1);
        produce(topic, [(0, second)]);
    }
    let job = start(durable(&folder));
    job.at_least(2);
    job.stop();

    delete_topic(&gone);
    let pipeline = Pipeline::new();
    pipeline.read(numbers(&gone)).discard();
    assert_fails("--allow-data-loss", || pipeline.run(&durable(&folder)));
    let job = start(accepting_loss(durable(&folder)));
    produce(&kept, [(0, 3)]);
    job.at_least(1);
    create_topic(&gone, 1);
    produce(&gone, [(0, 4)]);
    job.at_least(2);
    assert_eq!(job.stop(), [3, 4]);
    let job = start(durable(&folder));
    produce(&gone, [(0, 5)]);
    assert_eq!(job.at_least(1), [5]);
}
