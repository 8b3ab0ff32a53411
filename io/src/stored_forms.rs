//! The serde forms that the connectors have put in checkpoints and on servers. A release must go on reading each of them.

use panewise_sdk::checkpoint::Encoded;
use panewise_sdk::source::Source;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Text, TextFormat, Watch};

#[track_caller]
fn keeps<T: Serialize + DeserializeOwned>(form: Value) {
    let stored = Encoded::new(&serde_json::from_value::<T>(form.clone()).unwrap()).unwrap();
    assert_eq!(
        serde_json::to_value(stored.decode::<T>().unwrap()).unwrap(),
        form
    );
}

#[track_caller]
fn keeps_position<S: Source>(form: Value) {
    keeps::<S::Split>(form);
}

#[test]
fn files() {
    let (start, end) = (
        json!({"offset": 4, "lines": 1, "crc": 7}),
        json!({"offset": 9, "lines": 2, "crc": 8}),
    );
    let progress =
        json!({"start": start, "end": end, "given": 1, "stamp": {"bytes": 9, "modified": [1, 2]}});
    let piece =
        json!({"path": "a.txt", "start": 0, "end": null, "threads": 2, "progress": progress});
    keeps_position::<Text<String>>(piece.clone());
    keeps_position::<Watch<TextFormat, String>>(json!([{
        "piece": piece, "identity": [5, "2026-05-01T00:00:00Z"], "size": 9, "sample": 3, "modified": "2026-05-02T00:00:00Z",
        "is_read": [true, false], "is_live": true,
    }]));
}

#[cfg(feature = "parquet")]
#[test]
fn parquet() {
    let groups = json!({"path": "a.parquet", "stamp": [900, 7], "groups": {"start": 1, "end": 3}, "given": 20});
    keeps_position::<crate::parquet::ParquetSource<u8>>(groups);
}

#[cfg(feature = "kafka")]
#[test]
fn kafka() {
    keeps_position::<crate::kafka::KafkaSource<u8>>(
        json!({"place": ["sales", 2], "next": 40, "end": null}),
    );
}

#[cfg(feature = "postgres")]
#[test]
fn postgres() {
    use crate::postgres::{PostgresChanges, PostgresQuery};

    keeps_position::<PostgresQuery<u8>>(json!(true));
    let shape = json!({"oid": 16_400, "columns": [["price", [1700, -1], 1700]]});
    for progress in [json!("new"), json!("claimed"), json!({"at": [2048, shape]})] {
        keeps_position::<PostgresChanges<u8>>(progress);
    }
}

#[cfg(feature = "mqtt")]
#[test]
fn brokers() {
    keeps_position::<crate::mqtt::MqttSource<u8>>(json!({"name": 77, "count": 3}));
}

#[cfg(any(feature = "kafka", feature = "postgres"))]
#[test]
fn output_for_a_server() {
    use crate::service::outbox::{Marker, Receipt};

    keeps::<Marker>(json!({"checkpoint": 4, "token": 9, "blocks": 2}));
    keeps::<Receipt>(json!({"checkpoint": 4, "token": 9, "blocks": []}));
}
