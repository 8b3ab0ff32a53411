//! The built-in sources and sinks, which the `read` and `write` steps of a job file (a pipeline
//! written in YAML) select with their `type` option.

#[cfg(any(feature = "amqp", feature = "mqtt", feature = "tcp"))]
mod brokers;
mod csv_input;
mod csv_output;
mod file_input;
mod file_layout;
mod file_output;
mod json_input;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(any(feature = "amqp", feature = "kafka", feature = "mqtt", feature = "tcp"))]
mod message_format;
#[cfg(feature = "parquet")]
mod parquet;
#[cfg(feature = "postgres")]
mod postgres;
mod text_input;

/// Returns the Cargo feature that a built-in `type` needs, if this build lacks that feature.
pub(crate) fn missing_feature(type_name: &str) -> Option<&'static str> {
    match type_name {
        "amqp" if !cfg!(feature = "amqp") => Some("amqp"),
        "kafka" if !cfg!(feature = "kafka") => Some("kafka"),
        "mqtt" if !cfg!(feature = "mqtt") => Some("mqtt"),
        "parquet" if !cfg!(feature = "parquet") => Some("parquet"),
        "postgres" | "postgres_changes" if !cfg!(feature = "postgres") => Some("postgres"),
        "tcp" if !cfg!(feature = "tcp") => Some("tcp"),
        _ => None,
    }
}
