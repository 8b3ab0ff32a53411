//! The fast paths against their slow twin, the direct runner, on input long enough to engage them.

use panewise::prelude::*;
use panewise::window::Sliding;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

fn random_window(random: &mut SmallRng) -> Window {
    let mut ms = |range: std::ops::Range<u64>| millis(random.random_range(range));
    let windows = [
        Window::fixed(ms(1..60)),
        Window::new(Sliding {
            size: ms(1..60),
            period: ms(4..30),
            offset: ms(0..99),
        }),
        Window::sliding(millis(40), millis(10)),
        Window::sessions(ms(1..12)),
    ];
    let triggers: [Trigger; 6] = [
        Trigger::Default,
        Never.into(),
        AtWatermark.late(AtCount(2)).into(),
        AtWatermark.late(AfterDelay(ms(0..20))).into(),
        AtWatermark.early(AtPeriod(ms(1..20))).late(Never).into(),
        AtWatermark
            .early(AtPeriod(ms(1..40)))
            .late(AtCount(2))
            .into(),
    ];
    let lateness = [Duration::ZERO, ms(1..70)];
    (windows.choose(random).unwrap().clone())
        .trigger(triggers.choose(random).unwrap().clone())
        .allowed_lateness(*lateness.choose(random).unwrap())
        .mode(
            *[Mode::Discarding, Mode::Accumulating, Mode::Retracting]
                .choose(random)
                .unwrap(),
        )
        .closing_pane(*[Emit::Always, Emit::IfNonempty].choose(random).unwrap())
        .too_late(TooLate::Drop)
}

#[test]
fn one_ordered_input_gives_the_same_panes_and_drops_on_every_runner() {
    for seed in 0..200 {
        let mut random = SmallRng::seed_from_u64(seed);
        let (window, is_stream, reads_windows) = (
            random_window(&mut random),
            random.random_ratio(4, 5),
            random.random_ratio(1, 5),
        );
        let events = Vec::from_iter((-150..250).map(|arrival: i64| {
            let delay = if random.random_ratio(1, 8) {
                random.random_range(0..120)
            } else {
                random.random_range(0..8)
            };
            (
                random.random_range(0..4_u8),
                Timestamp::from_millis(arrival - delay),
                Timestamp::from_millis(arrival),
            )
        }));
        let panes = |options: &RunOptions| {
            let pipeline = Pipeline::new();
            let source = FromIter::new(events.clone())
                .event_time(|event| event.1)
                .clock(|event| event.2);
            let events = pipeline
                .read(if is_stream {
                    source.replay(millis(5))
                } else {
                    source
                })
                .window_into(window.clone());
            let events = if reads_windows {
                events.map_with(|event, _| event)
            } else {
                events
            };
            let values = events.map(|(key, time, _)| (key, time.as_millis()));
            let sums = values
                .clone()
                .sum_per_key()
                .with_panes()
                .map(|pane| format!("{pane:?}"));
            // A batch is read in parallel, so only a stream's groups have one order.
            let text = move |group: Group<i64>| match is_stream {
                true => format!("{:?}", group.into_vec()),
                false => format!("{group:?}"),
            };
            let groups = values
                .group_by_key()
                .map_values(text)
                .with_panes()
                .map(|pane| format!("{pane:?}"));
            let panes = sums.flatten_with(groups).collect();
            (
                pipeline.run(options).unwrap().dropped(),
                panes.take_sorted(),
            )
        };
        let expected = panes(&RunOptions::default().with_runner("direct"));
        for runner in ["microbatch", "streaming"] {
            let options = RunOptions::default()
                .with_runner(runner)
                .with_parallelism(random.random_range(1..5))
                .with_batch_size(*[1, 7, 4096].choose(&mut random).unwrap());
            assert_eq!(
                panes(&options),
                expected,
                "seed {seed}: {window:?} {options:?}"
            );
        }
    }
}

/// Pre-combining fills up, finds that it does not pay, and stands aside.
#[test]
fn keys_that_never_repeat_are_all_counted() {
    let pipeline = Pipeline::new();
    let total = pipeline
        .create((0..600_000_u32).chain([7]))
        .count_per_element()
        .values()
        .count_per_element()
        .collect();
    pipeline
        .run(&RunOptions::default().with_parallelism(1))
        .unwrap();
    assert_eq!(total.take_sorted(), [(1, 599_999), (2, 1)]);
}

#[test]
fn one_key_can_have_many_windows_in_any_order() {
    for (window, expected) in [
        (Window::sessions(secs(3)), 1),
        (Window::sliding(secs(4), secs(2)), 20_001),
    ] {
        let pipeline = Pipeline::new();
        let apart_then_between = (0..10_000)
            .rev()
            .map(|n| n * 4)
            .chain((0..10_000).map(|n| n * 4 + 2));
        let times = pipeline
            .create(apart_then_between)
            .with_timestamps(|&second| Timestamp::from_secs(second));
        let counts = times.window_into(window).count_globally().collect();
        pipeline.run(&RunOptions::default()).unwrap();
        assert_eq!(counts.take().len(), expected);
    }
}
