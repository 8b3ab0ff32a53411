//! Implements `--explain`, which prints the job's stages and steps as text, DOT or SVG.
//!
//! A *stage* is the steps between two shuffles, fused like an operator chain in Flink. A *worker*
//! is one parallel instance of a stage. A *grouping* is a step that groups by key and window. A
//! *fast path* is an optimisation of a grouping, such as combining before the shuffle. A stage's
//! `nodes` are its operators. A node that has a `target_stage` only sends elements to that later
//! stage. A step's `label.place` is its source file and line. The output calls a bounded input a
//! *batch*, and any other input a *stream*.

pub mod layout;

use std::fmt::Write;
use std::sync::Arc;

use panewise_sdk::Result;
use panewise_sdk::checkpoint::Notifier;
use panewise_sdk::graph::Step;
use panewise_sdk::status::OperatorStatus;
use panewise_sdk::trigger::Trigger;
use serde_json::{Value, json};

use crate::environment::LocalEnvironment;
use crate::options::Explain;
use crate::plan::Plan;
use crate::stage::Stage;
use panewise_diagram::{clipped, escaped};

/// The size of a step's box in the SVG, in pixels.
const BOX_WIDTH: usize = 420;
const BOX_HEIGHT: usize = 92;
/// The size of a cell of the SVG's grid, which holds one box and the gaps beside and below it.
const CELL_WIDTH: usize = 440;
const CELL_HEIGHT: usize = 120;
/// The margin around the SVG's boxes, and between a box's left edge and its text.
const MARGIN: usize = 10;
/// The most characters that fit in one line of a box.
const MAX_LINE_CHARS: usize = 68;

/// Describes a setting in a few words, such as `sliding(period 1h, size 6h)`.
fn describe_setting(value: &Value) -> String {
    let field = |(name, value): (&String, &Value)| match value {
        Value::Null => Some(name.clone()),
        Value::String(text) if text == "0s" => None,
        Value::Object(_) | Value::Array(_) => {
            Some(format!("{name}({})", describe_setting(value)).replace("()", ""))
        }
        _ => Some(format!("{name} {}", describe_setting(value))),
    };
    match value {
        Value::Object(fields) => fields
            .iter()
            .filter_map(field)
            .collect::<Vec<_>>()
            .join(", "),
        Value::Array(values) => values
            .iter()
            .map(describe_setting)
            .collect::<Vec<_>>()
            .join(", "),
        Value::String(text) => text.clone(),
        _ => value.to_string(),
    }
}

/// Describes a step's windows. For a step with state on a stream, adds the trigger, accumulation
/// mode and allowed lateness that apply. For a source, says only whether it is bounded.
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
    // Only a grouping on a stream has a trigger that fires.
    let fires = has_state && step.grouping.is_some();
    let mut settings = vec![format!(
        "window {}",
        describe_setting(&json!(step.window()))
    )];
    if fires && strategy.trigger != Trigger::Default {
        settings.push(format!(
            "trigger {}",
            describe_setting(&json!(strategy.trigger))
        ));
    }
    if fires
        && strategy.is_multi_pane()
        && let Some(mode) = strategy.mode
    {
        settings.push(describe_setting(&json!(mode)));
    }
    if has_state && !strategy.lateness.is_zero() {
        settings.push(format!(
            "lateness {}",
            humantime::format_duration(strategy.lateness)
        ));
    }
    // The policy says what happens to an element whose window has expired.
    if has_state && let Some(policy) = strategy.too_late {
        settings.push(format!("too late: {}", describe_setting(&json!(policy))));
    }
    settings.join("; ")
}

impl Plan {
    /// Describes the plan's stages and steps, with each step's windowing and the fast paths that
    /// are on when the step starts (some turn themselves off later if they do not help). No input
    /// is read, and no output is written.
    pub fn explain(&self, format: Explain) -> Result<String> {
        let ignore_notices: Notifier = Arc::new(|_: &str| {});
        // Only an operator knows its fast paths, so the stages that have a grouping are built.
        // `attempt` is the context that operators are built with.
        let attempt = self.new_attempt(&LocalEnvironment::default(), &ignore_notices);
        let steps = self.graph.steps();
        let mut statuses = vec![OperatorStatus::default(); steps.len()];
        for (stage, stage_plan) in self.stages.iter().enumerate() {
            if stage_plan
                .nodes
                .iter()
                .any(|node| steps[node.step].grouping.is_some())
            {
                for (step, status) in Stage::statuses(self, stage, &attempt)? {
                    statuses[step].merge(&status);
                }
            }
        }
        // For each step, a line about its windowing, and then a line with its fast paths if it has
        // any.
        let mut notes = Vec::new();
        for (step, mut status) in steps.iter().zip(statuses) {
            // The step leaves window assignment to the next grouping, after the shuffle.
            if step.defers_windows() {
                status.fast_paths.insert("late assignment".into());
            }
            let mut lines = vec![windowing(step)];
            if !status.fast_paths.is_empty() {
                let paths: Vec<_> = status.fast_paths.into_iter().collect();
                lines.push(format!("fast paths: {}", paths.join(", ")));
            }
            notes.push(lines);
        }
        Ok(match format {
            Explain::Text => self.render_text(&notes),
            Explain::Dot => self.render_dot(&notes),
            Explain::Svg => self.render_svg(&notes),
        })
    }

    /// Returns the heading of a stage, such as `stage 2, on 4 workers`.
    fn stage_title(&self, stage: usize) -> String {
        let workers = self.stages[stage].instances;
        format!(
            "stage {}, on {workers} worker{}",
            stage + 1,
            if workers == 1 { "" } else { "s" }
        )
    }

    /// Returns the first stage that runs a step.
    pub fn stage_of(&self, step: usize) -> usize {
        let runs = |stage: &crate::plan::StagePlan| {
            stage
                .nodes
                .iter()
                .any(|node| node.step == step && node.target_stage.is_none())
        };
        self.stages.iter().position(runs).unwrap_or(0)
    }

    /// Writes the plan as a list of stages and their steps. `notes` has the lines about each step.
    fn render_text(&self, notes: &[Vec<String>]) -> String {
        let mut text = String::new();
        for (number, stage) in self.stages.iter().enumerate() {
            _ = writeln!(text, "{}", self.stage_title(number));
            for node in &stage.nodes {
                let label = &self.graph.steps()[node.step].label;
                _ = match node.target_stage {
                    Some(target_stage) => writeln!(text, "  -> stage {}", target_stage + 1),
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

    /// Returns each edge of the graph as the step that produces, the step that consumes, and
    /// whether the edge is a shuffle.
    pub fn edges(&self) -> impl Iterator<Item = (usize, usize, bool)> {
        let is_root = |step: usize| self.stages.iter().any(|stage| stage.nodes[0].step == step);
        let steps = self.graph.steps().iter().enumerate();
        steps.flat_map(move |(index, step)| {
            step.inputs
                .iter()
                .map(move |port| (port.step, index, is_root(index)))
        })
    }

    /// Writes the plan for Graphviz, with a cluster for each stage and a dashed edge for each
    /// shuffle.
    fn render_dot(&self, notes: &[Vec<String>]) -> String {
        let mut dot = String::from("digraph pipeline {\n  node [shape=box, style=rounded];\n");
        for stage in 0..self.stages.len() {
            _ = writeln!(
                dot,
                "  subgraph cluster_{stage} {{\n    label=\"{}\";",
                self.stage_title(stage)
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
                    lines.collect::<Vec<_>>().join("\\n")
                );
            }
            dot += "  }\n";
        }
        for (from, to, is_shuffle) in self.edges() {
            let style = if is_shuffle { " [style=dashed]" } else { "" };
            _ = writeln!(dot, "  s{from} -> s{to}{style};");
        }
        dot + "}\n"
    }

    /// Draws the plan with a box for each step and a dashed edge for each shuffle.
    fn render_svg(&self, notes: &[Vec<String>]) -> String {
        // For each step, the x and y of the top left corner of its box.
        let corners: Vec<_> = layout::grid_positions(&self.graph)
            .into_iter()
            .map(|(row, lane)| (MARGIN + lane * CELL_WIDTH, MARGIN + row * CELL_HEIGHT))
            .collect();
        let mut width = 0;
        let mut height = 0;
        for &(x, y) in &corners {
            width = width.max(x + BOX_WIDTH + MARGIN);
            height = height.max(y + BOX_HEIGHT + MARGIN);
        }
        let mut svg = format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" font-family=\"sans-serif\" font-size=\"11\">\n\
             <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n"
        );
        for (from, to, is_shuffle) in self.edges() {
            // The edge runs down from the middle of one box, and curves in the gap above the other.
            let (from_left, from_top) = corners[from];
            let (to_left, end_y) = corners[to];
            let start_x = from_left + BOX_WIDTH / 2;
            let start_y = from_top + BOX_HEIGHT;
            let end_x = to_left + BOX_WIDTH / 2;
            let turn_y = end_y - (CELL_HEIGHT - BOX_HEIGHT);
            let dashes = if is_shuffle { "5 3" } else { "none" };
            let path = format!(
                "M{start_x} {start_y}V{turn_y}C{start_x} {end_y} {end_x} {turn_y} {end_x} {end_y}"
            );
            _ = writeln!(
                svg,
                r##"<path d="{path}" fill="none" stroke="#667" stroke-dasharray="{dashes}"/>"##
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
                BOX_WIDTH, BOX_HEIGHT
            );
            // The first two settings get a line each, and the rest share one.
            let settings: Vec<_> = notes[index][0].split("; ").collect();
            let (first, rest) = settings.split_at(settings.len().min(2));
            let first = first.join("\n");
            let rest = rest.join("; ");
            let location = format!(
                "{}, {}",
                step.label.place,
                self.stage_title(self.stage_of(index))
            );
            let lines = [&*step.label.name, &location]
                .into_iter()
                .chain(first.lines())
                .chain(rest.lines())
                .chain(notes[index].get(1).map(|note| &**note));
            for (number, line) in lines.enumerate() {
                let weight = if number == 0 { "bold" } else { "normal" };
                _ = writeln!(
                    svg,
                    r#"<text x="{}" y="{}" font-weight="{weight}">{}</text>"#,
                    x + MARGIN,
                    y + 16 + number * 14,
                    escaped(&clipped(line, MAX_LINE_CHARS))
                );
            }
        }
        svg + "</svg>\n"
    }
}
