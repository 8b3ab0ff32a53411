//! The test kit itself.

use std::panic::{AssertUnwindSafe, catch_unwind};

use panewise::prelude::*;
use panewise::testing::{Input, Script, assert_survives_late_data, find_late_data_failure};

type Scores = PCollection<(String, i64)>;

fn score(team: &str, points: i64) -> (String, i64) {
    (team.into(), points)
}

fn early_on_time_and_late() -> TestStream<(String, i64)> {
    TestStream::new()
        .element(score("red", 3), at("12:00:30"))
        .advance_clock(mins(1))
        .element(score("red", 5), at("12:01"))
        .element(score("red", 1), at("12:01:20"))
        .watermark(at("12:02"))
        .element(score("red", 2), at("12:01:10"))
}

fn totals(mode: Mode) -> impl Fn(Scores) -> Scores {
    let trigger = AtWatermark.early(AtPeriod(mins(1))).late(AtCount(1));
    let window = Window::fixed(mins(2))
        .trigger(trigger)
        .allowed_lateness(hours(1))
        .too_late(TooLate::Drop)
        .mode(mode);
    move |scores| scores.window_into(window.clone()).sum_per_key()
}

#[test]
fn discarding_gives_3_6_2() {
    insta::assert_snapshot!(early_on_time_and_late().panes_of(totals(Mode::Discarding)), @r"
    cause              key  window          pane        value
    clock 00:01        red  [12:00, 12:02)  #0 early    + 3
    watermark 12:02    red  [12:00, 12:02)  #1 on time  + 6
    red 2 at 12:01:10  red  [12:00, 12:02)  #2 late     + 2
    ");
}

#[test]
fn accumulating_gives_3_9_11() {
    insta::assert_snapshot!(early_on_time_and_late().panes_of(totals(Mode::Accumulating)), @r"
    cause              key  window          pane        value
    clock 00:01        red  [12:00, 12:02)  #0 early    + 3
    watermark 12:02    red  [12:00, 12:02)  #1 on time  + 9
    red 2 at 12:01:10  red  [12:00, 12:02)  #2 late     + 11
    ");
}

#[test]
fn retracting_takes_back_3_and_9() {
    insta::assert_snapshot!(early_on_time_and_late().panes_of(totals(Mode::Retracting)), @r"
    cause              key  window          pane        value
    clock 00:01        red  [12:00, 12:02)  #0 early    + 3
    watermark 12:02    red  [12:00, 12:02)  #0 early    - 3
                       red  [12:00, 12:02)  #1 on time  + 9
    red 2 at 12:01:10  red  [12:00, 12:02)  #1 on time  - 9
                       red  [12:00, 12:02)  #2 late     + 11
    ");
}

#[test]
fn assertions_hold_in_every_mode_and_explain_a_failure() {
    for mode in [Mode::Discarding, Mode::Accumulating, Mode::Retracting] {
        let transcript = early_on_time_and_late().panes_of(totals(mode));
        transcript
            .assert_net([score("red", 11)])
            .assert_timing(Timing::Early, [score("red", 3)])
            .assert_window(at("12:02")..at("12:04"), []);
    }
    let transcript = early_on_time_and_late().panes_of(totals(Mode::Discarding));
    let expected = [3, 6, 6].map(|points| score("red", points));
    let failure = catch_unwind(AssertUnwindSafe(|| {
        _ = transcript.assert_window(at("12:00")..at("12:02"), expected)
    }));
    let message = failure.unwrap_err().downcast::<String>().unwrap();
    insta::assert_snapshot!(message);
}

#[test]
fn several_inputs_keep_their_order_and_too_late_elements_their_place() {
    let (shop, web) = (Input::named("shop"), Input::named("web"));
    let script = Script::new()
        .element(shop, score("red", 3), at("2013-01-01 12:00"))
        .watermark(shop, at("2013-01-01 14:00"))
        .element(web, ("blue", 1.5), at("2013-01-01 12:01"))
        .advance_clock(mins(1))
        .watermark(web, at("2013-01-01 12:02"))
        .element(web, ("red", 2.0), at("2013-01-01 12:01"))
        .watermark(web, at("2013-01-01 14:00"))
        .element(web, ("red", 9.0), at("2013-01-01 12:01"));
    let transcript = script.panes_of(|inputs| {
        let web = inputs
            .get(web)
            .map(|(team, points): (&str, f64)| score(team, points as i64));
        inputs
            .get(shop)
            .flatten_with(web)
            .apply(totals(Mode::Accumulating))
    });
    assert_eq!(transcript.too_late(), 1);
    insta::assert_snapshot!(transcript);
}

#[test]
fn runners_that_disagree_are_shown_side_by_side() {
    let on_a_pool = || std::thread::current().name() != Some("panewise-runner");
    let error = early_on_time_and_late().try_panes_of(|scores| {
        scores
            .apply(totals(Mode::Discarding))
            .map_values(move |points| {
                if points == 6 && on_a_pool() {
                    7
                } else {
                    points
                }
            })
    });
    insta::assert_snapshot!(error.unwrap_err());
}

fn sample() -> Vec<((String, i64), Timestamp)> {
    Vec::from_iter((0..12).map(|n| {
        (
            score(["red", "blue"][n as usize % 2], n as i64),
            at("12:00") + secs(50 * n),
        )
    }))
}

#[test]
fn enough_lateness_survives_late_data_through_two_groupings() {
    assert_survives_late_data(sample(), mins(10), |scores| {
        let sessions = Window::sessions(mins(2))
            .trigger(AtWatermark.early(AtPeriod(mins(1))).late(AtCount(1)));
        let totals = scores
            .window_into(sessions.allowed_lateness(mins(10)).retracting())
            .sum_per_key();
        totals.window_into(Window::global()).group_by_key()
    });
}

#[test]
fn too_little_lateness_shrinks_to_a_script_that_can_be_pasted() {
    let hasty = |scores: Scores| {
        scores
            .window_into(
                Window::fixed(mins(2))
                    .allowed_lateness(mins(1))
                    .too_late(TooLate::Drop)
                    .accumulating(),
            )
            .sum_per_key()
    };
    let found = find_late_data_failure(sample(), mins(10), hasty)
        .unwrap()
        .unwrap();
    assert_eq!(
        (
            found.script.steps().len(),
            found.script.panes_of(hasty).too_late()
        ),
        (2, 1)
    );
    insta::assert_snapshot!(found);
}

#[test]
fn a_result_that_depends_on_the_order_of_arrival_is_found() {
    let first = |scores: Scores| {
        scores
            .window_into(Window::fixed(hours(1)))
            .group_by_key()
            .map_values(|group| group.into_iter().next())
    };
    let found = find_late_data_failure(sample(), Duration::ZERO, first)
        .unwrap()
        .unwrap();
    assert_eq!(found.script.steps().len(), 2);
}

#[test]
fn a_picture_keeps_users_text_as_text() {
    let script = TestStream::new().element(score("<script>&", 1), at("12:00"));
    let svg = script.panes_of(totals(Mode::Retracting)).to_svg();
    assert!(svg.contains("&lt;script&gt;&amp;") && !svg.contains("<script"));
    assert!(
        TestStream::new()
            .panes_of(totals(Mode::Retracting))
            .to_svg()
            .ends_with("</svg>\n")
    );
}

#[test]
fn the_search_keeps_a_log_of_changes_in_order_and_refuses_one_as_a_result() {
    let changes = [Change::Insert(1), Change::Insert(2), Change::Retract(2)]
        .map(|change| (change, at("12:00")));
    assert_survives_late_data(changes, mins(1), |changes| {
        changes
            .apply_changes()
            .window_into(Window::fixed(mins(5)).allowed_lateness(mins(1)))
            .sum_globally()
    });
    let error = find_late_data_failure(sample(), mins(1), |scores| {
        scores.apply(totals(Mode::Retracting)).upserts()
    })
    .unwrap_err();
    assert!(error.to_string().contains("has no net result"), "{error}");

    let drops_late_data = Window::fixed(mins(2))
        .trigger(AtWatermark)
        .allowed_lateness(mins(9))
        .accumulating();
    let error = find_late_data_failure(sample(), mins(1), |scores| {
        scores.window_into(drops_late_data.clone()).sum_per_key()
    });
    assert_eq!(
        error.unwrap_err().kind(),
        panewise::ErrorKind::Refused("trigger_finishes")
    );
}
