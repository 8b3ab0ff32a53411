//! Raises an alert for each sensor whose mean temperature over ten seconds is too high.
//!
//! ```text
//! cargo run --features mqtt --example sensor_alerts -- mqtt://localhost/home --checkpoint-dir alerts
//! mosquitto_sub -t 'home/alerts' &
//! mosquitto_pub -q 1 -t home/sensors/oven -m 71.5
//! ```

use std::process::ExitCode;

use clap::Parser;
use panewise::io::codec::{Json, WithTopic};
use panewise::io::mqtt::{MqttSink, MqttSource};
use panewise::prelude::*;

/// Reads temperatures from URL/sensors/+, and publishes alerts to URL/alerts
#[derive(Parser)]
struct Args {
    /// A broker and the start of the topics, such as mqtt://localhost/home
    url: String,
    /// The highest mean that raises no alert
    #[arg(long, default_value_t = 60.0)]
    limit: f64,
    #[command(flatten)]
    run: RunOptions,
}

#[derive(serde::Serialize)]
struct Alert {
    sensor: String,
    since: Timestamp,
    celsius: f64,
}

fn main() -> ExitCode {
    let (Args { url, limit, run }, pipeline) = (Args::parse(), Pipeline::new());
    let (readings, rejects) = pipeline.read_with_rejects(MqttSource::<(String, f64)>::new(
        format!("{url}/sensors/+"),
        WithTopic(Json),
    ));
    rejects.for_each(|reject| eprintln!("skipped {reject}"));
    readings
        .with_processing_time()
        .window_into(Window::fixed(secs(10)))
        .aggregate_per_key(|a| (a.count(), a.sum(|&celsius| celsius)))
        .map_with(|(sensor, (count, sum)), info| Alert {
            sensor,
            since: info.window.start,
            celsius: sum / count as f64,
        })
        .filter(move |alert| alert.celsius > limit)
        .write(MqttSink::new(format!("{url}/alerts"), Json));
    pipeline.run_main(&run)
}
