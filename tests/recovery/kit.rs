//! The test kit's crashes.

use panewise::prelude::*;
use panewise::testing::{Input, Script};
use serde::{Deserialize, Serialize};

use crate::support::points;

fn eager() -> Window {
    Window::sessions(mins(3))
        .trigger(AtWatermark.early(AtPeriod(mins(1))).late(AtCount(1)))
        .allowed_lateness(mins(9))
        .too_late(TooLate::Drop)
        .retracting()
}

fn script() -> TestStream<(char, i64)> {
    points()
        .advance_clock(mins(1))
        .element(('a', 32), at("12:02:30"))
        .element(('a', 64), at("12:04"))
        .watermark(at("13:00"))
        .element(('b', 1), at("12:00"))
}

#[test]
fn sound_transforms_survive_a_crash_at_every_step() {
    script().assert_survives_crashes(|points| points.window_into(eager()).sum_per_key());
    script().assert_survives_crashes(|points| {
        points
            .window_into(eager())
            .sum_per_key()
            .values()
            .window_into(Window::global())
            .count_per_element()
    });
    script().assert_survives_crashes(|points| points.latest_per_key().upserts());
    script()
        .bounded()
        .assert_survives_crashes(|points| points.values().sum_globally());

    let (shop, web) = (Input::named("shop"), Input::named("web"));
    let two = Script::new()
        .element(shop, 3, at("12:01"))
        .watermark(shop, at("12:05"))
        .element(web, 4, at("12:02"))
        .watermark(web, at("12:05"));
    two.assert_survives_crashes(|inputs| {
        inputs
            .get(shop)
            .flatten_with(inputs.get(web))
            .window_into(Window::fixed(mins(5)))
            .sum_globally()
    });
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Forgetful {
    sum: i64,
    #[serde(skip)]
    count: i64,
}

struct Average;

impl CombineFn<i64> for Average {
    type Accumulator = Forgetful;
    type Output = (i64, i64);

    fn empty(&self) -> Forgetful {
        Forgetful::default()
    }

    fn add(&self, total: &mut Forgetful, &sum: &i64) {
        self.merge(total, Forgetful { sum, count: 1 });
    }

    fn merge(&self, total: &mut Forgetful, other: Forgetful) {
        (total.sum, total.count) = (total.sum + other.sum, total.count + other.count);
    }

    fn result(&self, total: &Forgetful) -> Result<(i64, i64), BoxError> {
        Ok((total.sum, total.count))
    }

    fn is_exact(&self) -> bool {
        false
    }
}

#[derive(Clone)]
struct Numbering(u32);

impl DoFn for Numbering {
    type Input = (char, i64);
    type Output = Emitter<u32>;

    fn process(
        &mut self,
        _: (char, i64),
        _: ElementInfo,
        output: &mut Emitter<u32>,
    ) -> Result<(), BoxError> {
        self.0 += 1;
        output.emit(self.0);
        Ok(())
    }
}

#[test]
fn state_that_no_checkpoint_holds_is_found() {
    let error = points()
        .try_survive_crashes(|points| {
            points
                .window_into(Window::fixed(mins(5)))
                .combine_per_key(Average)
        })
        .unwrap_err();
    insta::assert_snapshot!(error);
    // Each of the five elements is the first that its process sees.
    let error = points()
        .try_survive_crashes(|points| points.par_do(Numbering(0)))
        .unwrap_err()
        .to_string();
    assert_eq!(
        error
            .lines()
            .filter(|line| line.starts_with('+') && line.ends_with("+ 1"))
            .count(),
        4,
        "{error}"
    );
}
