//! Jobs that are killed while their servers restart.
//!
//! For the long form of the first, set `FLIGHTS` to a file of flights and `ROTATION_SIZES` to its
//! expected answer.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::process::{Child, Command};
use std::thread::sleep;

use panewise::io::amqp::AmqpSink;
use panewise::io::codec::Json;
use panewise::prelude::*;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::brokers::{amqp, declare, mqtt, publish};
use crate::support::*;

/// A job in a process of its own, which is started again on another runner after each kill.
struct Victim {
    args: Vec<String>,
    folder: TempDir,
    child: Option<Child>,
    random: SmallRng,
}

impl Victim {
    fn new(args: &[&str]) -> Self {
        let (args, random) = (
            args.iter().map(|&arg| arg.into()).collect(),
            SmallRng::seed_from_u64(args.len() as u64),
        );
        Self {
            args,
            folder: TempDir::new().unwrap(),
            child: None,
            random,
        }
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    fn kill(&mut self) {
        let Some(mut child) = self.child.take() else {
            return;
        };
        child.kill().unwrap();
        assert!(
            matches!(child.wait().unwrap().code(), None | Some(0)) || std::thread::panicking(),
            "{}",
            self.log()
        );
    }

    fn start(&mut self, more: &[&str]) {
        self.kill();
        let (runner, workers) = (
            ["streaming", "microbatch", "direct"][self.random.random_range(0..3)],
            self.random.random_range(1..4),
        );
        let mut command = Command::new(env!("CARGO_BIN_EXE_job"));
        command.args(&self.args).args(more).args([
            "--checkpoint-dir=state",
            "--checkpoint-interval=100ms",
            "--runner",
            runner,
        ]);
        command
            .arg(format!("--parallelism={workers}"))
            .stderr(File::create(self.folder.path().join("log")).unwrap());
        self.child = Some(command.current_dir(&self.folder).spawn().unwrap());
    }

    /// Waits until something is so, while the job runs or has succeeded.
    #[track_caller]
    fn until(&mut self, mut is_so: impl FnMut(&Self) -> bool) {
        until(|| {
            let status = self.child.as_mut().unwrap().try_wait().unwrap();
            assert!(
                status.is_none_or(|status| status.success()),
                "{}",
                self.log()
            );
            is_so(self)
        });
    }

    /// Runs until the answer to a query changes, and for a moment longer.
    #[track_caller]
    fn progress(&mut self, sql: &str) {
        let before = psql(sql);
        self.until(|job| psql(sql) != before || job.log().contains("finished"));
        sleep(millis(self.random.random_range(0..200)));
    }

    fn finish(&mut self) {
        self.start(&[]);
        assert!(
            self.child.take().unwrap().wait().unwrap().success(),
            "{}",
            self.log()
        );
    }
}

impl Drop for Victim {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        }
    }
}

/// What Kafka's own consumer reads.
pub fn committed(topic: &str) -> String {
    let flags = [
        "--bootstrap-server",
        BROKER,
        "--topic",
        topic,
        "--partition=0",
        "--offset=earliest",
        "--timeout-ms=5000",
    ];
    servers(
        &[
            &[
                "kafka",
                "org.apache.kafka.tools.consumer.ConsoleConsumer",
                "--isolation-level=read_committed",
            ],
            &flags[..],
        ]
        .concat(),
    )
    .lines()
    .filter(|line| {
        line.starts_with(|first: char| first == '{' || first.is_ascii_digit())
            && !line.contains("ERROR")
    })
    .map(|line| format!("{line}\n"))
    .collect()
}

/// The answer, by the database, as `size,count` in order of size.
fn rotation_sizes(flights: &str) -> String {
    let name = table(
        "scheduled timestamptz, departed timestamptz, origin text, dest text, carrier text, flight text, tailnum text, dep_delay int, arr_delay text, distance int",
    );
    let header = output(Command::new("sh").args(["-c", "gzip -dc \"$0\" | head -n 1", flights]));
    psql(&format!(
        "\\copy {name} ({header}) FROM PROGRAM 'gzip -dc {flights}' CSV HEADER"
    ));
    psql(&format!(
        "WITH gaps AS (SELECT tailnum, scheduled, coalesce(scheduled - lag(scheduled) OVER (PARTITION BY tailnum ORDER BY scheduled) >= '12h', true) AS begins FROM {name}), \
         numbered AS (SELECT tailnum, sum(begins::int) OVER (PARTITION BY tailnum ORDER BY scheduled) AS number FROM gaps), \
         sizes AS (SELECT count(*) AS size FROM numbered GROUP BY tailnum, number) SELECT size, count(*) FROM sizes GROUP BY 1 ORDER BY 1"
    ))
}

#[test]
fn flights_go_from_kafka_to_a_table_and_a_topic_exactly_once() {
    let (_servers, input, changelog, sizes) = (
        alone(),
        topic(3),
        topic(1),
        table("flights bigint PRIMARY KEY, rotations bigint"),
    );
    let sample = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../examples/data/flights-week.csv.gz"
    );
    let (flights, kills, rows) =
        std::env::var("FLIGHTS").map_or((sample.into(), 4, 6000), |file| (file, 20, 320_000));
    let expected = rotation_sizes(&flights);
    if let Ok(file) = std::env::var("ROTATION_SIZES") {
        assert!(
            fs::read_to_string(file)
                .unwrap()
                .lines()
                .skip(1)
                .collect::<std::collections::BTreeSet<_>>()
                == expected.lines().collect()
        );
    }
    output(Command::new(env!("CARGO_BIN_EXE_job")).args([
        "load",
        &flights,
        &input,
        "--parallelism=1",
        "--guarantee=at-least-once",
    ]));

    let (mut job, everything) = (
        Victim::new(&["rotation-sizes", &input, &sizes, &changelog]),
        format!("TABLE {sizes} ORDER BY 1"),
    );
    let rate = format!("--rate={}", rows / (kills * 3 + 200));
    for kill in 0..kills {
        job.start(&[&rate]);
        job.progress(&everything);
        if let Some(server) = ["kafka", "postgres"].get(kill) {
            restart(server);
            job.progress(&everything);
        }
    }
    assert_ne!(psql(&everything), expected, "the kills came too late");
    job.finish();
    assert_eq!(psql(&everything), expected);

    let (mut standing, log) = (BTreeMap::new(), committed(&changelog));
    for pane in log
        .lines()
        .map(|line| serde_json::from_str::<Pane<(u64, u64)>>(line).unwrap())
    {
        let (size, count) = pane.value;
        let before = if pane.retraction {
            standing.remove(&size)
        } else {
            standing.insert(size, count)
        };
        assert_eq!(before, pane.retraction.then_some(count), "{pane:?}");
    }
    assert_eq!(
        Vec::from_iter(
            standing
                .iter()
                .map(|(size, count)| format!("{size},{count}"))
        )
        .join("\n"),
        expected
    );
    println!(
        "{kills} kills; {} panes and retractions, and {} rows",
        log.lines().count(),
        standing.len()
    );
}

#[test]
fn each_record_is_written_once_wherever_the_kills_fall() {
    let (_servers, input, output, rows) = (shared(), topic(2), topic(1), table("n bigint"));
    produce(&input, (0..60_000).map(|number| (number % 2, number)));
    let (mut job, count) = (
        Victim::new(&["copy", &input, &rows, &output]),
        format!("SELECT count(*), count(DISTINCT n) FROM {rows}"),
    );
    // The table is committed just before the topic, so the shortest waits fall within the topic's
    // transaction.
    for wait in [0, 0, 0, 5, 10, 20, 60, 110] {
        let before = psql(&count);
        job.start(&["--rate=2000"]);
        job.until(|_| psql(&count) != before);
        sleep(millis(wait));
        job.kill();
    }
    job.finish();
    let mut numbers = Vec::from_iter(
        committed(&output)
            .lines()
            .map(|line| line.parse::<i32>().unwrap()),
    );
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..60_000) && psql(&count) == "60000,60000");
}

#[test]
fn change_capture_under_pgbench_ends_equal_to_the_database() {
    let (_servers, totals) = (
        alone(),
        table("bid int PRIMARY KEY, accounts bigint, balance bigint"),
    );
    let pgbench = |args: &[&str]| {
        let mut command = Command::new("pgbench");
        command
            .args(args)
            .arg(DATABASE)
            .stdout(std::process::Stdio::null())
            .stderr(std::process::Stdio::null())
            .spawn()
            .unwrap()
    };
    assert!(pgbench(&["-i", "-s2"]).wait().unwrap().success());
    psql("ALTER TABLE pgbench_accounts REPLICA IDENTITY FULL");
    let (mut load, mut job) = (
        pgbench(&["-c2", "-R200", "-T120"]),
        Victim::new(&["branches", "pgbench_accounts", &totals]),
    );
    let (kept, truth) = (
        format!("TABLE {totals} ORDER BY 1"),
        "SELECT bid, count(*), sum(abalance) FROM pgbench_accounts GROUP BY 1 ORDER BY 1",
    );
    let copying = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'SELECT \"bid\"%' AND backend_start > ";
    for _ in 0..2 {
        let copying = format!("{copying}'{}'", psql("SELECT now()"));
        job.start(&["--rate=20000"]);
        job.until(|_| psql(&copying) == "1");
        sleep(millis(700));
        assert_eq!(psql(&kept), "");
    }
    for _ in 0..5 {
        job.start(&[]);
        job.progress(&kept);
    }
    restart("postgres");
    _ = load.kill();
    load.wait().unwrap();
    assert!(pgbench(&["-c2", "-t100", "-n"]).wait().unwrap().success());
    job.until(|_| psql(&kept) == psql(truth));

    // The rows of one COPY share places in the log. The job is slowed, so that the kill falls among
    // them.
    job.start(&["--rate=10000"]);
    psql(
        "\\copy pgbench_accounts (aid, bid, abalance) FROM PROGRAM 'seq -f %.0f,3,1 300001 350000' CSV",
    );
    sleep(secs(2));
    assert_ne!(psql(&kept), psql(truth));
    job.start(&[]);
    job.until(|_| psql(&kept) == psql(truth));
    job.kill();
    println!("{}", psql(&kept));
    until(|| {
        psql(&format!(
            "SELECT active FROM pg_replication_slots WHERE slot_name = '{totals}'"
        )) == "f"
    });
    psql(&format!("SELECT pg_drop_replication_slot('{totals}')"));
}

/// Kills the job while more messages wait than its window holds.
fn loses_no_message(server: &str, job: &str, url: &str, send: impl Fn(std::ops::Range<u32>)) {
    let (rows, each) = (table("n bigint"), 10_000);
    let (mut job, count) = (Victim::new(&[job, url, &rows]), |what| {
        psql(&format!("SELECT count({what}) FROM {rows}"))
            .parse::<u32>()
            .unwrap()
    });
    job.start(&[]);
    job.until(|_| (send(0..1), count("n")).1 > 0);
    job.kill();
    for round in 0..6 {
        send(round * each..(round + 1) * each);
        let before = count("n");
        job.start(&[]);
        job.until(|_| count("n") > before);
        if round == 3 {
            restart(server);
        }
        sleep(millis(job.random.random_range(0..600)));
        job.kill();
    }
    job.start(&[]);
    job.until(|_| count("DISTINCT n") == 6 * each);
    let repeated = psql(&format!(
        "SELECT count(*) - count(DISTINCT n) FROM {rows} WHERE n > 0"
    ));
    println!(
        "{server}: {} messages, none lost, {repeated} duplicates",
        6 * each
    );
}

#[test]
fn mqtt_loses_no_message() {
    let (_servers, topic) = (alone(), fresh("tests/t"));
    loses_no_message("mosquitto", "mqtt", &mqtt(&topic), |numbers| {
        publish(&topic, &[], numbers)
    });
}

#[test]
fn amqp_loses_no_message() {
    let (_servers, queue) = (alone(), fresh("queue"));
    declare(&queue);
    let send = |numbers| {
        write(
            Vec::from_iter(numbers),
            AmqpSink::new(amqp(&queue), Json),
            &RunOptions::default(),
        )
        .unwrap()
    };
    loses_no_message("rabbitmq", "amqp", &amqp(&queue), send);
}

#[test]
fn a_stop_ends_the_job_while_kafka_is_away_and_nothing_is_lost() {
    let (_servers, input, output) = (alone(), topic(1), topic(1));
    produce(&input, (0..300_000).map(|number| (0, number)));
    let mut job = Victim::new(&["kafka", &kafka(&input), &output, "--stop-timeout=2s"]);
    let length = || {
        admin()
            .0
            .inner()
            .fetch_watermarks(&output, 0, PATIENCE)
            .unwrap()
            .1
    };
    job.start(&[]);
    job.until(|_| length() > 0);
    servers(&["stop", "kafka"]);
    let mut child = job.child.take().unwrap();
    panewise_service_tests::output(Command::new("sh").args([
        "-c",
        "kill $0",
        &child.id().to_string(),
    ]));
    let ended = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        until(|| child.try_wait().unwrap().is_some())
    }));
    _ = child.kill();
    servers(&["start", "kafka"]);
    assert!(
        ended.is_ok() && child.wait().unwrap().code().is_some(),
        "{}",
        job.log()
    );

    until(|| {
        admin()
            .0
            .inner()
            .fetch_watermarks(&output, 0, secs(3))
            .is_ok()
    });
    job.start(&[]);
    job.until(|_| {
        committed(&output)
            .lines()
            .map(|line| line.parse::<i32>().unwrap())
            .eq(0..300_000)
    });
}
