//! What passes between a job's leader and the program that has submitted it.
//!
//! Neither can connect to the other. So each keeps leaving a [`Letter`] on the JobManager, and gets the other's latest in return.
//! The leader's carry a stream of [`JobEvent`] in parcels, each of which is repeated until it is acknowledged.

use std::time::Duration;

use panewise_cluster::JobEvent;
use panewise_sdk::Result;
use panewise_sdk::checkpoint::Encoded;

/// After this much silence the submitting program is taken to have gone.
pub(crate) const SILENCE: Duration = Duration::from_secs(60);

/// In the leader's letters: a checkpoint is wanted now. The post office acts on it.
pub(crate) const CHECKPOINT: u8 = 1;
/// A stop is coming, so sinks should publish all that they can. The leader repeats it once the workers have been told.
pub(crate) const CLOSE: u8 = 2;
pub(crate) const DRAIN: u8 = 4;

#[derive(Default)]
pub(crate) struct Letter {
    pub(crate) is_from_program: bool,
    pub(crate) flags: u8,
    /// The leader's current parcel, or the last that the program has taken.
    pub(crate) parcel: u64,
    /// The leader's token, or a number that grows for as long as the program is alive.
    pub(crate) sign: u64,
    pub(crate) content: Vec<u8>,
}

impl Letter {
    pub(crate) fn write(&self) -> Vec<u8> {
        [
            &[self.is_from_program.into(), self.flags][..],
            &self.parcel.to_be_bytes(),
            &self.sign.to_be_bytes(),
            &self.content,
        ]
        .concat()
    }

    pub(crate) fn read(bytes: &[u8]) -> Option<Self> {
        let (&[side, flags], rest) = bytes.split_first_chunk()?;
        let (parcel, rest) = rest.split_first_chunk()?;
        let (sign, content) = rest.split_first_chunk()?;
        let [parcel, sign] = [*parcel, *sign].map(u64::from_be_bytes);
        Some(Self {
            is_from_program: side == 1,
            flags,
            parcel,
            sign,
            content: content.into(),
        })
    }
}

/// Appends an event to the leader's stream, behind its length.
pub(crate) fn append_event(event: &JobEvent, stream: &mut impl Extend<u8>) -> Result<()> {
    let Encoded(bytes) = Encoded::new(event)?;
    stream.extend((bytes.len() as u64).to_be_bytes());
    stream.extend(bytes);
    Ok(())
}

/// Removes the events that have arrived whole from the stream, and returns them.
pub(crate) fn take_events(stream: &mut Vec<u8>) -> Result<Vec<JobEvent>> {
    let mut rest = &stream[..];
    let mut events = Vec::new();
    while let Some((length, after_length)) = rest.split_first_chunk()
        && let Some((event, after_event)) =
            after_length.split_at_checked(u64::from_be_bytes(*length) as usize)
    {
        events.push(Encoded(event.into()).decode()?);
        rest = after_event;
    }
    stream.drain(..stream.len() - rest.len());
    Ok(events)
}
