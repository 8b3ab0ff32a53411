//! A random script, and the check of a transform's net result on it.
//!
//! Times are a few microseconds apart, so that ties are common and each boundary is hit from both
//! sides.

use std::collections::BTreeSet;
use std::fmt::{self, Debug, Display};
use std::ops::RangeInclusive;

use panewise::Element;
use panewise::prelude::*;
use panewise::testing::{Input, Script, ScriptStep};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde::{Deserialize, Serialize};

const INPUTS: [Input<Event>; 3] = [
    Input::named("first"),
    Input::named("second"),
    Input::named("third"),
];

/// The times that a script has. Some are before the epoch.
pub(crate) const TIMES: RangeInclusive<i64> = -8..=24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Event {
    pub(crate) time: i64,
    /// Its position in the script. So events sort by time, and then by arrival.
    pub(crate) id: usize,
    pub(crate) input: usize,
    pub(crate) key: u8,
    /// From 0 to 3.
    pub(crate) value: i64,
    pub(crate) is_retraction: bool,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Element(Event),
    Watermark(usize, i64),
    Clock(i64),
}

pub(crate) struct Case {
    pub(crate) seed: u64,
    pub(crate) rng: SmallRng,
    pub(crate) is_batch: bool,
    pub(crate) lateness: i64,
    inputs: usize,
    /// Whether the inputs are parts of one stream, with one watermark.
    is_one_stream: bool,
    steps: Vec<Step>,
    /// What the property has drawn, to show with a failure.
    choices: Vec<String>,
    pub(crate) traits: BTreeSet<&'static str>,
    pub(crate) answer_sizes: Vec<usize>,
}

pub(crate) fn micros(count: i64) -> Duration {
    Duration::from_micros(count.try_into().unwrap())
}

pub(crate) fn instant(micros: i64) -> Timestamp {
    Timestamp::from_micros(micros)
}

/// Puts each element's event time beside it.
pub(crate) fn timed<T: Element>(elements: PCollection<T>) -> PCollection<(T, i64)> {
    elements.map_with(|element, info| (element, info.time.as_micros()))
}

impl Case {
    pub(crate) fn new(seed: u64, is_batch: bool) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let lateness = rng.random_range(-1..=4).max(0);
        let (steps, choices, traits, answer_sizes) = Default::default();
        Self {
            seed,
            rng,
            is_batch,
            lateness,
            inputs: 0,
            is_one_stream: false,
            steps,
            choices,
            traits,
            answer_sizes,
        }
    }

    /// Makes the script. Its elements may be late, and for half of the seeds later than is allowed.
    pub(crate) fn generate(&mut self, inputs: usize) {
        let may_be_too_late = self.rng.random_bool(0.5);
        self.fill(inputs, may_be_too_late, inputs == 1);
    }

    /// The same, for a step that goes by the least watermark of its inputs. Where elements may be
    /// too late the inputs share a watermark, since what is too late otherwise depends on how far
    /// one input has got ahead of another.
    pub(crate) fn generate_for_merge(&mut self, inputs: usize) {
        let may_be_too_late = self.rng.random_bool(0.5);
        self.fill(inputs, may_be_too_late, may_be_too_late);
    }

    fn fill(&mut self, inputs: usize, may_be_too_late: bool, is_one_stream: bool) {
        let rng = &mut self.rng;
        let (length, keys) = (
            rng.random_range(14..=22) + 2 * inputs,
            rng.random_range(1..=2),
        );
        let (mut watermarks, mut clock, span) =
            (vec![*TIMES.start(); inputs], 0, rng.random_range(8..=24));
        for id in 0..length {
            let (input, now) = (
                rng.random_range(0..inputs),
                span * id as i64 / length as i64 - 3,
            );
            let watermark = &mut watermarks[if is_one_stream { 0 } else { input }];
            self.steps.push(match rng.random_range(0..10) {
                0 => {
                    clock += rng.random_range(1..=4);
                    Step::Clock(clock)
                }
                1..=3 => {
                    *watermark = (now + rng.random_range(-2..=2)).max(*watermark);
                    Step::Watermark(input, *watermark)
                }
                _ => {
                    let least = if may_be_too_late {
                        i64::MIN
                    } else {
                        *watermark - self.lateness
                    };
                    let time = least.max(now + rng.random_range(-5..=3));
                    let (key, value) = (rng.random_range(0..keys), rng.random_range(0..4));
                    Step::Element(Event {
                        time,
                        id,
                        input,
                        key,
                        value,
                        is_retraction: false,
                    })
                }
            });
        }
        (self.inputs, self.is_one_stream) = (inputs, is_one_stream);
    }

    /// Turns some events of an input into retractions of earlier ones, with the same key, value and
    /// time.
    pub(crate) fn retract_some(&mut self, input: usize) {
        let mut standing = Vec::new();
        for event in self.events(input) {
            if standing.len() > 1 && self.rng.random_bool(0.4) {
                let earlier = standing.remove(self.rng.random_range(0..standing.len()));
                self.steps[event.id] = Step::Element(Event {
                    id: event.id,
                    is_retraction: true,
                    ..earlier
                });
                self.note("a retraction", true);
            } else {
                standing.push(event);
            }
        }
    }

    pub(crate) fn rekey(&mut self, key: impl Fn(&Event) -> u8) {
        for event in self.all_events() {
            self.steps[event.id] = Step::Element(Event {
                key: key(&event),
                ..event
            });
        }
    }

    /// Moves every event time and watermark, by a function that keeps their order.
    pub(crate) fn stretch(&mut self, change: impl Fn(i64) -> i64) {
        for step in &mut self.steps {
            if let Step::Element(Event { time, .. }) | Step::Watermark(_, time) = step {
                *time = change(*time);
            }
        }
    }

    /// Draws a setting of the transform.
    pub(crate) fn draw<T: Debug>(
        &mut self,
        name: &str,
        draw: impl FnOnce(&mut SmallRng) -> T,
    ) -> T {
        let choice = draw(&mut self.rng);
        self.choices.push(format!("{name}: {choice:?}"));
        choice
    }

    /// A setting that takes each of its values in turn, so that a few seeds cover them all.
    pub(crate) fn rotate<T: Copy + Debug>(&mut self, name: &str, values: &[T]) -> T {
        let value = values[self.seed as usize % values.len()];
        self.draw(name, |_| value)
    }

    /// Records that the case has a trait which makes it worth testing.
    pub(crate) fn note(&mut self, name: &'static str, applies: bool) {
        self.traits.extend(applies.then_some(name));
    }

    /// The position after the last step.
    pub(crate) fn end(&self) -> usize {
        self.steps.len()
    }

    /// The events of all inputs, in order of arrival.
    pub(crate) fn all_events(&self) -> Vec<Event> {
        let event = |step: &Step| {
            if let Step::Element(event) = step {
                Some(*event)
            } else {
                None
            }
        };
        self.steps.iter().filter_map(event).collect()
    }

    pub(crate) fn events(&self, input: usize) -> Vec<Event> {
        self.all_events()
            .into_iter()
            .filter(|event| event.input == input)
            .collect()
    }

    /// An input's watermark just before a step. In a batch it does not move.
    pub(crate) fn watermark(&self, input: usize, step: usize) -> i64 {
        let marks = self.steps[..step].iter().filter_map(|step| match *step {
            Step::Watermark(of, time) if (of == input || self.is_one_stream) && !self.is_batch => {
                Some(time)
            }
            _ => None,
        });
        marks.max().unwrap_or(i64::MIN)
    }

    /// The least watermark of some inputs just before a step, less the lateness.
    pub(crate) fn horizon(&self, inputs: &[usize], step: usize) -> i64 {
        inputs
            .iter()
            .map(|&input| self.watermark(input, step))
            .min()
            .unwrap()
            .saturating_sub(self.lateness)
    }

    /// The clock just before a step. In a batch it does not move.
    pub(crate) fn clock(&self, step: usize) -> i64 {
        let clocks = self.steps[..step].iter().filter_map(|step| match *step {
            Step::Clock(time) if !self.is_batch => Some(time),
            _ => None,
        });
        clocks.max().unwrap_or(0)
    }

    /// The events that are no more than the lateness behind the watermark of all inputs, by time
    /// and then by arrival.
    pub(crate) fn timely_events(&mut self) -> Vec<Event> {
        let inputs = Vec::from_iter(0..self.inputs);
        let (mut timely, too_late): (Vec<Event>, Vec<Event>) = self
            .all_events()
            .iter()
            .partition(|event| event.time >= self.horizon(&inputs, event.id));
        let is_late = |event: &Event| event.time - self.lateness < self.horizon(&inputs, event.id);
        self.note("late", timely.iter().any(is_late));
        self.note("too late", !too_late.is_empty());
        timely.sort();
        timely
    }

    /// Windows with the case's lateness, which drop what is later.
    pub(crate) fn lenient(&self, window: Window) -> Window {
        window
            .allowed_lateness(micros(self.lateness))
            .too_late(TooLate::Drop)
    }

    /// Asserts the net result of a transform on every runner, and that crashes do not change it.
    pub(crate) fn check<const N: usize, U: Element + Debug + Ord>(
        &mut self,
        transform: impl Fn([PCollection<Event>; N]) -> PCollection<U>,
        expected: impl IntoIterator<Item = (Interval, U)>,
    ) {
        let expected = Vec::from_iter(expected);
        self.answer_sizes.push(expected.len());
        // A `Script` cannot be a batch.
        if self.is_one_stream || self.is_batch {
            let stream = TestStream::from_iter(self.steps.iter().map(|step| match *step {
                Step::Element(event) => ScriptStep::Element(event, instant(event.time)),
                Step::Watermark(_, time) => ScriptStep::Watermark(instant(time)),
                Step::Clock(time) => ScriptStep::Clock(instant(time)),
            }));
            let split = |all: PCollection<Event>| {
                std::array::from_fn(|input| all.clone().filter(move |event| event.input == input))
            };
            let stream = if self.is_batch {
                stream.bounded()
            } else {
                stream
            };
            self.compare(&stream, |all| transform(split(all)), expected);
        } else {
            let script = self
                .steps
                .iter()
                .fold(Script::new(), |script, step| match *step {
                    Step::Element(event) => {
                        script.element(INPUTS[event.input], event, instant(event.time))
                    }
                    Step::Watermark(input, time) => script.watermark(INPUTS[input], instant(time)),
                    Step::Clock(time) => script.clock(instant(time)),
                });
            self.compare(
                &script,
                |all| transform(std::array::from_fn(|input| all.get(INPUTS[input]))),
                expected,
            );
        }
    }

    fn compare<S: PanesOf, U: Element + Debug + Ord>(
        &self,
        script: &S,
        transform: impl Fn(S::Input) -> PCollection<U>,
        mut expected: Vec<(Interval, U)>,
    ) {
        let transcript = script.panes_of(&transform);
        let mut net = Vec::from_iter(transcript.net());
        net.sort();
        expected.sort();
        assert_eq!(
            net,
            Vec::from_iter(&expected),
            "the engine (left) differs from the oracle\n{transcript}"
        );
        // Crashes take most of the time, and a batch has no watermarks or clock to lose.
        if !self.is_batch || self.seed.is_multiple_of(5) {
            script.assert_survives_crashes(&transform);
        }
    }
}

impl Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "as a {}, lateness {}",
            if self.is_batch { "batch" } else { "stream" },
            self.lateness
        )?;
        self.choices
            .iter()
            .try_for_each(|choice| writeln!(f, "{choice}"))?;
        self.steps
            .iter()
            .try_for_each(|step| writeln!(f, "  {step:?}"))
    }
}
