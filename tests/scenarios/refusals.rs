//! Each refusal with its message, and beside it the change that the message proposes.

use panewise::ErrorKind;
use panewise::prelude::*;

use crate::support::message;

type Points = PCollection<(char, i64)>;

fn script(pipeline: &Pipeline) -> Points {
    pipeline.read(TestStream::new().element(('a', 1), at("12:00")))
}

fn estimated(pipeline: &Pipeline) -> Points {
    pipeline.read(
        FromIter::new([('a', 1)])
            .event_time(|_| at("12:00"))
            .replay(mins(1)),
    )
}

fn sum(points: Points, window: Window) -> Points {
    points.window_into(window).sum_per_key()
}

fn minutes() -> Window {
    Window::fixed(mins(1))
}

fn early() -> Window {
    minutes().trigger(AtWatermark.early(AtCount(1)))
}

/// The message for `build(false)`, after checking that `build(true)` runs.
#[track_caller]
fn refusal(code: &'static str, build: impl Fn(&Pipeline, bool) -> Points) -> String {
    let run = |mended| {
        let pipeline = Pipeline::new();
        build(&pipeline, mended).discard();
        pipeline.run(&RunOptions::default())
    };
    run(true).unwrap();
    let error = run(false).unwrap_err();
    assert_eq!(
        (error.kind(), error.others().len()),
        (ErrorKind::Refused(code), 0),
        "{error}"
    );
    format!("{code}\n{}\n\n", message(&error))
}

fn pick<T>(mended: bool, wrong: T, right: T) -> T {
    if mended { right } else { wrong }
}

#[test]
fn of_one_grouping() {
    let window = |code, wrong: Window, right: Window| {
        refusal(code, |p, mended| {
            sum(script(p), pick(mended, &wrong, &right).clone())
        })
    };
    let lateness = || minutes().allowed_lateness(mins(1)).discarding();
    let nested = |depth| (0..depth).fold(Trigger::Count(1), |trigger, _| trigger.repeat());
    let texts = String::from_iter([
        window("invalid", Window::fixed(Duration::from_nanos(9)), minutes()),
        window(
            "invalid",
            Window::sliding(days(30), secs(1)),
            Window::sliding(days(30), hours(1)),
        ),
        window(
            "invalid",
            lateness().trigger(AtWatermark.late(AtCount(1).repeat())),
            lateness().trigger(AtWatermark.late(AtCount(1))),
        ),
        window(
            "invalid",
            lateness().trigger(nested(300)),
            lateness().trigger(nested(30)),
        ),
        window(
            "trigger_finishes",
            lateness().trigger(AtCount(2)),
            lateness().trigger(AtCount(2).repeat()),
        ),
        window(
            "trigger_finishes",
            lateness().trigger(AtWatermark),
            lateness().trigger(AtWatermark.late(Never)),
        ),
        window(
            "global_default_trigger",
            Window::global(),
            Window::global()
                .trigger(AtPeriod(secs(10)).repeat())
                .accumulating(),
        ),
        window("missing_mode", early(), early().accumulating()),
        refusal("missing_too_late", |p, mended| {
            sum(
                estimated(p),
                pick(mended, minutes(), minutes().too_late(TooLate::Drop)),
            )
        }),
        refusal("no_event_time", |p, mended| {
            let points = p.create([('a', 1)]);
            sum(
                if mended {
                    points.with_timestamps(|_| at("12:00"))
                } else {
                    points
                },
                minutes(),
            )
        }),
        refusal("no_watermark", |p, mended| {
            let source = LiveIter::new([('a', 1)]).event_time(|_| at("12:00"));
            sum(
                p.read(if mended {
                    source.watermark_lag(secs(1))
                } else {
                    source
                }),
                minutes().too_late(TooLate::Fail),
            )
        }),
        refusal("flatten_conflict", |p, mended| {
            let both = script(p)
                .window_into(early().discarding())
                .flatten_with(script(p));
            sum(both, pick(mended, minutes(), early().discarding()))
        }),
    ]);
    insta::assert_snapshot!(texts);
}

#[test]
fn of_a_second_grouping() {
    let chain = |code, first: Window, second: Window, mend: fn(Points) -> Points| {
        refusal(code, |p, mended| {
            let panes = sum(script(p), first.clone()).named("first");
            sum(if mended { mend(panes) } else { panes }, second.clone())
        })
    };
    let retime: fn(Points) -> Points =
        |panes| panes.with_timestamps_within(mins(1), |_| at("12:00"));
    let running = || Window::global().trigger(AtCount(1).repeat()).retracting();
    let texts = String::from_iter([
        chain(
            "accumulating_input",
            early().accumulating(),
            Window::inherited(),
            Points::final_values,
        ),
        refusal("lateness_shrinks", |p, mended| {
            let first =
                sum(script(p), minutes().allowed_lateness(mins(5)).retracting()).named("first");
            sum(
                first,
                Window::inherited().allowed_lateness(mins(pick(mended, 4, 5))),
            )
        }),
        chain(
            "rewindow_global",
            running(),
            minutes().too_late(TooLate::Fail),
            retime,
        ),
        chain(
            "retractions_ignored",
            early().retracting(),
            Window::inherited().accumulating(),
            Points::final_values,
        ),
        chain(
            "merging_retractions",
            early().retracting(),
            Window::sessions(mins(1)),
            Points::final_values,
        ),
        chain(
            "partial_input",
            early().discarding(),
            Window::inherited(),
            |panes| panes.window_into(Window::inherited().timing_dependent()),
        ),
        chain(
            "rewindow_pane_time",
            minutes().pane_time(PaneTime::Latest),
            Window::fixed(secs(10)),
            retime,
        ),
    ]);
    insta::assert_snapshot!(texts);
}

#[test]
fn of_other_steps() {
    let folder = tempfile::tempdir().unwrap();
    let upserts = |window: Window, between: fn(Points) -> Points| {
        refusal("upserts_need_retractions", |p, mended| {
            between(sum(
                script(p),
                pick(mended, window.clone(), window.clone().retracting()),
            ))
            .upserts()
            .discard();
            script(p)
        })
    };
    let messages = String::from_iter([
        refusal("unbounded_time_shift", |p, mended| match mended {
            false => script(p).with_timestamps(|_| at("11:00")),
            true => script(p).with_timestamps_within(hours(1), |_| at("11:00")),
        }),
        refusal("sink_ignores_retractions", |p, mended| {
            let panes = sum(script(p), early().retracting());
            (if mended { panes.final_values() } else { panes }).for_each(drop);
            script(p)
        }),
        refusal("final_values_shared", |p, mended| {
            let panes = sum(
                script(p),
                early().mode(pick(mended, Mode::Accumulating, Mode::Retracting)),
            );
            panes.clone().with_panes().for_each(drop);
            panes.final_values()
        }),
        refusal("upserts_not_unique", |p, mended| {
            let sums = sum(script(p), early().retracting());
            (if mended {
                sums.map_values(|n| -n)
            } else {
                sums.map(|(_, n)| ('x', n))
            })
            .upserts()
            .discard();
            script(p)
        }),
        upserts(early().discarding(), |sums| sums),
        upserts(
            Window::sessions(mins(1))
                .trigger(AtCount(1).repeat())
                .accumulating(),
            |sums| sums,
        ),
        upserts(early().accumulating(), |sums| sums.filter(|&(_, n)| n < 9)),
        refusal("sink_needs_retractions", |p, mended| {
            drop(
                sum(
                    script(p),
                    early().mode(pick(mended, Mode::Accumulating, Mode::Retracting)),
                )
                .view(),
            );
            script(p)
        }),
        refusal("retractions_ignored", |p, mended| {
            let sums = sum(script(p), early().retracting());
            (if mended { sums.final_values() } else { sums })
                .map(Change::Insert)
                .apply_changes()
        }),
        refusal("final_values_rewindowed", |p, mended| {
            let (sums, sessions) = (sum(script(p), minutes()), Window::sessions(mins(5)));
            if mended {
                sums.final_values().window_into(sessions)
            } else {
                sums.window_into(sessions).final_values()
            }
        }),
        refusal("global_default_trigger", |p, mended| {
            let finals = sum(script(p), early().retracting()).final_values();
            sum(
                finals,
                pick(
                    mended,
                    Window::global(),
                    Window::global().trigger(AtWatermark),
                ),
            )
        }),
        refusal("lateness_shrinks", |p, mended| {
            let patient = sum(
                script(p),
                minutes().trigger(Never).allowed_lateness(mins(9)),
            );
            let finals = sum(script(p), minutes())
                .flatten_with(patient)
                .final_values();
            sum(
                finals,
                Window::inherited()
                    .trigger(Never)
                    .allowed_lateness(mins(pick(mended, 0, 9))),
            )
        }),
        refusal("changes_out_of_order", |p, mended| {
            let changes = script(p).map(Change::Insert);
            (if mended {
                changes
            } else {
                changes.clone().flatten_with(changes)
            })
            .apply_changes()
        }),
        refusal("unused_output", |p, mended| {
            let (points, rejects) = p.read_with_rejects(FromIter::new([('a', 1)]));
            mended.then(|| rejects.discard());
            points
        }),
        refusal("duplicate_name", |p, mended| {
            script(p)
                .named("a")
                .map(|point| point)
                .named(pick(mended, "a", "b"))
        }),
        refusal("duplicate_output", |p, mended| {
            script(p).write(Jsonl::new(folder.path().join("a")));
            script(p).write(Csv::new(folder.path().join(pick(mended, "./a", "b"))));
            script(p)
        }),
        refusal("foreign_collection", |p, mended| {
            script(p).flatten_with(script(&pick(mended, Pipeline::new(), p.clone())))
        }),
        refusal("no_grouping", |p, mended| {
            let (sums, late) = script(p).with_too_late(|points| {
                sum(
                    if mended {
                        points
                    } else {
                        points.filter(|_| true)
                    },
                    minutes(),
                )
            });
            late.discard();
            sums
        }),
    ]);
    insta::assert_snapshot!(messages.replace(
        folder.path().canonicalize().unwrap().to_str().unwrap(),
        "FOLDER"
    ));
}

#[test]
fn all_are_reported_at_once_and_before_any_input_is_read() {
    let pipeline = Pipeline::new();
    let untouched = std::iter::from_fn(|| -> Option<(char, i64)> { panic!("the input was read") });
    sum(pipeline.create(untouched), minutes()).discard();
    sum(script(&pipeline), early()).discard();
    let error = pipeline.run(&RunOptions::default()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused("no_event_time"));
    assert_eq!(
        Vec::from_iter(error.others().iter().map(|other| other.kind())),
        [ErrorKind::Refused("missing_mode")]
    );
}

#[test]
fn of_state_joins_and_side_inputs() {
    let stateful = |points: Points| {
        points.stateful(|(), points, cx| {
            cx.emit((*cx.key(), points));
            Ok(())
        })
    };
    let retracting = |p: &Pipeline, mended| {
        let sums = sum(script(p), early().retracting());
        if mended { sums.final_values() } else { sums }
    };
    let beside = |main: Points, side: Points| main.map_with_side(side.as_map(), |point, _| point);
    let first = |(left, _): (i64, i64)| left;
    let find = |p: &Pipeline, pattern| script(p).find(pattern).map_values(|_| 0);
    let absent = || Pattern::begin("a", |_| true).not_followed_by("b", |_| true);
    let texts = String::from_iter([
        refusal("retractions_ignored", |p, mended| {
            stateful(retracting(p, mended)).outputs()
        }),
        refusal("retractions_ignored", |p, mended| {
            retracting(p, mended).map_async(Calls::at_once(1), |point| async move {
                Ok::<_, BoxError>(point)
            })
        }),
        refusal("retractions_ignored", |p, mended| {
            beside(retracting(p, mended), script(p))
        }),
        refusal("merging_state", |p, mended| {
            stateful(script(p).window_into(pick(mended, Window::sessions(mins(1)), minutes())))
                .outputs()
        }),
        refusal("missing_too_late", |p, mended| {
            let window = pick(
                mended,
                Window::inherited(),
                Window::inherited().too_late(TooLate::Drop),
            );
            stateful(estimated(p).window_into(window))
                .in_event_time_order()
                .outputs()
        }),
        refusal("no_event_time", |p, mended| {
            let points = p.create([('a', 1)]);
            let points = if mended {
                points.with_timestamps(|_| at("12:00"))
            } else {
                points
            };
            points
                .clone()
                .join(points)
                .between(mins(0), mins(1))
                .inner()
                .map_values(first)
        }),
        refusal("join_needs_retractions", |p, mended| {
            let points =
                script(p).window_into(pick(mended, early().accumulating(), early().retracting()));
            points
                .clone()
                .join(points)
                .by_window()
                .inner()
                .map_values(first)
        }),
        refusal("partial_input", |p, mended| {
            let sums = sum(
                script(p),
                pick(mended, early().accumulating(), early().retracting()),
            );
            sums.join(script(p)).tables().inner().map_values(first)
        }),
        refusal("partial_input", |p, mended| {
            let sums = sum(script(p), early().accumulating());
            if mended { sums.final_values() } else { sums }
                .join(script(p))
                .latest()
                .inner()
                .map_values(first)
        }),
        refusal("overlapping_windows", |p, mended| {
            let points = script(p).window_into(pick(
                mended,
                Window::sliding(mins(2), mins(1)),
                Window::global(),
            ));
            points.join(script(p)).as_of().inner().map_values(first)
        }),
        refusal("rewindow_global", |p, mended| {
            let points = script(p).window_into(pick(mended, Window::global(), minutes()));
            sum(
                points.windows_of(2).map_values(|pair| pair[0]),
                Window::fixed(hours(1)),
            )
        }),
        refusal("side_window", |p, mended| {
            let main = script(p).window_into(pick(mended, Window::global(), minutes()));
            beside(main, script(p).window_into(minutes()))
        }),
        refusal("side_panes", |p, mended| {
            beside(
                script(p).window_into(minutes()),
                sum(
                    script(p),
                    pick(mended, early().discarding(), early().retracting()),
                ),
            )
        }),
        refusal("invalid", |p, mended| {
            find(p, pick(mended, absent(), absent().within(mins(1))))
        }),
        refusal("invalid", |p, mended| {
            sum(
                script(p),
                Window::calendar_days(pick(mended, "New York", "america/new_york")),
            )
        }),
        refusal("invalid_parallelism", |p, mended| {
            sum(script(p), minutes()).parallelism(pick(mended, 0, 2))
        }),
        refusal("invalid_parallelism", |p, mended| {
            sum(script(p), minutes())
                .parallelism(2)
                .map(|point| point)
                .parallelism(pick(mended, 3, 2))
        }),
    ]);
    insta::assert_snapshot!(texts);
}
