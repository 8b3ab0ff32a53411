//! Where the steps go when a pipeline is drawn, from top to bottom.
//!
//! A step carries on the lane of an input, which stays reserved until all that read it have been placed. So an edge runs straight down
//! its lane and turns only above its end, and never crosses a step.

use panewise_sdk::graph::Graph;

/// The row and the lane of each step.
pub fn places(graph: &Graph) -> Vec<(usize, usize)> {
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
    // For each step, the row of the last that reads it.
    let mut until = rows.clone();
    for (index, step) in steps.iter().enumerate() {
        step.inputs
            .iter()
            .for_each(|port| until[port.step] = until[port.step].max(rows[index]));
    }
    let mut order = Vec::from_iter(0..steps.len());
    order.sort_by_key(|&index| rows[index]);
    let (mut lanes, mut owners) = (vec![0; steps.len()], Vec::<usize>::new());
    for index in order {
        let row = rows[index];
        let inherits = |&lane: &usize| {
            steps[index]
                .inputs
                .iter()
                .any(|port| port.step == owners[lane])
                && until[owners[lane]] == row
        };
        let is_free = |&lane: &usize| until[owners[lane]] < row;
        lanes[index] = (0..owners.len())
            .find(inherits)
            .or((0..owners.len()).find(is_free))
            .unwrap_or(owners.len());
        owners.resize(owners.len().max(lanes[index] + 1), index);
        owners[lanes[index]] = index;
    }
    rows.into_iter().zip(lanes).collect()
}
