//! Batches as bytes, for a shuffle between processes. Both ends run the same program, so the form is not kept stable.

use crate::codec;
use crate::element::Data;
use crate::error::{Error, Result};
use crate::model::batch::{AnyBatch, Batch, Columns, ControlMessage};
use crate::model::window::Interval;
use crate::time::Timestamp;

/// The means to encode what a step's routers send, without knowing its types.
#[derive(Clone, Copy)]
pub struct BatchCodec {
    /// Appends a batch.
    pub encode: fn(&AnyBatch, &mut Vec<u8>) -> Result<()>,
    /// Takes the batch at the start.
    pub decode: fn(&mut &[u8]) -> Result<AnyBatch>,
}

impl BatchCodec {
    /// For batches that each hold one of two types.
    pub(crate) fn of<A: Data, B: Data>() -> Self {
        Self {
            encode: |batch, bytes| {
                put_columns(&batch.columns, bytes)?;
                let is_first = batch.holds::<A>();
                codec::append(bytes, &(is_first, batch.len()))?;
                if is_first {
                    put_values::<A>(batch, bytes)
                } else {
                    put_values::<B>(batch, bytes)
                }
            },
            decode: |bytes| {
                let (columns, (is_first, count)) = (take_columns(bytes)?, codec::take(bytes)?);
                if is_first {
                    take_values::<A>(bytes, count, columns)
                } else {
                    take_values::<B>(bytes, count, columns)
                }
            },
        }
    }
}

fn put_values<T: Data>(batch: &AnyBatch, bytes: &mut Vec<u8>) -> Result<()> {
    batch
        .values::<T>()
        .iter()
        .try_for_each(|value| codec::append(bytes, value))
}

fn take_values<T: Data>(bytes: &mut &[u8], count: usize, columns: Columns) -> Result<AnyBatch> {
    let mut values = Vec::<T>::with_capacity(count);
    for _ in 0..count {
        values.push(codec::take(bytes)?);
    }
    Ok(Batch { values, columns }.into())
}

/// Appends rows of `N` numbers, which is far quicker than serde.
fn put<const N: usize>(rows: impl ExactSizeIterator<Item = [i64; N]>, bytes: &mut Vec<u8>) {
    bytes.reserve(8 + rows.len() * N * 8);
    bytes.extend((rows.len() as u64).to_le_bytes());
    rows.for_each(|row| bytes.extend_from_slice(row.map(i64::to_le_bytes).as_flattened()));
}

fn take<const N: usize, T>(bytes: &mut &[u8], make: impl Fn([i64; N]) -> T) -> Result<Vec<T>> {
    let mut rows = || {
        let count =
            usize::try_from(u64::from_le_bytes(*bytes.split_off(..8)?.first_chunk()?)).ok()?;
        Some(
            bytes
                .split_off(..count.checked_mul(N * 8)?)?
                .as_chunks()
                .0
                .as_chunks::<N>()
                .0,
        )
    };
    let rows = rows().ok_or_else(|| Error::failed("a batch from another worker is cut short"))?;
    Ok(rows
        .iter()
        .map(|row| make(row.map(i64::from_le_bytes)))
        .collect())
}

fn put_columns(
    Columns {
        times,
        windows,
        panes,
        retractions,
        control_messages,
    }: &Columns,
    bytes: &mut Vec<u8>,
) -> Result<()> {
    put(times.iter().map(|time| [time.as_micros()]), bytes);
    put(
        windows
            .iter()
            .map(|window| [window.start.as_micros(), window.end.as_micros()]),
        bytes,
    );
    let numbers = |&(at, mark): &(usize, ControlMessage)| match mark {
        ControlMessage::Watermark(time) => [at as i64, 0, time.as_micros()],
        ControlMessage::Clock(time) => [at as i64, 1, time.as_micros()],
        ControlMessage::Step(step) => [at as i64, 2, step.cast_signed()],
        ControlMessage::Idle(is_idle) => [at as i64, 3, is_idle.into()],
        ControlMessage::Settled => [at as i64, 4, 0],
        ControlMessage::CaughtUp => [at as i64, 5, 0],
        ControlMessage::GreatestTime(time) => [at as i64, 6, time.as_micros()],
    };
    put(control_messages.iter().map(numbers), bytes);
    codec::append(bytes, &(panes, retractions))
}

fn take_columns(bytes: &mut &[u8]) -> Result<Columns> {
    let time = Timestamp::from_micros;
    let times = take(bytes, |[micros]| time(micros))?;
    let windows = take(bytes, |[start, end]| Interval {
        start: time(start),
        end: time(end),
    })?;
    let control_messages = take(bytes, |[at, kind, number]| {
        let mark = match kind {
            0 => ControlMessage::Watermark(time(number)),
            1 => ControlMessage::Clock(time(number)),
            2 => ControlMessage::Step(number.cast_unsigned()),
            3 => ControlMessage::Idle(number != 0),
            4 => ControlMessage::Settled,
            5 => ControlMessage::CaughtUp,
            _ => ControlMessage::GreatestTime(time(number)),
        };
        (at as usize, mark)
    })?;
    let (panes, retractions) = codec::take(bytes)?;
    Ok(Columns {
        times,
        windows,
        panes,
        retractions,
        control_messages,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pane::{PaneInfo, Timing};

    #[test]
    fn each_type_comes_back_with_every_column_and_mark() {
        let control_messages = [
            ControlMessage::Watermark(Timestamp::MAX),
            ControlMessage::Clock(Timestamp::MIN),
            ControlMessage::Step(7),
            ControlMessage::GreatestTime(Timestamp::EPOCH),
        ];
        let control_messages = control_messages.into_iter().chain([
            ControlMessage::Idle(true),
            ControlMessage::Idle(false),
            ControlMessage::Settled,
            ControlMessage::CaughtUp,
        ]);
        let columns = Columns {
            times: vec![Timestamp::END],
            windows: vec![Interval::GLOBAL],
            panes: vec![PaneInfo {
                timing: Timing::Late,
                index: 2,
                last: true,
            }],
            retractions: vec![true],
            control_messages: control_messages.clone().map(|mark| (1, mark)).collect(),
        };
        let (batch_codec, mut bytes) = (BatchCodec::of::<String, Option<f64>>(), Vec::new());
        let text = Batch {
            values: vec!["pane".to_owned()],
            columns: columns.clone(),
        };
        let number = Batch {
            values: vec![Some(0.1)],
            columns,
        };
        for batch in [
            text.clone().into(),
            number.clone().into(),
            AnyBatch::of_control_messages(control_messages),
        ] {
            (batch_codec.encode)(&batch, &mut bytes).unwrap();
        }
        let mut rest = &bytes[..];
        let [first, second, third] = [(); 3].map(|()| (batch_codec.decode)(&mut rest).unwrap());
        assert_eq!(
            format!("{:?}", first.typed::<String>().unwrap()),
            format!("{text:?}")
        );
        assert_eq!(
            format!("{:?}", second.typed::<Option<f64>>().unwrap()),
            format!("{number:?}")
        );
        assert_eq!(
            (
                third.len(),
                third.columns.control_messages.len(),
                rest.len()
            ),
            (0, 8, 0)
        );
    }
}
