//! Raises an alert for each sensor whose mean temperature over ten seconds is too high.
//!
//! ```text
//! cargo run --features mqtt --example sensor_alerts -- mqtt://localhost/home \
//!     --checkpoint-dir alerts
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
    /// The URL of a broker, with the prefix of the topics, such as mqtt://localhost/home
    url: String,
    /// The highest mean temperature that raises no alert
    #[arg(long, default_value_t = 60.0)]
    limit: f64,
    #[command(flatten)]
    run: RunOptions,
}

/// The message that is published for a sensor that is too hot.
#[derive(serde::Serialize)]
struct Alert {
    /// The topic of the sensor.
    sensor: String,
    /// The start of the window.
    since: Timestamp,
    /// The mean temperature in the window.
    celsius: f64,
}

fn main() -> ExitCode {
    let Args { url, limit, run } = Args::parse();
    let pipeline = Pipeline::new();
    // Each reading is the topic of a sensor and a temperature.
    let source = MqttSource::<(String, f64)>::new(format!("{url}/sensors/+"), WithTopic(Json));
    // `rejects` are the messages that cannot be decoded.
    let (readings, rejects) = pipeline.read_with_rejects(source);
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
