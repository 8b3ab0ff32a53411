//! Restoring after the program has been edited.

use panewise::prelude::*;
use serde::{Deserialize, Serialize};

use crate::support::{Site, code, first, points, sums};

type Points = PCollection<(char, i64)>;

/// A site whose job has stopped after the first window, with 4 for `a` in the second.
fn stopped<R>(build: impl FnOnce(Points) -> R) -> Site {
    let site = Site::new();
    site.stop_after(&first(&points(), 4), build).unwrap();
    site
}

#[test]
fn state_is_found_by_name_among_new_steps_sources_and_sinks() {
    let site = stopped(|points| sums(points).collect());
    let (_, [old, new]) = site
        .run(|pipeline| {
            let points = pipeline
                .read(points())
                .filter(|_| true)
                .map_values(|points| points * 10);
            let bonus = pipeline
                .read(TestStream::new().element(('b', 5), at("12:09")))
                .named("bonus");
            let counts = points
                .clone()
                .window_into(Window::fixed(mins(5)))
                .count_per_key()
                .map_values(|count| count as i64);
            [sums(points.flatten_with(bonus)).collect(), counts.collect()]
        })
        .unwrap();
    assert_eq!(
        (old.take_sorted(), new.take_sorted()),
        (vec![('a', 84), ('b', 165)], vec![('a', 1), ('b', 1)])
    );
}

#[test]
fn a_new_source_cannot_reopen_a_window_that_has_closed() {
    for runner in ["direct", "streaming"] {
        let mut site = stopped(|points| sums(points).discard());
        let (report, sums) = site
            .on(runner, 2)
            .run(|pipeline| {
                let behind = pipeline
                    .read(TestStream::new().element(('a', 99), at("12:01")))
                    .named("behind");
                behind
                    .flatten_with(pipeline.read(points()))
                    .window_into(Window::fixed(mins(5)).too_late(TooLate::Drop))
                    .sum_per_key()
                    .collect()
            })
            .unwrap();
        assert_eq!(
            (sums.take_sorted(), report.dropped()),
            (vec![('a', 12), ('b', 16)], 1)
        );
    }
}

#[test]
fn a_renamed_or_removed_step_is_refused_on_every_route_unless_its_state_is_placed() {
    let mut site = Site::new();
    site.options.checkpoints.savepoint_dir = Some(site.text("saved"));
    site.stop_after(&first(&points(), 4), |points| {
        sums(points).named("totals").discard()
    })
    .unwrap();
    let renamed = |points| sums(points).named("scores").collect();
    let error = site.finish(&points(), renamed).unwrap_err();
    insta::assert_snapshot!(site.message(&error));
    assert_eq!(
        code(site.finish(&points(), |points| points.discard())),
        "orphaned_state"
    );

    let savepoint = site
        .path("saved")
        .join(&crate::support::names(&site.path("saved"))[0]);
    let from_savepoint = |edit: fn(&mut RunOptions)| {
        let mut other = Site::new();
        other.options = other.options.with_savepoint(&savepoint);
        edit(&mut other.options);
        other
            .finish(&points(), renamed)
            .map(|sums| sums.take_sorted())
    };
    assert_eq!(code(from_savepoint(|_| {})), "orphaned_state");
    assert_eq!(
        code(from_savepoint(|options| options
            .checkpoints
            .drop_state
            .push("total".into()))),
        "invalid_option"
    );
    assert_eq!(
        from_savepoint(|options| options.checkpoints.drop_state.push("totals".into())).unwrap(),
        [('a', 8), ('b', 16)]
    );
    assert_eq!(
        from_savepoint(|options| options.checkpoints.keep_state.push("totals=scores".into()))
            .unwrap(),
        [('a', 12), ('b', 16)]
    );
}

#[test]
fn a_flag_that_is_left_in_the_command_acts_once() {
    let mut site = stopped(|points| sums(points).discard());
    site.options
        .checkpoints
        .drop_state
        .push("sum_per_key".into());
    site.stop_after(&first(&points(), 5), |points| sums(points).discard())
        .unwrap();
    assert_eq!(
        site.finish(&points(), |points| sums(points).collect())
            .unwrap()
            .take_sorted(),
        [('a', 8), ('b', 16)]
    );
}

#[test]
fn unnamed_steps_that_may_have_changed_places_are_refused() {
    let doubled = |points: Points| sums(points.map_values(|points| points * 2)).collect();
    let negated = |points: Points| sums(points.map_values(|points| -points)).collect();
    let same = |points: Points| [doubled(points.clone()), negated(points)];
    let swapped = |points: Points| [negated(points.clone()), doubled(points)];
    let mut site = stopped(same);
    _ = site.stop_after(&first(&points(), 4), same).unwrap();
    let error = site.finish(&points(), swapped).unwrap_err();
    assert_eq!(
        (error.kind(), error.others().len()),
        (panewise::ErrorKind::Refused("ambiguous_state"), 1)
    );

    site.options.checkpoints.keep_state = vec![
        "sum_per_key=sum_per_key-2".into(),
        "sum_per_key-2=sum_per_key".into(),
    ];
    let results = site
        .finish(&points(), swapped)
        .unwrap()
        .map(|sums| sums.take_sorted());
    assert_eq!(results, [[('a', -12), ('b', -16)], [('a', 24), ('b', 32)]]);
}

#[test]
fn unnamed_steps_that_differ_are_told_apart() {
    let hourly = |points: Points| {
        points
            .window_into(Window::fixed(hours(1)))
            .sum_per_key()
            .collect()
    };
    let site = stopped(|points| [sums(points.clone()).collect(), hourly(points)]);
    assert_eq!(
        code(site.finish(&points(), |points| [
            hourly(points.clone()),
            sums(points).collect()
        ])),
        "ambiguous_state"
    );
    let edited = site.finish(&points(), |points| {
        [
            sums(points.clone().filter(|_| true)).collect(),
            hourly(points),
        ]
    });
    assert_eq!(edited.unwrap()[1].take_sorted(), [('a', 13), ('b', 18)]);
}

#[test]
fn a_change_to_what_the_state_means_is_refused() {
    let site = stopped(|points| sums(points).named("totals").discard());
    let refusal = |build: fn(Points)| site.message(&site.finish(&points(), build).unwrap_err());
    let messages = [
        refusal(|points| {
            points
                .window_into(Window::fixed(mins(10)))
                .sum_per_key()
                .named("totals")
                .discard()
        }),
        refusal(|points| {
            points
                .window_into(Window::fixed(mins(5)))
                .count_per_key()
                .named("totals")
                .discard()
        }),
        refusal(|points| {
            points
                .window_into(
                    Window::fixed(mins(5))
                        .trigger(AtCount(2).repeat())
                        .discarding(),
                )
                .sum_per_key()
                .named("totals")
                .discard()
        }),
        refusal(|points| {
            points
                .map(|(key, points)| (key as u32, points))
                .window_into(Window::fixed(mins(5)))
                .sum_per_key()
                .named("totals")
                .discard()
        }),
        refusal(|points| {
            points
                .map_values(|points| points as f64)
                .window_into(Window::fixed(mins(5)))
                .sum_per_key()
                .named("totals")
                .discard()
        }),
    ];
    insta::assert_snapshot!(messages.join("\n"));
    // None of that has harmed the checkpoint.
    assert_eq!(
        site.finish(&points(), |points| sums(points).named("totals").collect())
            .unwrap()
            .take_sorted(),
        [('a', 12), ('b', 16)]
    );
}

#[test]
fn a_changed_lateness_holds_for_the_windows_that_are_still_open() {
    let build = |lateness| {
        move |points: Points| {
            let window = Window::fixed(mins(5))
                .allowed_lateness(mins(lateness))
                .too_late(TooLate::Drop)
                .accumulating();
            points.window_into(window).sum_per_key().collect()
        }
    };
    let script = points()
        .watermark(at("12:11"))
        .element(('a', 100), at("12:01"))
        .element(('a', 200), at("12:06"));
    let resumed = |before, after| {
        let site = Site::new();
        _ = site.stop_after(&first(&script, 4), build(before)).unwrap();
        let (report, sums) = site
            .run(|pipeline| build(after)(pipeline.read(script.clone())))
            .unwrap();
        (sums.take_sorted(), report.dropped())
    };
    // The first window has gone for good, although the new lateness would have kept it.
    assert_eq!(resumed(0, 60), (vec![('a', 12), ('a', 212), ('b', 16)], 1));
    assert_eq!(
        resumed(30, 60),
        (vec![('a', 12), ('a', 101), ('a', 212), ('b', 16)], 0)
    );
    assert_eq!(resumed(60, 0), (vec![('a', 12), ('b', 16)], 2));
    assert_eq!(resumed(60, 2), (vec![('a', 12), ('a', 212), ('b', 16)], 1));
}

#[derive(Clone, Serialize, Deserialize)]
struct Old {
    points: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
struct New {
    points: i64,
    #[serde(default)]
    bonus: bool,
}

#[test]
fn a_new_field_with_a_default_is_filled_in() {
    let site = stopped(|points| {
        points
            .map_values(|points| Old { points })
            .window_into(Window::fixed(mins(5)))
            .group_by_key()
            .discard()
    });
    let build = |points: Points| {
        let groups = points
            .map_values(|points| New {
                points,
                bonus: true,
            })
            .window_into(Window::fixed(mins(5)))
            .group_by_key();
        groups
            .flat_map(|(_, group)| group)
            .map(|new| (new.points, new.bonus))
            .collect()
    };
    assert_eq!(
        site.finish(&points(), build).unwrap().take_sorted(),
        [(4, false), (8, true), (16, true)]
    );
}

fn running(points: Points) -> Points {
    points
        .window_into(Window::global().trigger(AtCount(1).repeat()).retracting())
        .sum_per_key()
        .named("running")
}

#[test]
fn a_changed_closure_between_retracting_steps_is_refused() {
    let build = |factor| {
        move |points| {
            running(points)
                .map(move |(_, sum)| ((), sum * factor))
                .sum_per_key()
                .named("all")
                .final_values()
                .collect()
        }
    };
    let mut site = stopped(build(1));
    // A run that samples nothing new still hands the samples on.
    _ = site
        .on("direct", 3)
        .stop_after(&first(&points(), 4), build(1))
        .unwrap();
    let error = site.finish(&points(), build(2)).unwrap_err();
    insta::assert_snapshot!(site.message(&error));
    assert_eq!(site.finish(&points(), build(1)).unwrap().take(), [((), 31)]);
}

#[test]
fn a_new_step_that_would_get_retractions_of_what_it_never_saw_is_refused() {
    let mut site = stopped(|points| running(points).discard());
    let build = |points| {
        running(points)
            .values()
            .sum_globally()
            .final_values()
            .collect()
    };
    assert_eq!(code(site.finish(&points(), build)), "state_mismatch");
    assert_eq!(
        code(site.finish(&points(), |points| running(points).view())),
        "state_mismatch"
    );
    site.options.checkpoints.drop_state.push("running".into());
    assert_eq!(site.finish(&points(), build).unwrap().take(), [24]);
}

#[derive(Clone, Serialize, Deserialize)]
struct Renamed {
    #[serde(default)]
    amount: i64,
}

#[test]
fn a_stored_field_is_not_dropped_without_consent() {
    let mut site = stopped(|points| {
        points
            .map_values(|points| Old { points })
            .window_into(Window::fixed(mins(5)))
            .group_by_key()
            .discard()
    });
    let build = |points: Points| {
        let groups = points
            .map_values(|amount| Renamed { amount })
            .window_into(Window::fixed(mins(5)))
            .group_by_key();
        groups
            .flat_map(|(_, group)| group)
            .map(|renamed| renamed.amount)
            .collect()
    };
    assert_eq!(code(site.finish(&points(), build)), "state_mismatch");
    site.options
        .checkpoints
        .keep_state
        .push("group_by_key".into());
    _ = site.stop_after(&first(&points(), 4), build).unwrap();
    assert_eq!(
        site.finish(&points(), build).unwrap().take_sorted(),
        [0, 8, 16]
    );
}

#[test]
fn dropping_state_that_others_depend_on_needs_a_further_word() {
    let build = |points| {
        running(points)
            .keys()
            .count_per_element()
            .named("rows")
            .final_values()
            .collect()
    };
    let mut site = stopped(build);
    site.options.checkpoints.drop_state.push("running".into());
    assert_eq!(code(site.finish(&points(), build)), "state_mismatch");

    let mut site = stopped(|points| sums(points).collect());
    site.options.checkpoints.drop_state.push("read".into());
    assert_eq!(
        code(site.finish(&points(), |points| sums(points).collect())),
        "output_ahead"
    );
}

#[test]
fn a_changed_format_does_not_reach_rows_that_are_staged() {
    let site = Site::new();
    site.stop_after(&first(&points(), 4), |points| {
        sums(points).write(Jsonl::new(site.path("sums")))
    })
    .unwrap();
    assert_eq!(
        code(site.finish(&points(), |points| {
            sums(points).keys().write(Text::new(site.path("sums")))
        })),
        "state_mismatch"
    );
}
