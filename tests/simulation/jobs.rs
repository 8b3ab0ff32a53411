//! The jobs that are simulated: between them they have every kind of state and every way to commit.

use panewise::prelude::*;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

/// A pane's window, key, value, timing, index and sign.
pub(crate) type Row = (Interval, u8, i64, Timing, u64, bool);
type Script = TestStream<(u8, i64)>;

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    /// Merging windows, clock triggers, standing panes and drops.
    Sessions,
    /// Pre-combining and slices, with late elements beside them.
    Sliding,
    /// Composite triggers in discarding mode, and pane times that hold the watermark.
    Counting,
    /// A pane that is owed even without elements, from a bounded input that is spread over the
    /// workers.
    Batch,
    /// Retractions into combiners with and without an inverse, which empty windows.
    Chain,
    /// Two sources, of which one ends early, and a path that skips a grouping.
    Diamond,
    /// State, a bag, timers of both kinds and a time to live, by arrival or in order.
    Stateful,
    /// Two sources in a join by time, whose rows are then joined again whatever their event times
    /// (`tables`).
    Joins,
    /// A side input in windows, for which elements wait.
    Side,
}

pub(crate) struct Job {
    shape: Shape,
    scripts: [Script; 2],
    guarantee: Guarantee,
    rules: u32,
    has_single_file: bool,
}

/// `disorder` is how many seconds an element may be behind the watermark.
fn script(random: &mut SmallRng, steps: usize, disorder: i64) -> Script {
    let (mut script, mut watermark, keys) =
        (TestStream::new(), 0, *[2, 6, 40].choose(random).unwrap());
    for _ in 0..random.random_range(0..steps) {
        script = match random.random_range(0..10) {
            0 => script.advance_clock(secs(random.random_range(1..8))),
            1 | 2 => {
                watermark += random.random_range(1..9);
                script.watermark(Timestamp::from_secs(watermark))
            }
            _ => {
                let time = Timestamp::from_secs(watermark + random.random_range(-disorder..30));
                script.element(
                    (random.random_range(0..keys), random.random_range(1..100)),
                    time,
                )
            }
        };
    }
    script
}

impl Job {
    pub(crate) fn generate(seed: u64) -> Self {
        use Shape::*;
        let random = &mut SmallRng::seed_from_u64(!seed);
        let shape = *[
            Sessions, Sliding, Counting, Batch, Chain, Diamond, Stateful, Joins, Side,
        ]
        .choose(random)
        .unwrap();
        let has_fixed_panes = !matches!(shape, Chain | Diamond | Joins | Side);
        let disorder = if has_fixed_panes { 40 } else { 15 };
        let guarantee = match random.random_range(0..6) {
            0 if has_fixed_panes => Guarantee::AtLeastOnce,
            1 if has_fixed_panes => Guarantee::AtMostOnce,
            _ => Guarantee::ExactlyOnce,
        };
        let scripts = [script(random, 90, disorder), script(random, 25, disorder)];
        Self {
            shape,
            scripts,
            guarantee,
            rules: random.random(),
            has_single_file: random.random_ratio(1, 3),
        }
    }

    pub(crate) fn has_fixed_panes(&self) -> bool {
        !matches!(
            self.shape,
            Shape::Chain | Shape::Diamond | Shape::Joins | Shape::Side
        )
    }

    pub(crate) fn rows(&self, pipeline: &Pipeline) -> PCollection<Row> {
        let [first, second] = self.scripts.clone();
        let late = |window: Window| window.allowed_lateness(secs(20)).too_late(TooLate::Drop);
        let eager = AtWatermark.early(AtPeriod(secs(5))).late(AtCount(1));
        let results = match self.shape {
            Shape::Sessions => pipeline
                .read(first)
                .window_into(late(Window::sessions(secs(7))).trigger(eager).retracting())
                .sum_per_key(),
            Shape::Sliding => pipeline
                .read(first)
                .window_into(late(Window::sliding(secs(12), secs(4))).accumulating())
                .sum_per_key(),
            Shape::Counting => {
                let trigger = AtCount(2)
                    .or(AfterDelay(secs(6)))
                    .then(AtCount(3).and(AfterDelay(secs(2))).repeat());
                let window = late(Window::fixed(secs(15)))
                    .trigger(trigger)
                    .pane_time(PaneTime::Earliest)
                    .discarding();
                pipeline
                    .read(first)
                    .window_into(window)
                    .group_by_key()
                    .map_values(|group| group.into_iter().sum())
            }
            Shape::Batch => pipeline
                .read(first.bounded())
                .values()
                .filter(|&value| value > 90)
                .sum_globally()
                .map(|sum| (0, sum)),
            Shape::Chain => {
                let sessions = pipeline
                    .read(first)
                    .window_into(late(Window::sessions(secs(7))).trigger(eager).retracting())
                    .sum_per_key();
                let running = Window::global().trigger(AtCount(1).repeat());
                let by_size = sessions
                    .map(|(_, sum)| ((sum % 23) as u8, sum))
                    .window_into(running)
                    .sum_per_key();
                by_size
                    .map(|(size, sum)| (size % 3, sum))
                    .max_per_key()
                    .map_values(Option::unwrap)
            }
            Shape::Diamond => {
                let window = late(Window::fixed(secs(10)))
                    .trigger(AtWatermark.late(AtCount(1)))
                    .retracting();
                let (first, second) = (
                    pipeline.read(first).window_into(window.clone()),
                    pipeline.read(second).window_into(window.clone()),
                );
                let sums = first.clone().sum_per_key().map(|(key, sum)| (key % 2, sum));
                pipeline
                    .flatten([sums, first, second])
                    .window_into(window)
                    .sum_per_key()
            }
            Shape::Stateful => {
                const WAITING: Bag<i64> = Bag::named("waiting");
                let values = pipeline.read(first).window_into(late(Window::global()));
                let sums = values.stateful(|sum: &mut i64, value, cx| {
                    *sum += value;
                    WAITING.push(cx, &value)?;
                    cx.set_clock_timer("clock", cx.clock() + secs(9))?;
                    cx.set_timer("event", cx.time() + secs(4))
                });
                let sums = sums.time_to_live(secs(6)).on_timer(|sum, _, cx| {
                    let oldest = WAITING.pop(cx)?.unwrap_or(0);
                    cx.emit((*cx.key(), *sum * 100 + oldest));
                    Ok(())
                });
                if self.rules % 13 < 6 {
                    sums.in_event_time_order()
                } else {
                    sums
                }
                .outputs()
            }
            Shape::Joins => {
                let [first, second] = [first, second]
                    .map(|script| pipeline.read(script).window_into(late(Window::global())));
                let sum = |(left, right): (Option<i64>, Option<i64>)| {
                    left.unwrap_or(0) * 100 + right.unwrap_or(0)
                };
                let pairs = first
                    .join(second.clone())
                    .within(secs(3), secs(9))
                    .full_outer()
                    .map_values(sum);
                pairs
                    .filter(|(_, sum)| sum % 4 == 0)
                    .join(second.filter(|(_, value)| value % 3 == 0))
                    .tables()
                    .full_outer()
                    .map_values(sum)
            }
            Shape::Side => {
                let window = Window::fixed(secs(10));
                // In order, it has no late elements, which would change it under its readers.
                let all = pipeline.read(second).window_into(late(Window::global()));
                let all = all
                    .stateful(|(), value, cx| {
                        cx.emit(value);
                        Ok(())
                    })
                    .in_event_time_order()
                    .outputs();
                let all = all.window_into(window.clone()).as_list();
                pipeline
                    .read(first)
                    .window_into(late(window))
                    .map_with_side(all, |(key, value), all| {
                        (key, value * 10_000 + all.iter().sum::<i64>())
                    })
            }
        };
        results.with_panes().map(|pane| {
            (
                pane.window,
                pane.value.0,
                pane.value.1,
                pane.timing,
                pane.index,
                pane.retraction,
            )
        })
    }

    pub(crate) fn build(&self, pipeline: &Pipeline) {
        let (rows, mut parts) = (self.rows(pipeline), Jsonl::new("folder").parts());
        if self.rules.is_multiple_of(3) {
            parts = parts.by_window();
        }
        if self.rules % 5 < 2 {
            parts = parts.max_bytes(600);
        }
        if self.rules % 7 < 2 {
            parts = parts.max_age(millis(150));
        }
        if self.rules.is_multiple_of(11) {
            parts = parts.gzip();
        }
        if self.has_single_file {
            rows.clone().write(Jsonl::new("single.jsonl"));
        }
        rows.write(parts).guarantee(self.guarantee);
    }

    pub(crate) fn outputs(&self) -> impl Iterator<Item = (&'static str, Guarantee)> {
        [("folder/", self.guarantee)].into_iter().chain(
            self.has_single_file
                .then_some(("single.jsonl", Guarantee::ExactlyOnce)),
        )
    }
}
