//! Fuzz targets for the decoders that Panewise has written. No input may make one panic, hang or
//! allocate without bound.

mod parsers;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use panewise_cluster::frame::{ChildFrame, HostFrame, Role};
use panewise_cluster::{Destination, JobEvent, WorkerId};
use panewise_runner::checkpoint::json::Json;
use panewise_runner::checkpoint::manifest::{Manifest, StepState};
use panewise_runner::checkpoint::{frame, identity, matching};
use panewise_runner::options::RunOptions;
use panewise_runner::protocol::{StepSnapshot, TaskSnapshot};
use panewise_sdk::Pipeline;
use panewise_sdk::batch::{Batch, ControlMessage};
use panewise_sdk::checkpoint::{Encoded, KeyGroups, Record};
use panewise_sdk::graph::{BatchCodec, Graph, StepBody};
use panewise_sdk::time::Timestamp;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

/// One group of decoders.
pub struct Target {
    pub name: &'static str,
    /// Gives an input to each decoder of the group, and returns whether any has accepted it.
    pub decode: fn(&[u8]) -> bool,
    /// Returns valid inputs, from which the fuzzer starts.
    pub examples: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 6] = [
    Target {
        name: "state",
        decode: decode_state,
        examples: state_examples,
    },
    Target {
        name: "manifests",
        decode: decode_manifest,
        examples: || stored_files("checkpoints"),
    },
    Target {
        name: "frames",
        decode: decode_frames,
        examples: frame_examples,
    },
    Target {
        name: "csv",
        decode: parsers::decode_csv,
        examples: parsers::csv_examples,
    },
    Target {
        name: "json",
        decode: parsers::decode_json,
        examples: parsers::json_examples,
    },
    Target {
        name: "times",
        decode: parsers::decode_time,
        examples: parsers::time_examples,
    },
];

/// A value with every kind of serde data.
#[derive(Serialize, Deserialize)]
enum Everything {
    Unit,
    Numbers(u8, i64, u128, i128, f32, f64),
    Fields {
        text: String,
        letter: char,
        flag: bool,
        bytes: Encoded,
        time: Timestamp,
    },
    Optional(Option<Box<Everything>>),
    List(Vec<Everything>),
    Map(BTreeMap<String, Everything>),
}

static GRAPH: LazyLock<Graph> = LazyLock::new(|| {
    let pipeline = Pipeline::new();
    pipeline
        .create([(String::new(), 1_i64)])
        .sum_per_key()
        .named("totals")
        .discard();
    pipeline.graph().unwrap()
});

/// Returns the contents of the files in one folder of the stored checkpoint, without their
/// trailers.
fn stored_files(folder: &str) -> Vec<Vec<u8>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../recovery/fixtures/v1/state")
        .join(folder);
    let mut paths: Vec<_> = std::fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    paths.sort();
    paths
        .iter()
        .map(|path| {
            frame::open(&std::fs::read(path).unwrap(), "fixture")
                .unwrap()
                .0
                .to_vec()
        })
        .collect()
}

fn decode_state(input: &[u8]) -> bool {
    let encoded = Encoded(input.into());
    let records = Record::each(input, KeyGroups::ALL, |mut record| {
        record.key::<Json>()?;
        while record
            .next_window::<serde_json::Value>(Timestamp::MIN)?
            .is_some()
        {}
        Ok(())
    });
    let accepted = [
        encoded.decode::<Everything>().is_ok(),
        encoded.decode::<Json>().is_ok(),
        encoded.decode::<serde_json::Value>().is_ok(),
        encoded.decode::<IgnoredAny>().is_ok(),
        records.is_ok(),
    ];
    accepted.contains(&true)
}

fn state_examples() -> Vec<Vec<u8>> {
    let fields = Everything::Fields {
        text: "text".into(),
        letter: 'é',
        flag: true,
        bytes: Encoded(vec![1, 2]),
        time: Timestamp::EPOCH,
    };
    let value = Everything::List(vec![
        Everything::Numbers(1, -2, u128::MAX, i128::MIN, 0.5, -0.25),
        Everything::Optional(Some(Box::new(Everything::Unit))),
        Everything::Map([("key".into(), fields)].into()),
    ]);
    [stored_files("state"), vec![Encoded::new(&value).unwrap().0]].concat()
}

/// The input is also read without its trailer, since a fuzzer cannot guess the trailer's checksum.
fn decode_manifest(input: &[u8]) -> bool {
    static OPTIONS: LazyLock<RunOptions> = LazyLock::new(RunOptions::default);
    _ = frame::open(input, "manifest");
    let Ok(manifest) = Encoded(input.into()).decode::<Manifest>() else {
        return false;
    };
    _ = matching::match_state(
        &manifest,
        &GRAPH,
        &identity::step_identities(&GRAPH),
        &OPTIONS.checkpoints,
    );
    true
}

fn batch_codec() -> BatchCodec {
    let mut codecs = GRAPH.steps().iter().filter_map(|step| match step.body {
        StepBody::Shuffled { batch_codec, .. } => batch_codec,
        _ => None,
    });
    codecs.next().unwrap()
}

/// Decodes the input as a frame of each direction, and as each kind of content that a record can
/// have.
fn decode_frames(input: &[u8]) -> bool {
    let encoded = Encoded(input.into());
    let accepted = [
        HostFrame::read(&mut &input[..]).is_ok(),
        ChildFrame::read(&mut &input[..]).is_ok(),
        (batch_codec().decode)(&mut &input[..]).is_ok(),
        encoded.decode::<JobEvent>().is_ok(),
        encoded.decode::<TaskSnapshot>().is_ok(),
    ];
    _ = panewise_cluster::receiver_of(input, 3);
    accepted.contains(&true)
}

fn frame_examples() -> Vec<Vec<u8>> {
    let mut open = Vec::new();
    let role = Role::Worker(WorkerId { stage: 1, index: 2 });
    HostFrame::Open {
        role,
        layout: b"{}".into(),
    }
    .write(&mut open)
    .unwrap();
    let mut record = Vec::new();
    ChildFrame::Record {
        destination: Destination::Leader,
        record: b"record".into(),
    }
    .write(&mut record)
    .unwrap();

    let mut batch = Batch {
        values: vec![("key".to_owned(), 7_i64)],
        ..Batch::default()
    };
    batch.columns.times.push(Timestamp::EPOCH);
    batch.push_control_message(ControlMessage::Watermark(Timestamp::EPOCH));
    let mut encoded_batch = Vec::new();
    (batch_codec().encode)(&batch.into(), &mut encoded_batch).unwrap();

    let event = JobEvent::Output {
        step: 1,
        bytes: Encoded(vec![3]),
    };
    let step = StepSnapshot {
        step: 0,
        state: StepState::default(),
        needs_since: 4,
    };
    let snapshot = TaskSnapshot {
        is_final: false,
        groups: KeyGroups::ALL,
        steps: vec![step],
    };
    vec![
        open,
        record,
        encoded_batch,
        Encoded::new(&event).unwrap().0,
        Encoded::new(&snapshot).unwrap().0,
    ]
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::TARGETS;

    #[test]
    fn damaged_examples_are_decoded_without_a_panic() {
        let mut random = SmallRng::seed_from_u64(1);
        for target in &TARGETS {
            let examples = (target.examples)();
            assert!(
                examples.iter().any(|example| (target.decode)(example)),
                "{}",
                target.name
            );
            for _ in 0..2000 {
                let mut input = examples[random.random_range(0..examples.len())].clone();
                for _ in 0..random.random_range(1..4) {
                    let position = random.random_range(0..input.len());
                    input[position] = random.random();
                }
                (target.decode)(&input);
            }
        }
    }
}
