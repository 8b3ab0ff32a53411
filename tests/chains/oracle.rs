//! What a recipe should give, computed over the whole input at once. It uses nothing of Panewise,
//! and knows no watermarks, triggers, modes or retractions.

use std::collections::BTreeMap;

use crate::recipe::{
    Aggregate, Event, GroupKey, Pair, Recipe, Results, Span, Step, Windows, spread,
};

const ALL_TIME: Span = (i64::MIN, i64::MAX);

#[derive(Clone)]
struct Table {
    /// Each element with its time and window.
    rows: Vec<(Pair, i64, Span)>,
    /// Whether the windows are sessions that no grouping has merged yet.
    merges: bool,
}

pub(crate) struct Expected {
    pub(crate) results: Results,
    /// Whether the last grouping merges windows.
    pub(crate) merged: bool,
}

pub(crate) fn evaluate(recipe: &Recipe) -> Expected {
    let rows = recipe.script.iter().filter_map(|event| match *event {
        Event::Element(pair, time) => Some((pair, time, ALL_TIME)),
        _ => None,
    });
    let table = recipe.steps.iter().fold(
        Table {
            rows: rows.collect(),
            merges: false,
        },
        apply,
    );
    Expected {
        merged: table.merges,
        results: group(table, recipe.last),
    }
}

fn apply(table: Table, step: &Step) -> Table {
    let mut rows = Vec::new();
    let merges = match step {
        Step::Window(settings) => {
            let Some(windows) = settings.windows else {
                return table;
            };
            for (pair, time, _) in table.rows {
                rows.extend(
                    assign(windows, time)
                        .into_iter()
                        .map(|span| (pair, time, span)),
                );
            }
            matches!(windows, Windows::Sessions { .. })
        }
        // Only `PaneTime::End` may be windowed by, so the other pane times never show.
        Step::Group(aggregate) => {
            for (key, span, values) in group(table, *aggregate) {
                rows.extend(
                    spread((key, values))
                        .into_iter()
                        .map(|pair| (pair, span.1 - 1, span)),
                );
            }
            false
        }
        Step::Each(each) => {
            for (pair, time, span) in table.rows {
                rows.extend(each.apply(pair).into_iter().map(|pair| (pair, time, span)));
            }
            table.merges
        }
        Step::Fork(branches) => {
            let [left, right] = branches
                .each_ref()
                .map(|steps| steps.iter().fold(table.clone(), apply));
            rows = [left.rows, right.rows].concat();
            left.merges && right.merges
        }
        Step::Reshuffle | Step::FinalValues | Step::Probe => return table,
    };
    Table { rows, merges }
}

fn assign(windows: Windows, time: i64) -> Vec<Span> {
    match windows {
        Windows::Global => vec![ALL_TIME],
        Windows::Fixed { size, offset } => assign(
            Windows::Sliding {
                size,
                period: size,
                offset,
            },
            time,
        ),
        Windows::Sliding {
            size,
            period,
            offset,
        } => (time - size + 1..=time)
            .filter(|start| (start - offset) % period == 0)
            .map(|start| (start, start + size))
            .collect(),
        Windows::Sessions { gap } => vec![(time, time + gap)],
    }
}

fn group(table: Table, aggregate: Aggregate) -> Results {
    let mut cells = BTreeMap::<(GroupKey, Span), Vec<i64>>::new();
    for ((key, value), _, span) in table.rows {
        let key = (key, (aggregate == Aggregate::Distinct).then_some(value));
        cells.entry((key, span)).or_default().push(value);
    }
    let mut groups = Results::new();
    for ((key, span), values) in cells {
        match groups.last_mut() {
            Some((last_key, (_, end), all))
                if table.merges && *last_key == key && span.0 < *end =>
            {
                *end = span.1.max(*end);
                all.extend(values);
            }
            _ => groups.push((key, span, values)),
        }
    }
    groups
        .into_iter()
        .map(|(key, span, values)| (key, span, reduce(aggregate, values)))
        .collect()
}

pub(crate) fn reduce(aggregate: Aggregate, mut values: Vec<i64>) -> Vec<i64> {
    values.sort();
    match aggregate {
        Aggregate::Sum => vec![values.iter().sum()],
        Aggregate::Count => vec![values.len() as i64],
        Aggregate::Max | Aggregate::Distinct => Vec::from_iter(values.pop()),
        Aggregate::Top(count) => values.split_off(values.len().saturating_sub(count)),
        Aggregate::GroupByKey => values,
    }
}
