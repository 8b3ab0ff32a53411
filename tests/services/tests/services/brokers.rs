use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use panewise::io::amqp::{AmqpSink, AmqpSource};
use panewise::io::codec::{Json, Utf8, WithTopic};
use panewise::io::mqtt::{MqttSink, MqttSource};
use panewise::io::tcp::{TcpSink, TcpSource};
use panewise::prelude::*;
use panewise::source::Source;

use crate::support::*;

pub fn mqtt(topic: &str) -> String {
    format!("mqtt://{LOGIN}@127.0.0.1:11883/{topic}")
}

pub fn amqp(queue: &str) -> String {
    format!("amqp://{LOGIN}@127.0.0.1:15672?queue={queue}")
}

/// Publishes with Mosquitto's own client.
pub fn publish(topic: &str, flags: &[&str], lines: impl IntoIterator<Item: ToString>) {
    let mut command = Command::new("mosquitto_pub");
    let mut child = command
        .args(["-L", &mqtt(topic), "-q", "1", "-l"])
        .args(flags)
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let text = String::from_iter(lines.into_iter().map(|line| line.to_string() + "\n"));
    child
        .stdin
        .take()
        .unwrap()
        .write_all(text.as_bytes())
        .unwrap();
    assert!(child.wait().unwrap().success());
}

/// Reads without checkpoints, which a source that acknowledges allows only under at most once.
fn read_once(source: impl Source) -> panewise::Result<()> {
    let pipeline = Pipeline::new();
    pipeline.read(source).for_each(drop);
    pipeline
        .run(&RunOptions::default().with_guarantee(Guarantee::AtMostOnce))
        .map(drop)
}

/// Creates a queue unless it exists, and returns how many messages are ready in it.
pub fn declare(queue: &str) -> u32 {
    declare_with(queue, &[])
}

fn declare_with(queue: &str, arguments: &[(&str, AMQPValue)]) -> u32 {
    let mut table = FieldTable::default();
    for (name, value) in arguments {
        table.insert((*name).into(), value.clone());
    }
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let connection = lapin::Connection::connect(
            &format!("amqp://{LOGIN}@127.0.0.1:15672"),
            Default::default(),
        )
        .await
        .unwrap();
        let (channel, options) = (
            connection.create_channel().await.unwrap(),
            QueueDeclareOptions {
                durable: true,
                ..Default::default()
            },
        );
        let ready = channel
            .queue_declare(queue.into(), options, table)
            .await
            .unwrap()
            .message_count();
        connection
            .close(200, "".into())
            .await
            .map(|()| ready)
            .unwrap()
    })
}

#[test]
fn mqtt_keeps_its_session_over_a_stop_and_repeats_nothing_not_even_a_retained_message() {
    let (_servers, root, folder) = (shared(), fresh("tests/t"), TempDir::new().unwrap());
    let secure = |topic: &str| {
        format!(
            "mqtts://{LOGIN}@localhost:18883/{root}/{topic}?ca={}",
            file("ca.pem")
        )
    };
    let start = || {
        Watched::new(&durable(&folder), |pipeline| {
            pipeline.read(MqttSource::new(secure("#"), WithTopic(Utf8)))
        })
    };
    publish(&format!("{root}/old"), &["--retain"], ["kept"]);
    let job = start();
    assert_eq!(
        (job.at_least(1), job.stop()).1,
        [(format!("{root}/old"), "kept".into())]
    );

    let (large, own) = ("x".repeat(300_000), root.clone());
    let sink =
        MqttSink::new(secure(""), Utf8).topic(move |text: &String| format!("{own}/{}", text.len()));
    write(vec![large.clone()], sink, &RunOptions::default()).unwrap();
    let job = start();
    job.at_least(1);
    job.await_checkpoint();
    assert!(job.stop() == [(format!("{root}/300000"), large)]);

    // Mosquitto sends a returning client far more than its window.
    publish(&format!("{root}/many"), &[], 0..50_000);
    let job = start();
    job.at_least(50_000);
    job.await_checkpoint();
    assert!(
        job.stop()
            .into_iter()
            .map(|(_, text)| text)
            .eq((0..50_000).map(|number| number.to_string()))
    );
    let job = start();
    job.await_checkpoint();
    assert_eq!(job.stop().len(), 0);
}

#[test]
fn amqp_acknowledges_at_a_checkpoint_which_a_full_window_brings_forward() {
    let (_servers, queue, folder) = (shared(), fresh("queue"), TempDir::new().unwrap());
    let secure = format!(
        "amqps://{LOGIN}@localhost:15671?queue={queue}&ca={}",
        file("ca.pem")
    );
    declare(&queue);
    write(
        Vec::from_iter(0..20_000),
        AmqpSink::new(&secure, Json),
        &RunOptions::default().with_parallelism(1),
    )
    .unwrap();
    let options = durable(&folder).with_checkpoint_interval(hours(1));
    let start = || {
        Watched::new(&options, |pipeline| {
            pipeline.read(AmqpSource::<u32>::new(&secure, Json))
        })
    };
    let job = start();
    assert!(
        (job.at_least(20_000), job.stop())
            .1
            .into_iter()
            .eq(0..20_000)
    );

    write(
        vec![7],
        AmqpSink::new(amqp(&queue), Json),
        &RunOptions::default(),
    )
    .unwrap();
    let job = start();
    job.at_least(1);
    until(|| job.0.report().steps[0].lag == Some(0));
    assert_eq!(job.stop(), [7]);

    write(
        vec!["x"],
        AmqpSink::new(amqp(&queue), Utf8),
        &RunOptions::default(),
    )
    .unwrap();
    assert_fails(&format!("message 1 of this run, from `{queue}`"), || {
        start().0.wait()
    });
    until(|| declare(&queue) == 1);
}

#[test]
fn mistakes_are_named() {
    let (_servers, options) = (shared(), RunOptions::default());
    let wrong = |url: String| url.replace("only-for-tests", "wrong-password");
    for (url, cause) in [
        (wrong(mqtt("tests/a")), "cannot log in"),
        (format!("mqtt://{}/a", nowhere()), "Connection refused"),
        (format!("mqtts://{LOGIN}@localhost:18883/a"), "certificate"),
        (mqtt("a/#/b"), "is no topic"),
    ] {
        assert_fails(cause, || read_once(MqttSource::new(&url, Utf8)));
        assert_fails(cause, || {
            write(vec![1], MqttSink::new(&url, Json), &options)
        });
    }
    assert_fails("NotAuthorized", || {
        write(vec![1], MqttSink::new(mqtt("forbidden"), Json), &options)
    });
    for (url, cause) in [
        (wrong(amqp("a")), "ACCESS_REFUSED"),
        (
            format!("amqp://{}?queue=a", nowhere()),
            "Connection refused",
        ),
        (
            format!("amqps://{LOGIN}@localhost:15671?queue=a"),
            "certificate",
        ),
        (amqp("missing"), "no queue 'missing'"),
    ] {
        assert_fails(cause, || read_once(AmqpSource::new(&url, Utf8)));
        assert_fails(cause, || {
            write(vec![1], AmqpSink::new(&url, Json), &options)
        });
    }
    let unbound = format!("amqp://{LOGIN}@127.0.0.1:15672?exchange=amq.direct&routing_key=lost");
    assert_fails("takes the routing key `lost`", || {
        write(vec![1], AmqpSink::new(unbound, Json), &options)
    });
    assert_fails("Connection refused", || {
        read(TcpSource::new(format!("tcp://{}", nowhere()), Utf8))
    });
}

#[test]
fn tcp_reconnects_as_a_client_and_sends_lines() {
    let (server, options) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        RunOptions::default().with_parallelism(1),
    );
    let url = format!("tcp://{}", server.local_addr().unwrap());
    let job = Watched::new(&options, |pipeline| {
        pipeline.read(TcpSource::new(&url, Utf8))
    });
    for text in ["a\r\n\nb", "c\n"] {
        server
            .accept()
            .unwrap()
            .0
            .write_all(text.as_bytes())
            .unwrap();
    }
    job.at_least(4);
    until(|| job.0.report().steps[0].lag == Some(0));
    assert_eq!(job.stop(), ["a", "", "b", "c"]);

    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("tcp://{}", server.local_addr().unwrap());
    write(vec!["a\nb", "c"], TcpSink::new(&url, Json), &options).unwrap();
    assert_eq!(
        Vec::from_iter(
            BufReader::new(server.accept().unwrap().0)
                .lines()
                .map(Result::unwrap)
        ),
        [r#""a\nb""#, r#""c""#]
    );
    assert_fails("line break", || {
        write(vec!["a\nb"], TcpSink::new(&url, Utf8), &options)
    });
}

#[test]
fn tcp_listens_on_loopback_with_tls_and_outlasts_a_bad_client() {
    let (address, options) = (nowhere(), RunOptions::default().with_parallelism(1));
    let port = address.rsplit(':').next().unwrap();
    let url = format!(
        "tls://:{port}?listen&cert={}&key={}",
        file("cert.pem"),
        file("key.pem")
    );
    let job = Watched::new(&options, |pipeline| {
        pipeline.read(TcpSource::new(url, Utf8))
    });
    until(|| {
        TcpStream::connect(&address)
            .is_ok_and(|mut plain| plain.write_all(b"no handshake\n").is_ok())
    });
    let sink = || {
        TcpSink::new(
            format!("tls://localhost:{port}?ca={}", file("ca.pem")),
            Utf8,
        )
    };
    write(vec!["x".repeat((1 << 20) + 1)], sink(), &options).unwrap();
    until(|| {
        job.0
            .report()
            .notices
            .iter()
            .any(|notice| notice.contains("longer than 1 MiB"))
    });
    write(vec!["fine".to_owned()], sink(), &options).unwrap();
    assert_eq!((job.at_least(1), job.stop()).1, ["fine"]);
}

#[test]
fn without_checkpoints_no_message_is_taken_unless_at_most_once_is_asked_for() {
    let (_servers, queue) = (shared(), fresh("queue"));
    declare(&queue);
    write(
        vec![1, 2, 3],
        AmqpSink::new(amqp(&queue), Json),
        &RunOptions::default(),
    )
    .unwrap();
    assert_fails("--checkpoint-dir", || {
        read(AmqpSource::new(amqp(&queue), Utf8))
    });
    assert_fails("--checkpoint-dir", || {
        read(MqttSource::new(mqtt("tests/a"), Utf8))
    });
    assert_eq!(declare(&queue), 3);

    let options = RunOptions::default().with_guarantee(Guarantee::AtMostOnce);
    let job = Watched::new(&options, |pipeline| {
        pipeline.read(AmqpSource::new(amqp(&queue), Utf8))
    });
    job.at_least(3);
    assert_eq!(job.stop().len(), 3);
}

#[test]
fn a_quorum_queue_drops_only_the_message_that_fails_the_job_again_and_again() {
    let (_servers, queue, folder) = (shared(), fresh("queue"), TempDir::new().unwrap());
    let arguments = [
        ("x-queue-type", AMQPValue::LongString("quorum".into())),
        ("x-delivery-limit", AMQPValue::LongInt(6)),
    ];
    declare_with(&queue, &arguments);
    let messages = ["bad".to_owned()]
        .into_iter()
        .chain((0..40).map(|number| number.to_string()));
    write(
        messages.collect(),
        AmqpSink::new(amqp(&queue), Utf8),
        &RunOptions::default().with_parallelism(1),
    )
    .unwrap();

    let out = folder.path().join("out");
    let start = || {
        let pipeline = Pipeline::new();
        pipeline
            .read(AmqpSource::<u32>::new(amqp(&queue), Json))
            .write(Jsonl::new(&out).parts());
        pipeline
            .spawn(&RunOptions::default().with_checkpoint_dir(folder.path().join("state")))
            .unwrap()
    };
    for _ in 0..7 {
        let job = start();
        until(|| job.status().has_ended());
        assert_fails("expected value", || job.wait());
    }
    let _job = start();
    let written =
        || BTreeSet::from_iter(read(Jsonl::<u32>::new(out.join("part-*"))).unwrap_or_default());
    until(|| written().into_iter().eq(0..40));
}

#[test]
fn a_queue_that_goes_with_its_last_consumer_outlasts_a_change_of_prefetch() {
    let (_servers, queue, folder) = (shared(), fresh("queue"), TempDir::new().unwrap());
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let url = format!("amqp://{LOGIN}@127.0.0.1:15672");
        let connection = lapin::Connection::connect(&url, Default::default())
            .await
            .unwrap();
        let options = QueueDeclareOptions {
            auto_delete: true,
            ..Default::default()
        };
        let channel = connection.create_channel().await.unwrap();
        channel
            .queue_declare(queue.as_str().into(), options, Default::default())
            .await
            .unwrap();
    });
    let job = Watched::new(&durable(&folder), |pipeline| {
        pipeline.read(AmqpSource::<u32>::new(amqp(&queue), Json))
    });
    job.await_checkpoint();
    let options = RunOptions::default().with_parallelism(1);
    write(
        Vec::from_iter(0..3000),
        AmqpSink::new(amqp(&queue), Json),
        &options,
    )
    .unwrap();
    assert!(job.at_least(3000).into_iter().eq(0..3000));
}

#[test]
fn a_stream_queue_is_refused_and_a_single_active_consumer_is_not() {
    let (_servers, stream, single, folder) = (
        shared(),
        fresh("queue"),
        fresh("queue"),
        TempDir::new().unwrap(),
    );
    declare_with(
        &stream,
        &[("x-queue-type", AMQPValue::LongString("stream".into()))],
    );
    assert_fails("is a stream", || {
        read_once(AmqpSource::new(amqp(&stream), Utf8))
    });

    let quorum = ("x-queue-type", AMQPValue::LongString("quorum".into()));
    declare_with(
        &single,
        &[
            quorum,
            ("x-single-active-consumer", AMQPValue::Boolean(true)),
        ],
    );
    write(
        vec![1, 2],
        AmqpSink::new(amqp(&single), Json),
        &RunOptions::default().with_parallelism(1),
    )
    .unwrap();
    let job = Watched::new(&durable(&folder), |pipeline| {
        pipeline.read(AmqpSource::<u32>::new(amqp(&single), Json))
    });
    assert_eq!(job.at_least(2), [1, 2]);
}

#[test]
fn mqtt_leaves_its_old_topic_behind_and_notices_a_lost_session() {
    let (_servers, root, folder, client) = (
        shared(),
        fresh("tests/t"),
        TempDir::new().unwrap(),
        fresh("client"),
    );
    let start = |topic: &str| {
        let url = mqtt(&format!("{root}/{topic}?client_id={client}"));
        Watched::new(&durable(&folder), |pipeline| {
            pipeline.read(MqttSource::new(url, Utf8))
        })
    };
    let session = |flags: &[&str]| {
        let mut command = Command::new("mosquitto_sub");
        command
            .args([
                "-L",
                &mqtt(&format!("{root}/other")),
                "-V",
                "5",
                "-i",
                &client,
                "-W",
                "1",
            ])
            .args(flags);
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };
    for topic in ["old", "né/w"] {
        publish(&format!("{root}/{topic}"), &["--retain"], [topic]);
    }
    let job = start("old");
    job.at_least(1);
    job.await_checkpoint();
    job.stop();

    publish(&format!("{root}/old"), &[], ["while it was stopped"]);
    let job = start("né/+");
    job.at_least(1);
    job.await_checkpoint();
    assert_eq!(job.stop(), ["né/w"]);
    publish(&format!("{root}/old"), &[], ["after the change"]);
    publish(&format!("{root}/né/x"), &[], ["kept"]);
    assert_eq!(session(&["--disable-clean-session", "-q", "1"]), "kept\n");

    session(&[]);
    assert_fails("has no session for it", || start("né/+").0.wait());
}

#[test]
fn a_stop_or_a_drain_takes_every_line_that_tcp_has_been_sent() {
    for is_drain in [false, true] {
        let (address, folder) = (nowhere(), TempDir::new().unwrap());
        let options = durable(&folder).with_batch_size(100).with_buffer(1);
        let job = Watched::new(&options, |pipeline| {
            let lines = pipeline.read(TcpSource::new(format!("tcp://{address}?listen"), Utf8));
            lines.filter(|line| {
                std::thread::sleep(millis(u64::from(line.ends_with("00"))));
                true
            })
        });
        until(|| TcpStream::connect(&address).is_ok());
        let mut client = TcpStream::connect(&address).unwrap();
        client
            .write_all(
                String::from_iter((0..30_000).map(|number| format!("{number}\n"))).as_bytes(),
            )
            .unwrap();
        job.at_least(1);
        if is_drain {
            job.0.drain()
        } else {
            job.0.stop()
        }
        assert_eq!(job.0.wait().unwrap().written, 30_000);
    }
}
