//! Tests that feed the checkpoint protocol a sequence of events, and check the actions that it
//! returns. Crashes and restores are tested elsewhere, with the simulator in `panewise-testing`.
//!
//! A *committable* (`receipts` in the code) describes output that a sink has staged but not yet
//! published. To *sweep* a sink is to remove staged output that is no longer needed.

use panewise_sdk::checkpoint::KeyGroups;
use panewise_sdk::time::Timestamp;

use super::*;
use crate::metrics::Counts;

/// Starts a job with one task and one sink, whose checkpoints a cluster engine stores.
fn start() -> Protocol {
    let sink = StepInfo {
        name: "write".into(),
        identity: None,
        definition: None,
        is_output: true,
    };
    let job = JobInfo {
        steps: vec![sink],
        tasks: 1,
        token: 0,
        applied_flags: BTreeSet::new(),
        storage: StorageOwner::Engine,
    };
    let restored = Checkpoint {
        manifest: Manifest::empty(),
        steps: vec![StepState::default()],
    };
    Protocol::start(job, restored, true).0
}

/// Passes a barrier, before which the sink has staged one committable that holds the checkpoint's
/// number. With `is_final`, the task has finished, so this is the job's last checkpoint.
fn barrier(protocol: &mut Protocol, id: u8, is_final: bool) -> Vec<String> {
    let state = StepState {
        receipts: vec![Encoded(vec![id])],
        ..StepState::default()
    };
    let steps = vec![StepSnapshot {
        step: 0,
        state,
        needs_since: 0,
    }];
    let snapshot = TaskSnapshot {
        is_final,
        groups: KeyGroups::ALL,
        steps,
    };
    protocol.handle(Event::TaskSnapshot { task: 0, snapshot });
    let commit_counts = vec![Counts::default()];
    let barrier = AlignedBarrier {
        id: id.into(),
        time: Timestamp::EPOCH,
        is_draining: false,
        stops: false,
        commit_counts,
    };
    describe(protocol.handle(Event::BarrierAligned(barrier)))
}

/// Tells the protocol that checkpoint `id` is stored.
fn stored(protocol: &mut Protocol, id: u64) -> Vec<String> {
    describe(protocol.handle(Event::CheckpointStored { id }))
}

/// Returns the actions that store, publish or remove output, as text.
fn describe(actions: Vec<Action>) -> Vec<String> {
    let committables = |checkpoint: &Checkpoint| -> Vec<u8> {
        checkpoint.steps[0]
            .receipts
            .iter()
            .map(|committable| committable.0[0])
            .collect()
    };
    let texts = actions.into_iter().filter_map(|action| match action {
        Action::Store {
            checkpoint,
            is_committed: false,
        } => Some(format!("store {:?}", committables(&checkpoint))),
        Action::Store { .. } => Some("store as committed".into()),
        Action::CommitSinks(checkpoint) => Some(format!("commit {:?}", committables(&checkpoint))),
        Action::SweepSinks { is_last: true, .. } => Some("sweep all".into()),
        Action::End(ending) => Some(format!("end {ending:?}")),
        _ => None,
    });
    texts.collect()
}

#[test]
fn a_checkpoint_takes_over_what_an_unconfirmed_one_has_staged() {
    let mut protocol = start();
    assert_eq!(barrier(&mut protocol, 1, false), ["store [1]"]);
    assert_eq!(barrier(&mut protocol, 2, false), ["store [1, 2]"]);
    assert!(stored(&mut protocol, 1).is_empty());
    assert_eq!(stored(&mut protocol, 2), ["commit [1, 2]"]);
    assert!(stored(&mut protocol, 2).is_empty());
    assert_eq!(barrier(&mut protocol, 3, false), ["store [3]"]);
}

#[test]
fn staged_output_is_removed_only_once_the_last_commit_is_recorded() {
    let mut protocol = start();
    assert_eq!(barrier(&mut protocol, 1, true), ["store [1]"]);
    assert!(protocol.handle(Event::CommitRecorded).is_empty());
    assert_eq!(barrier(&mut protocol, 2, true), ["store [1]"]);
    assert_eq!(stored(&mut protocol, 2), ["commit [1]"]);
    assert_eq!(barrier(&mut protocol, 3, true), ["store as committed"]);
    assert_eq!(
        describe(protocol.handle(Event::CommitRecorded)),
        ["sweep all", "end Completed"]
    );
    assert!(protocol.handle(Event::CommitRecorded).is_empty());
}

#[test]
fn the_last_checkpoint_is_stored_again_with_the_records_that_its_commit_has_rejected() {
    let mut protocol = start();
    barrier(&mut protocol, 1, true);
    stored(&mut protocol, 1);
    for id in [2, 3] {
        let counts = Counts {
            rejected: 5,
            ..Counts::default()
        };
        let actions = protocol.handle(Event::BarrierAligned(AlignedBarrier {
            id,
            time: Timestamp::EPOCH,
            is_draining: false,
            stops: false,
            commit_counts: vec![counts],
        }));
        let [Action::Store { checkpoint, .. }] = &actions[..] else {
            panic!("the checkpoint is not stored");
        };
        assert_eq!(checkpoint.manifest.steps["write"].counts.rejected, 5);
    }
}
