//! Encodes batches as bytes for a shuffle between processes.
//!
//! Both ends run the same program, so the format does not have to be stable.
//!
//! A batch consists of values and `Columns`. The columns hold each value's metadata, and the
//! *control messages*, such as watermarks, that lie between the values. A *router* is the operator
//! on the sending side of a shuffle.

use crate::codec;
use crate::element::Data;
use crate::error::{Error, Result};
use crate::model::batch::{AnyBatch, Batch, Columns, ControlMessage};
use crate::model::window::Interval;
use crate::time::Timestamp;

/// The type-erased functions that encode and decode the batches that a step's routers send.
#[derive(Clone, Copy)]
pub struct BatchCodec {
    /// Appends an encoded batch to the bytes.
    pub encode: fn(&AnyBatch, &mut Vec<u8>) -> Result<()>,
    /// Decodes the batch at the start of the bytes, and advances past it.
    pub decode: fn(&mut &[u8]) -> Result<AnyBatch>,
}

impl BatchCodec {
    /// Returns a codec for batches that each hold either values of type `A` or values of type `B`.
    /// A combine, for example, shuffles both elements and accumulators of values that were combined
    /// before the shuffle.
    pub(crate) fn of<A: Data, B: Data>() -> Self {
        Self {
            encode: |batch, bytes| {
                put_columns(&batch.columns, bytes)?;
                // `is_first` is whether the values have the first type, `A`.
                let is_first = batch.holds::<A>();
                codec::append(bytes, &(is_first, batch.len()))?;
                if is_first {
                    put_values::<A>(batch, bytes)
                } else {
                    put_values::<B>(batch, bytes)
                }
            },
            decode: |bytes| {
                let columns = take_columns(bytes)?;
                let (is_first, count) = codec::take(bytes)?;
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
    for value in batch.values::<T>() {
        codec::append(bytes, value)?;
    }
    Ok(())
}

fn take_values<T: Data>(bytes: &mut &[u8], count: usize, columns: Columns) -> Result<AnyBatch> {
    // Each value takes at least a byte, so the capacity is limited to the number of bytes left. A
    // damaged count then cannot cause a huge allocation.
    let mut values = Vec::<T>::with_capacity(count.min(bytes.len()));
    for _ in 0..count {
        values.push(codec::take(bytes)?);
    }
    Ok(Batch { values, columns }.into())
}

/// Appends a row count and then rows of `N` integers. This is much faster than serde.
fn put_integer_rows<const N: usize>(
    rows: impl ExactSizeIterator<Item = [i64; N]>,
    bytes: &mut Vec<u8>,
) {
    bytes.reserve(8 + rows.len() * N * 8);
    bytes.extend((rows.len() as u64).to_le_bytes());
    for row in rows {
        bytes.extend_from_slice(row.map(i64::to_le_bytes).as_flattened());
    }
}

/// Decodes the rows that [`put_integer_rows`] wrote, and converts each row with `make`.
fn take_integer_rows<const N: usize, T>(
    bytes: &mut &[u8],
    make: impl Fn([i64; N]) -> T,
) -> Result<Vec<T>> {
    let truncated = || Error::failed("a batch from another worker is cut short");
    let (integers, _) = split_off_rows(bytes, N * 8)
        .ok_or_else(truncated)?
        .as_chunks::<8>();
    let (rows, _) = integers.as_chunks::<N>();
    Ok(rows
        .iter()
        .map(|row| make(row.map(i64::from_le_bytes)))
        .collect())
}

/// Reads a row count and returns the bytes of that many rows, or `None` if `bytes` is too short.
fn split_off_rows<'a>(bytes: &mut &'a [u8], row_bytes: usize) -> Option<&'a [u8]> {
    let count = u64::from_le_bytes(*bytes.split_off(..8)?.first_chunk()?);
    let length = usize::try_from(count).ok()?.checked_mul(row_bytes)?;
    bytes.split_off(..length)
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
    put_integer_rows(times.iter().map(|time| [time.as_micros()]), bytes);
    put_integer_rows(
        windows
            .iter()
            .map(|window| [window.start.as_micros(), window.end.as_micros()]),
        bytes,
    );
    // Each control message is encoded as the row that it precedes, a tag for its kind, and its
    // payload. `take_columns` must use the same tags.
    let numbers = |&(row, message): &(usize, ControlMessage)| match message {
        ControlMessage::Watermark(time) => [row as i64, 0, time.as_micros()],
        ControlMessage::Clock(time) => [row as i64, 1, time.as_micros()],
        ControlMessage::Step(step) => [row as i64, 2, step.cast_signed()],
        ControlMessage::Idle(is_idle) => [row as i64, 3, is_idle.into()],
        ControlMessage::Settled => [row as i64, 4, 0],
        ControlMessage::CaughtUp => [row as i64, 5, 0],
        ControlMessage::GreatestTime(time) => [row as i64, 6, time.as_micros()],
    };
    put_integer_rows(control_messages.iter().map(numbers), bytes);
    codec::append(bytes, &(panes, retractions))
}

fn take_columns(bytes: &mut &[u8]) -> Result<Columns> {
    let time = Timestamp::from_micros;
    let times = take_integer_rows(bytes, |[micros]| time(micros))?;
    let windows = take_integer_rows(bytes, |[start, end]| Interval {
        start: time(start),
        end: time(end),
    })?;
    let control_messages = take_integer_rows(bytes, |[row, kind, number]| {
        let message = match kind {
            0 => ControlMessage::Watermark(time(number)),
            1 => ControlMessage::Clock(time(number)),
            2 => ControlMessage::Step(number.cast_unsigned()),
            3 => ControlMessage::Idle(number != 0),
            4 => ControlMessage::Settled,
            5 => ControlMessage::CaughtUp,
            _ => ControlMessage::GreatestTime(time(number)),
        };
        (row as usize, message)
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
    fn each_type_comes_back_with_every_column_and_control_message() {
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
            control_messages: control_messages
                .clone()
                .map(|message| (1, message))
                .collect(),
        };
        let batch_codec = BatchCodec::of::<String, Option<f64>>();
        let mut bytes = Vec::new();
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
        assert_eq!(third.len(), 0);
        assert_eq!(third.columns.control_messages.len(), 8);
        assert!(rest.is_empty());
    }
}
