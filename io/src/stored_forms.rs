//! Tests of the serialized forms that connectors have stored in checkpoints and on servers. Every
//! later release must still read each of these forms.
//!
//! Each JSON value below spells out one such form. The numbers in it are arbitrary, and the field
//! names are those of the connector's stored types.

use panewise_sdk::checkpoint::Encoded;
use panewise_sdk::source::Source;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Text, TextFormat, Watch};

/// Asserts that a `T` can be read from `form`, and has the same form after a round trip through the
/// checkpoint encoding.
#[track_caller]
fn assert_round_trips<T: Serialize + DeserializeOwned>(form: Value) {
    let stored = Encoded::new(&serde_json::from_value::<T>(form.clone()).unwrap()).unwrap();
    assert_eq!(
        serde_json::to_value(stored.decode::<T>().unwrap()).unwrap(),
        form
    );
}

/// Asserts the same round trip for the read position that a checkpoint stores for the source `S`,
/// which is a value of its `Split` type.
#[track_caller]
fn assert_position_round_trips<S: Source>(form: Value) {
    assert_round_trips::<S::Split>(form);
}

#[test]
fn files() {
    let start = json!({"offset": 4, "lines": 1, "crc": 7});
    let end = json!({"offset": 9, "lines": 2, "crc": 8});
    let progress =
        json!({"start": start, "end": end, "given": 1, "stamp": {"bytes": 9, "modified": [1, 2]}});
    let piece =
        json!({"path": "a.txt", "start": 0, "end": null, "threads": 2, "progress": progress});
    assert_position_round_trips::<Text<String>>(piece.clone());
    assert_position_round_trips::<Watch<TextFormat, String>>(json!([{
        "piece": piece, "identity": [5, "2026-05-01T00:00:00Z"], "size": 9, "sample": 3,
        "modified": "2026-05-02T00:00:00Z", "is_read": [true, false], "is_live": true,
    }]));
}

#[cfg(feature = "parquet")]
#[test]
fn parquet() {
    let groups = json!({
        "path": "a.parquet", "stamp": [900, 7], "groups": {"start": 1, "end": 3}, "given": 20,
    });
    assert_position_round_trips::<crate::parquet::ParquetSource<u8>>(groups);
}

#[cfg(feature = "kafka")]
#[test]
fn kafka() {
    assert_position_round_trips::<crate::kafka::KafkaSource<u8>>(
        json!({"place": ["sales", 2], "next": 40, "end": null}),
    );
}

#[cfg(feature = "postgres")]
#[test]
fn postgres() {
    use crate::postgres::{PostgresChanges, PostgresQuery};

    assert_position_round_trips::<PostgresQuery<u8>>(json!(true));
    let schema = json!({"oid": 16_400, "columns": [["price", [1700, -1], 1700]]});
    for progress in [
        json!("new"),
        json!("claimed"),
        json!({"at": [2048, schema]}),
    ] {
        assert_position_round_trips::<PostgresChanges<u8>>(progress);
    }
}

#[cfg(feature = "mqtt")]
#[test]
fn brokers() {
    assert_position_round_trips::<crate::mqtt::MqttSource<u8>>(json!({"name": 77, "count": 3}));
}

/// The outbox is the commit protocol that the Kafka and PostgreSQL sinks share. A commit marker is
/// stored on the server. A committable describes staged output, and is stored in a checkpoint.
#[cfg(any(feature = "kafka", feature = "postgres"))]
#[test]
fn outbox() {
    use crate::service::outbox::{CommitMarker, Committable};

    assert_round_trips::<CommitMarker>(json!({"checkpoint": 4, "token": 9, "blocks": 2}));
    assert_round_trips::<Committable>(json!({"checkpoint": 4, "token": 9, "blocks": []}));
}
