//! Users' state and timers.

use futures::executor::block_on_stream;
use futures::{StreamExt, stream};
use panewise::prelude::*;

use crate::support::{failure, output, setups};

type Points = PCollection<(char, i64)>;

fn one_point() -> TestStream<(char, i64)> {
    TestStream::new().element(('a', 1), at("12:00"))
}

#[test]
fn a_due_timer_that_another_clears_or_moves_does_not_fire_at_its_old_time() {
    let script = one_point()
        .element(('b', 2), at("12:00"))
        .watermark(at("12:10"))
        .watermark(at("12:30"));
    let fired = |points: Points| {
        let points = points.stateful(|(), _, cx| {
            cx.set_timer("first", at("12:01"))?;
            cx.set_timer("second", at("12:02"))
        });
        let points = points.on_timer(|(), name, cx| {
            cx.emit((*cx.key(), format!("{name} at {}", cx.time())));
            match (name, cx.key()) {
                ("first", 'a') => cx.clear_timer("second"),
                ("first", _) => cx.set_timer("second", at("12:20"))?,
                _ => {}
            }
            Ok(())
        });
        points.outputs()
    };
    insta::assert_snapshot!(script.panes_of(fired));
    script.assert_survives_crashes(fired);
}

#[test]
fn what_a_timer_emits_from_a_buffer_is_on_time() {
    const HELD: Bag<(i64, Timestamp)> = Bag::named("held");
    let script = one_point()
        .element(('a', 2), at("12:06"))
        .watermark(at("12:30"))
        .advance_clock(mins(1))
        .watermark(at("13:00"));
    let sums = |points: Points| {
        let points = points.stateful(|(), points, cx| {
            HELD.push(cx, &(points, cx.time()))?;
            if cx.timer("flush").is_none() {
                cx.set_clock_timer("flush", cx.clock() + secs(30))?;
            }
            Ok(())
        });
        let points = points.on_timer(|(), _, cx| {
            HELD.take(cx)?
                .into_iter()
                .try_for_each(|(points, time)| cx.emit_at(points, time))
        });
        points
            .outputs()
            .window_into(Window::fixed(mins(5)).too_late(TooLate::Fail))
            .sum_globally()
    };
    insta::assert_snapshot!(script.panes_of(sums).assert_timing(Timing::OnTime, [1, 2]));
    script.assert_survives_crashes(sums);
}

/// Each timer sets itself again, for ever.
fn repeating(points: Points) -> PCollection<String> {
    let set = |name: &str, cx: &mut StateContext<'_, '_, char, String>| match name {
        "event" => cx.set_timer("event", cx.time() + hours(1)),
        _ => cx.set_clock_timer("clock", cx.clock() + hours(1)),
    };
    points
        .stateful(move |sum: &mut i64, points, cx| {
            *sum += points;
            set("clock", cx).and(set("event", cx))
        })
        .on_timer(move |_, name, cx| {
            cx.emit(name.into());
            set(name, cx)
        })
        .on_expiry(|sum, cx| {
            cx.emit(format!("left {sum}"));
            Ok(())
        })
        .outputs()
}

#[test]
fn at_the_end_or_a_drain_timers_of_both_kinds_fire_once() {
    let expected = ["clock", "event", "left 1"];
    assert_eq!(
        output(|pipeline| pipeline.read(one_point()).apply(repeating)),
        expected
    );
    assert_eq!(
        output(|pipeline| pipeline.read(one_point().bounded()).apply(repeating)),
        expected
    );
    for options in setups() {
        let (pipeline, endless) = (
            Pipeline::new(),
            stream::iter([('a', 1)]).chain(stream::pending()),
        );
        let fired = pipeline
            .read(FromStream::new(endless).event_time(|_| at("12:00")))
            .apply(repeating)
            .collect();
        let job = pipeline.spawn(&options).unwrap();
        job.drain();
        job.wait().unwrap();
        assert_eq!(fired.take(), ["event", "clock", "left 1"]);
    }
}

#[test]
fn the_wall_clock_fires_a_timer_expires_state_and_sends_a_batch_without_further_input() {
    for options in setups() {
        let pipeline = Pipeline::new();
        let points = pipeline.read(FromStream::new(
            stream::iter([('a', 1)]).chain(stream::pending()),
        ));
        let stateful =
            points.stateful(|(), _, cx| cx.set_clock_timer("soon", cx.clock() + millis(2)));
        let stateful = stateful
            .clock_time_to_live(millis(20))
            .on_timer(|(), _, cx| {
                cx.emit(((), "timer".to_owned()));
                Ok(())
            });
        let stateful = stateful.on_expiry(|(), cx| {
            cx.emit(((), "expiry".to_owned()));
            Ok(())
        });
        let batches = block_on_stream(
            stateful
                .outputs()
                .batched(100, millis(2))
                .values()
                .into_stream(),
        );
        let _job = pipeline.spawn(&options).unwrap();
        assert_eq!(
            Vec::from_iter(batches.flatten().take(2)),
            ["timer", "expiry"]
        );
    }
}

#[test]
fn state_is_kept_for_each_window_until_that_expires() {
    let script = one_point()
        .element(('a', 2), at("12:06"))
        .watermark(at("12:06"))
        .element(('a', 4), at("12:01"))
        .watermark(at("12:08"))
        .element(('a', 8), at("12:02"));
    let sums = |points: Points| {
        let points = points.window_into(
            Window::fixed(mins(5))
                .allowed_lateness(mins(3))
                .too_late(TooLate::Drop),
        );
        let points = points.stateful(|sum: &mut i64, points, _| {
            *sum += points;
            Ok(())
        });
        let points = points.on_expiry(|sum, cx| {
            cx.emit((*cx.key(), sum));
            Ok(())
        });
        points.outputs()
    };
    insta::assert_snapshot!(script.panes_of(sums).assert_net([('a', 5), ('a', 2)]));
    script.assert_survives_crashes(sums);
}

#[test]
fn misuse_is_an_error_with_a_way_out() {
    type Context<'a, 'b> = StateContext<'a, 'b, char, ()>;
    type Callback = fn(&mut Context<'_, '_>) -> Result<(), BoxError>;
    let fails = |element: Callback, timer: Option<Callback>| {
        failure(move |pipeline| {
            let script = TestStream::new()
                .element(('a', 1), at("12:00"))
                .watermark(at("12:30"));
            let points = pipeline.read(script).stateful(move |(), _, cx| element(cx));
            match timer {
                Some(timer) => points.on_timer(move |(), _, cx| timer(cx)),
                None => points,
            }
            .outputs()
            .discard();
        }) + "\n\n"
    };
    let soon: Callback = |cx| cx.set_timer("soon", at("12:10"));
    insta::assert_snapshot!(String::from_iter([
        fails(soon, None),
        fails(soon, Some(soon)),
        fails(
            |cx| (0..).try_for_each(|n| cx.set_timer(n.to_string(), at("13:00"))),
            None
        ),
    ]));

    let endless = Pattern::begin("any", |_| true)
        .followed_by_any("more", |_| true)
        .one_or_more();
    insta::assert_snapshot!(failure(|pipeline| {
        let script = (0..200).fold(TestStream::new(), |script, n| {
            script.element(('a', n), at("12:00"))
        });
        pipeline
            .read(script)
            .find(endless.clone().max_partial_matches(100))
            .discard();
    }));
}

#[test]
fn a_pattern_shows_its_matches_and_its_time_outs() {
    let script = one_point()
        .element(('b', 1), at("12:01"))
        .element(('a', 9), at("12:04"))
        .element(('a', 2), at("12:03"))
        .watermark(at("12:05"))
        .watermark(at("12:30"));
    let rise = Pattern::begin("low", |&points| points < 3)
        .one_or_more()
        .consecutive()
        .next("high", |&points| points > 8);
    insta::assert_snapshot!(script.panes_of(|points| {
        let (found, timed_out) =
            points.find_with_timeouts(rise.clone().within(mins(10)).skip(Skip::PastLast));
        let values = |found: panewise::pattern::Match<i64>| {
            Vec::from_iter(found.events.iter().map(|event| event.value))
        };
        found
            .map_values(values)
            .map_values(Ok)
            .flatten_with(timed_out.map_values(values).map_values(Err))
    }));
}

#[test]
fn a_batch_and_an_expiry_are_on_time_for_later_steps() {
    let strict = || {
        Window::fixed(hours(1))
            .allowed_lateness(secs(0))
            .too_late(TooLate::Fail)
    };
    let script = TestStream::new()
        .watermark(at("12:00"))
        .element(('a', 1), at("12:30"))
        .element(('a', 2), at("11:00"));
    script
        .panes_of(|points| {
            points
                .batched(2, hours(1))
                .window_into(strict())
                .count_globally()
        })
        .assert_net([1]);

    let expiries = |points: Points| {
        let points = points
            .window_into(Window::fixed(mins(5)).allowed_lateness(hours(2)))
            .stateful(|(), _, _| Ok(()));
        let expiries = points.on_expiry(|(), cx| {
            cx.emit(());
            Ok(())
        });
        expiries.outputs().window_into(strict()).count_globally()
    };
    one_point()
        .watermark(at("13:20"))
        .watermark(at("15:00"))
        .panes_of(expiries)
        .assert_net([1]);
}

#[test]
fn duplicates_that_are_too_late_can_be_kept() {
    let script = one_point()
        .element(('a', 2), at("12:01"))
        .watermark(at("14:00"))
        .element(('a', 3), at("12:02"));
    let kept = output(|pipeline| {
        let points = pipeline
            .read(script.clone())
            .window_into(Window::fixed(hours(1)));
        let (firsts, too_late) =
            points.with_too_late(|points| points.deduplicate(hours(1), |point| point.0));
        firsts.flatten_with(too_late.map(|missed| missed.value))
    });
    assert_eq!(kept, [('a', 1), ('a', 3)]);
}

#[test]
fn a_timer_that_a_timer_sets_fires_in_a_batch_as_in_a_stream_and_the_rest_are_counted() {
    for (options, is_stream) in
        setups().flat_map(|options| [(options.clone(), false), (options, true)])
    {
        let pipeline = Pipeline::new();
        let visits =
            FromIter::new([('a', at("09:00")), ('b', at("18:00"))]).event_time(|&(_, time)| time);
        let visits = if is_stream {
            pipeline.read(visits.replay(secs(0)))
        } else {
            pipeline.read(visits)
        };
        let step = visits.window_into(Window::global().too_late(TooLate::Fail));
        let step = step
            .stateful(|(), _, cx| cx.set_timer("first", cx.time() + mins(5)))
            .on_timer(|(), name, cx| {
                cx.emit(format!("{} {name}", cx.key()));
                if name == "first" {
                    cx.set_timer("second", cx.time() + mins(10))
                } else {
                    Ok(())
                }
            });
        let fired = step.outputs().collect();
        let report = pipeline.run(&options).unwrap();
        assert_eq!(
            fired.take_sorted(),
            ["a first", "a second", "b first"],
            "{options:?}"
        );
        assert_eq!(
            report
                .steps
                .iter()
                .map(|step| step.discarded_timers)
                .sum::<u64>(),
            1
        );
    }
}

#[test]
fn a_mistyped_step_of_a_pattern_is_an_error() {
    let message = failure(|pipeline| {
        let rise = Pattern::begin("low", |&points| points < 3);
        pipeline
            .read(one_point().bounded())
            .find(rise)
            .map(|(_, found)| found.first("lwo").copied())
            .discard();
    });
    assert!(
        message.contains("`lwo`") && message.contains("low"),
        "{message}"
    );
}

#[test]
fn a_date_that_stands_for_never_does_not_keep_a_repeating_timer_going() {
    let firings = output(|pipeline| {
        let times = [
            ('a', at("09:00")),
            ('a', at("09:10")),
            ('b', at("9999-12-31 00:00")),
        ];
        let visits = pipeline.read(FromIter::new(times).event_time(|&(_, time)| time));
        let step = visits
            .stateful(|(), _, cx| cx.set_timer("tick", cx.time() + mins(1)))
            .in_event_time_order();
        let step = step.on_timer(|(), _, cx| {
            cx.emit(*cx.key());
            cx.set_timer("tick", cx.time() + mins(1))
        });
        step.outputs().filter(|&key| key == 'a')
    });
    assert_eq!(firings.len(), 11);
}
