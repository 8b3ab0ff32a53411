//! The servers that `servers` starts, as their own clients reach them. Whatever needs one that is
//! missing fails.

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::config::FromClientConfig;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/connectors.md")]
mod connectors_page {}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/streams.md")]
mod streams_page {}

pub const BROKER: &str = "127.0.0.1:19092";
pub const LOGIN: &str = "panewise:only-for-tests";
pub const DATABASE: &str = "postgres://panewise:only-for-tests@127.0.0.1:15432/postgres";
pub const PATIENCE: Duration = Duration::from_secs(90);

/// One of the servers' files, such as `ca.pem`.
pub fn file(name: &str) -> String {
    let home = std::env::var_os("PANEWISE_SERVERS")
        .map_or(std::env::temp_dir().join("panewise-servers"), PathBuf::from);
    home.join(name).display().to_string()
}

pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

/// Runs SQL in a folder, and returns a line for each row.
pub fn duckdb(folder: impl AsRef<Path>, sql: &str) -> String {
    let program = "import duckdb, sys\nduckdb.execute(\"SET TimeZone = 'UTC'\")\n\
                   for row in duckdb.execute(sys.argv[1]).fetchall(): print(*row, sep=' | ')";
    let mut python = Command::new("python3");
    output(python.current_dir(folder).args(["-c", program, sql]))
}

pub fn servers(args: &[&str]) -> String {
    output(Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("servers")).args(args))
}

pub fn psql(sql: &str) -> String {
    output(Command::new("psql").args([DATABASE, "-XAtq", "-F,", "-vON_ERROR_STOP=1", "-c", sql]))
}

/// A name that no earlier run has used.
pub fn fresh(stem: &str) -> String {
    format!("{stem}_{:08x}", RandomState::new().hash_one(()) as u32)
}

pub fn table(columns: &str) -> String {
    let name = fresh("t");
    psql(&format!(
        "CREATE TABLE {name} ({columns}); ALTER TABLE {name} REPLICA IDENTITY FULL"
    ));
    name
}

#[track_caller]
pub fn until(mut is_so: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_so() {
        assert!(began.elapsed() < PATIENCE, "it has not happened");
        std::thread::sleep(Duration::from_millis(25));
    }
}

pub fn client<C: FromClientConfig>(settings: &[(&str, &str)]) -> C {
    let all = [("bootstrap.servers", BROKER)]
        .into_iter()
        .chain(settings.iter().copied());
    ClientConfig::from_iter(all.map(|(name, value)| (name.to_owned(), value.to_owned())))
        .create()
        .unwrap()
}

pub fn admin() -> (AdminClient<DefaultClientContext>, AdminOptions) {
    (
        client(&[]),
        AdminOptions::new()
            .request_timeout(Some(PATIENCE / 3))
            .operation_timeout(Some(PATIENCE / 3)),
    )
}

/// Deletes a topic if it exists.
pub fn delete_topic(name: &str) {
    let (admin, options) = admin();
    futures::executor::block_on(admin.delete_topics(&[name], &options)).unwrap();
    until(|| {
        admin
            .inner()
            .fetch_metadata(None, PATIENCE)
            .unwrap()
            .topics()
            .iter()
            .all(|topic| topic.name() != name)
    });
}

pub fn create_topic(name: &str, partitions: i32) {
    create_topic_with(name, partitions, &[]);
}

pub fn create_topic_with(name: &str, partitions: i32, settings: &[(&str, &str)]) {
    let (admin, options) = admin();
    let mut topic = NewTopic::new(name, partitions, TopicReplication::Fixed(1));
    topic.config = settings.into();
    futures::executor::block_on(admin.create_topics([&topic], &options))
        .unwrap()
        .remove(0)
        .unwrap();
    await_partitions(name, partitions);
}

/// Waits until the broker serves the first `partitions` partitions of a topic.
pub fn await_partitions(topic: &str, partitions: i32) {
    until(|| {
        // A client caches that a topic or a partition is unknown, so each try needs a new client.
        let (admin, _) = admin();
        (0..partitions).all(|partition| {
            admin
                .inner()
                .fetch_watermarks(topic, partition, PATIENCE / 30)
                .is_ok()
        })
    });
}

pub fn topic(partitions: i32) -> String {
    let name = fresh("topic");
    create_topic(&name, partitions);
    name
}

pub fn kafka(topic: &str) -> String {
    format!("kafka://{BROKER}/{topic}")
}

/// Sends values to their partitions.
pub fn send(
    producer: &BaseProducer,
    topic: &str,
    records: impl IntoIterator<Item = (i32, impl ToString)>,
) {
    for (partition, value) in records {
        let value = value.to_string();
        while producer
            .send(
                BaseRecord::<(), _>::to(topic)
                    .partition(partition)
                    .payload(&value),
            )
            .is_err()
        {
            producer.poll(Duration::from_millis(5));
        }
    }
    producer.flush(PATIENCE).unwrap();
}

pub fn produce(topic: &str, records: impl IntoIterator<Item = (i32, impl ToString)>) {
    send(&client(&[("enable.idempotence", "true")]), topic, records);
}
