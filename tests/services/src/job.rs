//! Jobs for the tests to kill.

#[allow(dead_code)]
#[path = "../../../examples/flights/jobs.rs"]
mod flights;

use std::process::ExitCode;

use clap::Parser;
use panewise::io::amqp::AmqpSource;
use panewise::io::codec::Json;
use panewise::io::kafka::{Bound, KafkaSink, KafkaSource};
use panewise::io::mqtt::MqttSource;
use panewise::io::postgres::{PostgresChanges, PostgresSink};
use panewise::prelude::*;
use panewise::transforms::Change;
use panewise_service_tests::{DATABASE, kafka};

#[derive(Parser)]
struct Args {
    job: String,
    input: String,
    outputs: Vec<String>,
    #[arg(long, default_value_t = 1e9)]
    rate: f64,
    #[command(flatten)]
    run: RunOptions,
}

#[derive(serde::Deserialize)]
struct Account {
    bid: i32,
    abalance: i64,
}

fn main() -> ExitCode {
    let (
        Args {
            job,
            input,
            outputs,
            rate,
            run,
        },
        pipeline,
    ) = (Args::parse(), Pipeline::new());
    let eager = Window::global().trigger(AtCount(1).repeat()).retracting();
    match &*job {
        "load" => pipeline
            .read(Csv::<flights::Flight>::new(input).unbounded())
            .write(KafkaSink::new(kafka(&outputs[0]), Json)),
        "rotation-sizes" => {
            let source = KafkaSource::new(kafka(&input), Json)
                .until(Bound::Latest)
                .event_time(|flight: &flights::Flight| flight.scheduled);
            let panes = Window::inherited()
                .trigger(AtWatermark.early(AtPeriod(hours(1))))
                .retracting()
                .too_late(TooLate::Fail);
            let source = source
                .watermark_lag(hours(22))
                .clock(|flight| flight.departed)
                .rate(rate);
            let sizes = pipeline
                .read(source)
                .window_into(panes)
                .apply(flights::rotation_sizes);
            sizes
                .clone()
                .upserts()
                .write(PostgresSink::upserts(DATABASE, &outputs[0]));
            sizes
                .with_panes()
                .write(KafkaSink::new(kafka(&outputs[1]), Json))
        }
        "copy" => {
            let source = KafkaSource::<u64>::new(kafka(&input), Json).until(Bound::Latest);
            let numbers = pipeline.read(
                source
                    .event_time(|_| Timestamp::EPOCH)
                    .watermark_lag(secs(0))
                    .rate(rate),
            );
            numbers
                .clone()
                .write(PostgresSink::new(DATABASE, &outputs[0]));
            numbers.write(KafkaSink::new(kafka(&outputs[1]), Json))
        }
        "branches" => {
            let source = PostgresChanges::<Account>::new(DATABASE, &input).slot(&outputs[0]);
            let changes = pipeline.read(
                source
                    .event_time(|_: &Change<Account>| Timestamp::EPOCH)
                    .rate(rate),
            );
            let accounts = changes
                .apply_changes()
                .map(|account| (account.bid, account.abalance))
                .window_into(eager);
            let totals = accounts.aggregate_per_key(|a| (a.count(), a.sum(|&balance| balance)));
            totals
                .upserts()
                .write(PostgresSink::upserts(DATABASE, &outputs[0]))
        }
        "mqtt" => pipeline
            .read(MqttSource::<u64>::new(input, Json))
            .write(PostgresSink::new(DATABASE, &outputs[0])),
        "amqp" => pipeline
            .read(AmqpSource::<u64>::new(input, Json))
            .write(PostgresSink::new(DATABASE, &outputs[0])),
        "kafka" => pipeline
            .read(KafkaSource::<u64>::new(input, Json))
            .write(KafkaSink::new(kafka(&outputs[0]), Json)),
        _ => return ExitCode::FAILURE,
    };
    pipeline.run_main(&run)
}
