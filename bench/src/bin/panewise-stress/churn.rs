//! The workloads `churn-NAME`. Each runs one transform that is meant to free its old state, on a
//! stream in which old keys never return. Memory use should stay level however long the stream is.

use panewise::prelude::*;
use panewise_bench::Events;

/// The number of consecutive events that have the same key.
const EVENTS_PER_KEY: u64 = 4;

/// Applies the transform that has this name to `count` events. Returns `None` for an unknown name.
pub(crate) fn build(pipeline: &Pipeline, name: &str, count: u64) -> Option<PCollection<u64>> {
    // The key is computed from the event's index. The generator's random key is ignored, so the
    // generator is told that there is one key. Values are below 1,024.
    let events = pipeline.read(Events::new(count, 1, |index, _, value| {
        (index / EVENTS_PER_KEY, value)
    }));
    let windowed = || events.clone().window_into(Window::fixed(secs(1)));
    let running_sum = |sum: &mut u64, value, cx: &mut StateContext<'_, '_, u64, u64>| {
        *sum += value;
        cx.emit(*sum);
        Ok(())
    };
    Some(match name {
        "time-to-live" => events.stateful(running_sum).time_to_live(secs(1)).outputs(),
        // The same, with the lifetime in processing time.
        "clock-time-to-live" => events
            .stateful(running_sum)
            .clock_time_to_live(millis(50))
            .outputs(),
        "window-state" => windowed()
            .stateful(running_sum)
            .in_event_time_order()
            .outputs(),
        "window-join" => windowed().join(windowed()).by_window().full_outer().keys(),
        "interval-join" => events
            .clone()
            .join(events)
            .within(millis(100), millis(100))
            .full_outer()
            .keys(),
        "side-input" => windowed()
            .map_with_side(windowed().count_per_key().as_map(), |(key, _), counts| {
                counts[&key]
            }),
        "pattern" => {
            let rise = Pattern::begin("low", |&value| value < 512)
                .followed_by("high", |&value| value >= 512);
            events.find(rise.within(secs(1))).keys()
        }
        // For each event, the count of its key's events in the second before it.
        "trailing" => events.trailing(secs(1), |a| a.count()).keys(),
        "count-windows" => windowed().windows_of(3).keys(),
        // Sessions in which each event sets its own gap.
        "sessions-by" => events
            .sessions_by(|&(_, value)| millis(value + 1))
            .count_per_key()
            .keys(),
        "deduplicate" => events.deduplicate(secs(1), |&(key, _)| key).keys(),
        // Lists of up to three values of one key, like Beam's `GroupIntoBatches`.
        "batched" => events.batched(3, millis(50)).keys(),
        "async" => events.map_async(Calls::at_once(64), |(key, _)| async move {
            Ok::<_, BoxError>(key)
        }),
        _ => return None,
    })
}
