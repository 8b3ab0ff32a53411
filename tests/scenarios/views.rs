//! Into and out of retracting collections.

use std::sync::mpsc;

use futures::executor::block_on;
use panewise::prelude::*;

use crate::support::{failure, output, setups};

type Points = PCollection<(char, i64)>;

fn visits() -> TestStream<(char, i64)> {
    TestStream::new()
        .element(('a', 1), at("12:00"))
        .element(('a', 2), at("12:00"))
        .element(('a', 4), at("12:08"))
        .element(('a', 8), at("12:04"))
        .watermark(at("12:30"))
}

fn running(window: Window, mode: Mode) -> Window {
    window
        .trigger(AtCount(1).repeat())
        .on_time_pane(Emit::IfNonempty)
        .allowed_lateness(mins(10))
        .mode(mode)
}

#[test]
fn upserts_replace_a_row_in_one_step_and_delete_those_that_merge_away() {
    let transcript = visits().panes_of(|points| {
        let sessions = points
            .window_into(running(Window::sessions(mins(5)), Mode::Retracting))
            .sum_per_key();
        sessions.upserts().map(|row| {
            (
                row.key,
                (if row.delete { "delete" } else { "upsert" }, row.value),
            )
        })
    });
    insta::assert_snapshot!(transcript);
}

#[test]
fn accumulating_panes_of_fixed_windows_are_the_same_upserts() {
    let upserts = |mode| {
        output(|pipeline| {
            let sums = pipeline
                .read(visits())
                .window_into(running(Window::fixed(mins(5)), mode))
                .sum_per_key();
            sums.map_values(|sum| -sum)
                .upserts()
                .map(|row| (row.window.start, row.value, row.delete))
        })
    };
    let expected = [
        (at("12:00"), -11, false),
        (at("12:00"), -3, false),
        (at("12:00"), -1, false),
        (at("12:05"), -4, false),
    ];
    assert_eq!(
        [upserts(Mode::Accumulating), upserts(Mode::Retracting)],
        [expected; 2]
    );
}

#[test]
fn final_values_come_once_at_expiry_in_every_mode() {
    for mode in [Mode::Discarding, Mode::Accumulating, Mode::Retracting] {
        let finals = |points: Points| {
            points
                .window_into(running(Window::sessions(mins(5)), mode))
                .sum_per_key()
                .final_values()
        };
        let transcript = visits().panes_of(finals).to_string();
        assert_eq!(
            Vec::from_iter(transcript.lines().skip(1)),
            ["watermark 12:30  a    [12:00, 12:13)  #0 on time, last  + 15"]
        );
    }
}

#[test]
fn final_values_have_the_same_time_in_a_batch_and_a_stream() {
    let [stream, batch] = [visits(), visits().bounded()].map(|script| {
        output(|pipeline| {
            let window =
                running(Window::fixed(hours(1)), Mode::Retracting).pane_time(PaneTime::Earliest);
            let finals = pipeline
                .read(script.clone())
                .window_into(window)
                .sum_per_key()
                .final_values();
            finals
                .window_into(Window::fixed(mins(10)))
                .sum_per_key()
                .map_with(|(_, sum), info| (info.window.start, sum))
        })
    });
    assert_eq!([stream, batch], [[(at("12:50"), 15)]; 2]);
}

#[test]
fn a_bounded_log_of_changes_is_read_in_order_at_any_parallelism() {
    let counts = output(|pipeline| {
        let changes = pipeline.create(
            (0..50).flat_map(|n| [Change::Insert(n), Change::Retract(n), Change::Insert(n % 2)]),
        );
        changes.reshuffle().apply_changes().count_per_element()
    });
    assert_eq!(counts, [(0, 25), (1, 25)]);
}

#[test]
fn a_users_retraction_that_comes_too_late_is_never_dropped() {
    let script = TestStream::new()
        .element(Change::Insert(3), at("12:00"))
        .watermark(at("13:00"))
        .element(Change::Retract(3), at("12:00"));
    let windowed = |pipeline: &Pipeline| {
        pipeline
            .read(script.clone())
            .apply_changes()
            .window_into(Window::fixed(mins(1)).too_late(TooLate::Drop))
    };
    assert!(
        failure(|pipeline| windowed(pipeline).sum_globally().discard())
            .contains("a retraction, which is never dropped,")
    );

    let kept = output(|pipeline| {
        let (sums, too_late) = windowed(pipeline).with_too_late(PCollection::sum_globally);
        sums.discard();
        too_late.map(|missed| (missed.value, missed.retraction))
    });
    assert_eq!(kept, [(3, true)]);

    // A join of tables ignores windows, so it applies the retraction however late that comes.
    let joined = script.panes_of(|changes| {
        let table = changes
            .apply_changes()
            .window_into(Window::fixed(mins(1)).too_late(TooLate::Drop))
            .key_by(|_| 'k');
        table.clone().join(table).tables().inner()
    });
    joined.assert_net([]);
}

#[test]
fn a_table_keeps_the_latest_value_by_event_time_and_then_by_arrival() {
    let stock = TestStream::new()
        .element(('a', Some(5)), at("12:00"))
        .element(('a', Some(6)), at("12:00"))
        .element(('b', Some(1)), at("12:05"))
        .element(('b', Some(9)), at("12:01"))
        .element(('a', None), at("12:09"));
    let table = |stock: PCollection<(char, Option<u8>)>| {
        stock.latest_per_key().filter(|(_, count)| count.is_some())
    };
    insta::assert_snapshot!(stock.panes_of(table));
    stock.bounded().panes_of(table).assert_net([('b', Some(1))]);

    assert_eq!(
        output(|pipeline| pipeline
            .create((0..99).map(|n| (n % 2, n)))
            .latest_per_key()),
        [(0, 98), (1, 97)]
    );

    let changes = [
        Change::Insert('a'),
        Change::Insert('b'),
        Change::Retract('a'),
        Change::Insert('c'),
    ];
    assert_eq!(
        output(|pipeline| pipeline
            .create(changes)
            .apply_changes()
            .key_by(|_| 0)
            .latest_per_key()
            .final_values()),
        [(0, 'c')]
    );
}

#[test]
fn a_view_can_be_queried_while_the_job_runs_and_never_shows_half_an_update() {
    for options in setups() {
        let (pipeline, (moves, received)) = (Pipeline::new(), mpsc::channel());
        let [even, odd] = pipeline
            .read(LiveIter::new(received))
            .latest_per_key()
            .partition(|&(_, place): &(char, usize)| place % 2);
        let view = even.flatten_with(odd).view();
        let job = pipeline.spawn(&options).unwrap();

        moves.send(('a', 0)).unwrap();
        assert!(block_on(view.until(|view| view.latest(&'a') == Some(0))));
        (1..=300).for_each(|place| moves.send(('a', place)).unwrap());
        assert!(block_on(view.until(|view| {
            let rows = view.get(&'a');
            assert_eq!(rows.len(), 1);
            rows[0].1 == 300
        })));

        drop(moves);
        assert!(!block_on(view.until(|view| view.latest(&'b').is_some())));
        job.wait().unwrap();
        assert_eq!(view.snapshot(), [('a', Interval::GLOBAL, 300)]);
    }
}

#[test]
fn a_view_forgets_old_windows_when_told_to() {
    let pipeline = Pipeline::new();
    let view = pipeline
        .read(visits())
        .window_into(running(Window::fixed(mins(5)), Mode::Retracting))
        .sum_per_key()
        .view();
    pipeline.run(&RunOptions::default()).unwrap();
    assert_eq!(
        Vec::from_iter(view.get(&'a').into_iter().map(|(_, sum)| sum)),
        [11, 4]
    );
    view.forget_until(at("12:05"));
    assert_eq!(
        view.get(&'a'),
        [(Interval::new(at("12:05"), at("12:10")), 4)]
    );
}
