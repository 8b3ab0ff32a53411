//! What passes between a job's leader and the program that has submitted it.
//!
//! Neither can connect to the other. So each keeps leaving a [`Letter`] on the JobManager, and gets the other's latest in return.
//! The leader's carry a stream of [`News`] in parcels, each of which is repeated until it is acknowledged.

use std::time::Duration;

use panewise_sdk::Result;
use panewise_sdk::checkpoint::Encoded;
use serde::{Deserialize, Serialize};

use crate::checkpoint::manifest::Phase;
use crate::tally::{Counts, Figures};

/// After this much silence the submitting program is taken to have gone.
pub(super) const SILENCE: Duration = Duration::from_secs(60);

/// In the leader's letters: a checkpoint is wanted now. The post office acts on it.
pub(super) const CHECKPOINT: u8 = 1;
/// A stop is coming, so sinks should publish all that they can. The leader repeats it once the workers have been told.
pub(super) const CLOSE: u8 = 2;
pub(super) const DRAIN: u8 = 4;

#[derive(Default)]
pub(super) struct Letter {
    pub(super) is_from_program: bool,
    pub(super) flags: u8,
    /// The leader's current parcel, or the last that the program has taken.
    pub(super) parcel: u64,
    /// The leader's token, or a number that grows for as long as the program is alive.
    pub(super) sign: u64,
    pub(super) content: Vec<u8>,
}

impl Letter {
    pub(super) fn write(&self) -> Vec<u8> {
        [
            &[self.is_from_program.into(), self.flags][..],
            &self.parcel.to_be_bytes(),
            &self.sign.to_be_bytes(),
            &self.content,
        ]
        .concat()
    }

    pub(super) fn read(bytes: &[u8]) -> Option<Self> {
        let (&[side, flags], rest) = bytes.split_first_chunk()?;
        let (parcel, rest) = rest.split_first_chunk()?;
        let (sign, content) = rest.split_first_chunk()?;
        let [parcel, sign] = [*parcel, *sign].map(u64::from_be_bytes);
        Some(Self { is_from_program: side == 1, flags, parcel, sign, content: content.into() })
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum News {
    /// An attempt begins from this checkpoint, with these counts by step.
    Started(u64, Vec<Counts>),
    /// What a writer of this step has relayed.
    Output(usize, Encoded),
    /// What a worker's closures have printed.
    Printed(Encoded),
    Notice(String),
    Figures(Figures),
    /// A checkpoint is complete, and has this many bytes.
    Checkpoint(u64, u64),
    /// The last output is committed. The phase is missing if an earlier run got there.
    Ended(Option<Phase>),
}

impl News {
    pub(super) fn append_to(&self, stream: &mut impl Extend<u8>) -> Result<()> {
        let Encoded(bytes) = Encoded::new(self)?;
        stream.extend((bytes.len() as u64).to_be_bytes());
        stream.extend(bytes);
        Ok(())
    }

    /// Takes those that have arrived whole.
    pub(super) fn take_all(stream: &mut Vec<u8>) -> Result<Vec<Self>> {
        let (mut rest, mut all) = (&stream[..], Vec::new());
        while let Some((news, later)) = rest
            .split_first_chunk()
            .and_then(|(length, rest)| rest.split_at_checked(u64::from_be_bytes(*length) as usize))
        {
            all.push(Encoded(news.into()).decode()?);
            rest = later;
        }
        stream.drain(..stream.len() - rest.len());
        Ok(all)
    }
}
