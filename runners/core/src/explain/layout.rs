//! Lays out a pipeline's steps on a grid, for a drawing that runs from top to bottom.
//!
//! A *lane* is a column of the grid. Where possible, a step is placed in the same lane as one of
//! its inputs. The lane below a step stays empty until all the steps that read that step have been
//! placed. So an edge runs straight down from its producer, turns only just above its consumer, and
//! never crosses a step.

use panewise_sdk::graph::Graph;

/// Returns the row and the lane of each step.
pub fn grid_positions(graph: &Graph) -> Vec<(usize, usize)> {
    let steps = graph.steps();
    let mut rows = vec![0; steps.len()];
    for (index, step) in steps.iter().enumerate() {
        rows[index] = step
            .inputs
            .iter()
            .map(|port| rows[port.step] + 1)
            .max()
            .unwrap_or(0);
    }
    // For each step, the row of the last step that reads it.
    let mut last_reader_row = rows.clone();
    for (index, step) in steps.iter().enumerate() {
        for port in &step.inputs {
            last_reader_row[port.step] = last_reader_row[port.step].max(rows[index]);
        }
    }
    let mut order: Vec<usize> = (0..steps.len()).collect();
    order.sort_by_key(|&index| rows[index]);
    let mut lanes = vec![0; steps.len()];
    // For each lane, the step that was last placed in it.
    let mut owners: Vec<usize> = Vec::new();
    for index in order {
        let row = rows[index];
        let inherited_lane = owners.iter().position(|&owner| {
            steps[index].inputs.iter().any(|port| port.step == owner)
                && last_reader_row[owner] == row
        });
        let free_lane = owners
            .iter()
            .position(|&owner| last_reader_row[owner] < row);
        if let Some(lane) = inherited_lane.or(free_lane) {
            lanes[index] = lane;
            owners[lane] = index;
        } else {
            lanes[index] = owners.len();
            owners.push(index);
        }
    }
    rows.into_iter().zip(lanes).collect()
}
