//! Runs a recipe on Panewise, and nets out the panes of its last grouping as a consumer would.

use panewise::prelude::*;
use panewise::sink::{Collected, Recorded};
use panewise::window::{Fixed, Sliding};

use crate::oracle::reduce;
use crate::recipe::{
    Aggregate, Each, Event, GroupKey, Pair, Recipe, Results, Settings, Step, Windows, spread,
};

type Output = (GroupKey, Vec<i64>);
type Probes = Option<Vec<Collected<Recorded<Pair>>>>;

pub(crate) struct Outcome {
    pub(crate) panes: Vec<Pane<Output>>,
    pub(crate) retractions_flowed: bool,
}

pub(crate) fn micros(count: i64) -> Duration {
    Duration::from_micros(count.try_into().unwrap())
}

pub(crate) fn run(recipe: &Recipe, options: &RunOptions) -> panewise::Result<Outcome> {
    let script = recipe
        .script
        .iter()
        .fold(TestStream::new(), |script, event| match *event {
            Event::Element(pair, time) => script.element(pair, Timestamp::from_micros(time)),
            Event::Watermark(time) => script.watermark(Timestamp::from_micros(time)),
            Event::Clock(time) => script.clock(Timestamp::from_micros(time)),
        });
    // A probe is a further reader, which changes how the graph is planned, so only one runner has
    // them.
    let mut probes = (options.runner.as_deref() == Some("direct")).then(Vec::new);
    let pipeline = Pipeline::new();
    let panes = group(
        build(pipeline.read(script), &recipe.steps, &mut probes),
        recipe.last,
    )
    .record();
    pipeline.run(options)?;
    Ok(Outcome {
        panes: panes.take().into_iter().map(|record| record.pane).collect(),
        retractions_flowed: probes
            .iter()
            .flatten()
            .flat_map(Collected::take)
            .any(|r| r.pane.retraction),
    })
}

fn build(input: PCollection<Pair>, steps: &[Step], probes: &mut Probes) -> PCollection<Pair> {
    steps.iter().fold(input, |pairs, step| match *step {
        Step::Window(ref settings) => pairs.window_into(window(settings)),
        Step::Group(aggregate) => group(pairs, aggregate).flat_map(spread),
        Step::Each(each @ (Each::Rekey(_) | Each::KeyByValue(_))) => {
            pairs.map(move |p| each.apply(p)[0])
        }
        Step::Each(each @ Each::DropMultiplesOf(_)) => {
            pairs.filter(move |&p| !each.apply(p).is_empty())
        }
        Step::Each(each @ Each::Expand(_)) => pairs.flat_map(move |p| each.apply(p)),
        Step::Reshuffle => pairs.reshuffle(),
        Step::FinalValues => pairs.final_values(),
        Step::Fork([ref left, ref right]) => {
            build(pairs.clone(), left, probes).flatten_with(build(pairs, right, probes))
        }
        Step::Probe => {
            probes
                .iter_mut()
                .for_each(|probes| probes.push(pairs.clone().record()));
            pairs
        }
    })
}

fn window(settings: &Settings) -> Window {
    let window = match settings.windows {
        None => Window::inherited(),
        Some(Windows::Global) => Window::global(),
        Some(Windows::Fixed { size, offset }) => Window::new(Fixed {
            size: micros(size),
            offset: micros(offset),
        }),
        Some(Windows::Sliding {
            size,
            period,
            offset,
        }) => Window::new(Sliding {
            size: micros(size),
            period: micros(period),
            offset: micros(offset),
        }),
        Some(Windows::Sessions { gap }) => Window::sessions(micros(gap)),
    };
    let window = settings
        .trigger
        .clone()
        .into_iter()
        .fold(window, Window::trigger);
    let window = settings.mode.into_iter().fold(window, Window::mode);
    let window = settings
        .lateness
        .map(micros)
        .into_iter()
        .fold(window, Window::allowed_lateness);
    let window = settings
        .pane_time
        .into_iter()
        .fold(window, Window::pane_time);
    let window = settings
        .on_time
        .into_iter()
        .fold(window, Window::on_time_pane);
    settings
        .closing
        .into_iter()
        .fold(window, Window::closing_pane)
}

fn group(pairs: PCollection<Pair>, aggregate: Aggregate) -> PCollection<Output> {
    let lists = match aggregate {
        Aggregate::Sum => pairs.sum_per_key().map_values(|sum| vec![sum]),
        Aggregate::Count => pairs.count_per_key().map_values(|count| vec![count as i64]),
        Aggregate::Max => pairs.max_per_key().map_values(Vec::from_iter),
        Aggregate::Top(count) => pairs.top_per_key(count),
        Aggregate::GroupByKey => pairs.group_by_key().map_values(Group::into_vec),
        Aggregate::Distinct => {
            return pairs
                .distinct()
                .map(|(key, value)| ((key, Some(value)), vec![value]));
        }
    };
    lists.map(|(key, mut values)| {
        values.sort();
        ((key, None), values)
    })
}

/// What the panes come to. If windows `merge`, a pane also succeeds those of the windows that it
/// covers.
pub(crate) fn net(
    panes: Vec<Pane<Output>>,
    recipe: &Recipe,
    merge: bool,
) -> Result<Results, String> {
    let mut standing = Vec::<Pane<Output>>::new();
    for mut pane in panes {
        if pane.retraction {
            let original = Pane {
                retraction: false,
                ..pane
            };
            let position = standing.iter().position(|other| *other == original);
            standing.swap_remove(
                position.ok_or_else(|| format!("{original:?} is retracted, but not standing"))?,
            );
            continue;
        }
        let (key, window) = (pane.value.0, pane.window);
        let covered = |other: Interval| window.start <= other.start && other.end <= window.end;
        let succeeded = |other: &mut Pane<Output>| {
            other.value.0 == key && (other.window == window || merge && covered(other.window))
        };
        for earlier in standing.extract_if(.., succeeded) {
            match recipe.last_mode {
                Mode::Retracting => {
                    return Err(format!("{pane:?} comes while {earlier:?} is standing"));
                }
                Mode::Accumulating => {}
                Mode::Discarding => {
                    let combine = if recipe.last == Aggregate::Count {
                        Aggregate::Sum
                    } else {
                        recipe.last
                    };
                    pane.value.1 = reduce(combine, [pane.value.1, earlier.value.1].concat());
                }
            }
        }
        standing.push(pane);
    }
    let mut results = Vec::from_iter(standing.into_iter().map(
        |Pane {
             value: (key, values),
             window,
             ..
         }| {
            (
                key,
                (window.start.as_micros(), window.end.as_micros()),
                values,
            )
        },
    ));
    results.sort();
    Ok(results)
}
