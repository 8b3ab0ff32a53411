//! `--explain`: the fused plan as text, DOT or SVG.

pub mod layout;

use std::fmt::Write;
use std::sync::Arc;

use panewise_sdk::Result;
use panewise_sdk::graph::Step;
use panewise_sdk::status::OperatorStatus;
use panewise_sdk::trigger::Trigger;
use serde_json::{Value, json};

use crate::environment::LocalEnvironment;
use crate::options::Explain;
use crate::plan::Plan;
use crate::stage::Stage;
use panewise_diagram::{clipped, escaped};

/// A setting in few words, such as `sliding(period 1h, size 6h)`.
fn words(value: &Value) -> String {
    let field = |(name, value): (&String, &Value)| match value {
        Value::Null => Some(name.clone()),
        Value::String(text) if text == "0s" => None,
        Value::Object(_) | Value::Array(_) => {
            Some(format!("{name}({})", words(value)).replace("()", ""))
        }
        _ => Some(format!("{name} {}", words(value))),
    };
    match value {
        Value::Object(fields) => Vec::from_iter(fields.iter().filter_map(field)).join(", "),
        Value::Array(parts) => Vec::from_iter(parts.iter().map(words)).join(", "),
        Value::String(text) => text.clone(),
        _ => value.to_string(),
    }
}

/// A step's windows, and for a step with state the settings that apply to them.
pub fn windowing(step: &Step) -> String {
    let strategy = &step.input.strategy;
    if step.source().is_some() {
        return if step.input.bounded {
            "a batch"
        } else {
            "a stream"
        }
        .into();
    }
    let has_state = !step.input.bounded && (step.grouping.is_some() || step.state.is_some());
    let fires = has_state && step.grouping.is_some();
    let parts = [
        Some(format!("window {}", words(&json!(step.window())))),
        (fires && strategy.trigger != Trigger::Default)
            .then(|| format!("trigger {}", words(&json!(strategy.trigger)))),
        strategy
            .mode
            .filter(|_| fires && strategy.is_multi_pane())
            .map(|mode| words(&json!(mode))),
        (has_state && !strategy.lateness.is_zero())
            .then(|| format!("lateness {}", humantime::format_duration(strategy.lateness))),
        strategy
            .too_late
            .filter(|_| has_state)
            .map(|policy| format!("too late: {}", words(&json!(policy)))),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join("; ")
}

impl Plan {
    /// Its stages and steps, with each step's windowing and the fast paths that it starts on. Nothing is read or written.
    pub fn explain(&self, format: Explain) -> Result<String> {
        let (attempt, steps) = (
            self.new_attempt(&LocalEnvironment::default(), &(Arc::new(|_: &str| {}) as _)),
            self.graph.steps(),
        );
        let mut statuses = vec![OperatorStatus::default(); steps.len()];
        for stage in (0..self.stages.len()).filter(|&stage| {
            self.stages[stage]
                .nodes
                .iter()
                .any(|node| steps[node.step].grouping.is_some())
        }) {
            Stage::statuses(self, stage, &attempt)?
                .iter()
                .for_each(|(step, status)| statuses[*step].merge(status));
        }
        let notes = Vec::from_iter(steps.iter().zip(statuses).map(|(step, mut status)| {
            status
                .fast_paths
                .extend(step.defers_windows().then(|| "late assignment".into()));
            let paths = Vec::from_iter(status.fast_paths).join(", ");
            Vec::from_iter(
                [windowing(step)]
                    .into_iter()
                    .chain((!paths.is_empty()).then(|| format!("fast paths: {paths}"))),
            )
        }));
        Ok(match format {
            Explain::Text => self.text(&notes),
            Explain::Dot => self.dot(&notes),
            Explain::Svg => self.svg(&notes),
        })
    }

    fn title(&self, stage: usize) -> String {
        let workers = self.stages[stage].instances;
        format!(
            "stage {}, on {workers} worker{}",
            stage + 1,
            if workers == 1 { "" } else { "s" }
        )
    }

    /// The first stage that runs a step.
    pub fn stage_of(&self, step: usize) -> usize {
        let runs = |stage: &crate::plan::StagePlan| {
            stage
                .nodes
                .iter()
                .any(|node| node.step == step && node.exit.is_none())
        };
        self.stages.iter().position(runs).unwrap_or(0)
    }

    fn text(&self, notes: &[Vec<String>]) -> String {
        let mut text = String::new();
        for (number, stage) in self.stages.iter().enumerate() {
            _ = writeln!(text, "{}", self.title(number));
            for node in &stage.nodes {
                let label = &self.graph.steps()[node.step].label;
                _ = match node.exit {
                    Some(exit) => writeln!(text, "  -> stage {}", exit + 1),
                    None => writeln!(
                        text,
                        "  {} ({}): {}",
                        label.name,
                        label.place,
                        notes[node.step].join("\n      ")
                    ),
                };
            }
        }
        text
    }

    /// Each with whether it is a shuffle.
    pub fn edges(&self) -> impl Iterator<Item = (usize, usize, bool)> {
        let is_root = |step: usize| self.stages.iter().any(|stage| stage.nodes[0].step == step);
        let steps = self.graph.steps().iter().enumerate();
        steps.flat_map(move |(index, step)| {
            step.inputs
                .iter()
                .map(move |port| (port.step, index, is_root(index)))
        })
    }

    fn dot(&self, notes: &[Vec<String>]) -> String {
        let mut dot = String::from("digraph pipeline {\n  node [shape=box, style=rounded];\n");
        for stage in 0..self.stages.len() {
            _ = writeln!(
                dot,
                "  subgraph cluster_{stage} {{\n    label=\"{}\";",
                self.title(stage)
            );
            for (index, step) in self
                .graph
                .steps()
                .iter()
                .enumerate()
                .filter(|&(index, _)| self.stage_of(index) == stage)
            {
                let lines = [&step.label.name]
                    .into_iter()
                    .chain(&notes[index])
                    .map(|line| line.replace('\\', "\\\\").replace('"', "\\\""));
                _ = writeln!(
                    dot,
                    "    s{index} [label=\"{}\"];",
                    Vec::from_iter(lines).join("\\n")
                );
            }
            dot += "  }\n";
        }
        self.edges().for_each(|(from, to, is_shuffle)| {
            _ = writeln!(
                dot,
                "  s{from} -> s{to}{};",
                if is_shuffle { " [style=dashed]" } else { "" }
            )
        });
        dot + "}\n"
    }

    fn svg(&self, notes: &[Vec<String>]) -> String {
        const BOX: (usize, usize) = (420, 92);
        const CELL: (usize, usize) = (440, 120);
        let corners = Vec::from_iter(
            layout::places(&self.graph)
                .into_iter()
                .map(|(row, lane)| (10 + lane * CELL.0, 10 + row * CELL.1)),
        );
        let (width, height) = corners.iter().fold((0, 0), |(width, height), &(x, y)| {
            (width.max(x + BOX.0 + 10), height.max(y + BOX.1 + 10))
        });
        let mut svg = format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" font-family=\"sans-serif\" font-size=\"11\">\n\
             <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n"
        );
        for (from, to, is_shuffle) in self.edges() {
            let ((x, y), (end, top), turn) =
                (corners[from], corners[to], corners[to].1 - (CELL.1 - BOX.1));
            let (x, y, end, dashes) = (
                x + BOX.0 / 2,
                y + BOX.1,
                end + BOX.0 / 2,
                if is_shuffle { "5 3" } else { "none" },
            );
            _ = writeln!(
                svg,
                r##"<path d="M{x} {y}V{turn}C{x} {top} {end} {turn} {end} {top}" fill="none" stroke="#667" stroke-dasharray="{dashes}"/>"##
            );
        }
        for (index, (step, (x, y))) in self.graph.steps().iter().zip(corners).enumerate() {
            let fill = if self.stage_of(index).is_multiple_of(2) {
                "#eef3fb"
            } else {
                "#f0f7ee"
            };
            _ = writeln!(
                svg,
                r##"<rect x="{x}" y="{y}" width="{}" height="{}" rx="8" fill="{fill}" stroke="#99a"/>"##,
                BOX.0, BOX.1
            );
            let parts = Vec::from_iter(notes[index][0].split("; "));
            let (first, rest) = parts.split_at(parts.len().min(2));
            let (first, rest) = (first.join("\n"), rest.join("; "));
            let place = format!("{}, {}", step.label.place, self.title(self.stage_of(index)));
            let lines = [&*step.label.name, &place]
                .into_iter()
                .chain(first.lines())
                .chain(rest.lines())
                .chain(notes[index].get(1).map(|note| &**note));
            for (number, line) in lines.enumerate() {
                let weight = if number == 0 { "bold" } else { "normal" };
                _ = writeln!(
                    svg,
                    r#"<text x="{}" y="{}" font-weight="{weight}">{}</text>"#,
                    x + 10,
                    y + 16 + number * 14,
                    escaped(&clipped(line, 68))
                );
            }
        }
        svg + "</svg>\n"
    }
}
