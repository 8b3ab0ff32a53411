// Draws the pipeline's graph, with a button for each step and a line for each edge.
// The server has given each step a position in a grid: a row, and a lane (a column).

import { byId, createElement, createSvgElement, setText } from "./dom.js";
import { formatBytes, formatPercent, formatRate } from "./format.js";

// The size of a step's button, and the distances between lanes and between rows, in pixels.
const STEP_WIDTH = 268;
const STEP_HEIGHT = 62;
const LANE_SPACING = 284;
const ROW_SPACING = 80;

/** The share of time under back pressure from which a step's button mentions back pressure. */
const MIN_SHOWN_BACK_PRESSURE = 0.05;

/**
 * The direction in which each arrow key moves the selection.
 * @type {Record<string, { rows: number, lanes: number } | undefined>}
 */
const DIRECTIONS = {
  ArrowUp: { rows: -1, lanes: 0 },
  ArrowDown: { rows: 1, lanes: 0 },
  ArrowLeft: { rows: 0, lanes: -1 },
  ArrowRight: { rows: 0, lanes: 1 },
};

/**
 * The button of each step.
 * @type {HTMLElement[]}
 */
let buttons = [];
/** The step names and edges of the graph that is on the page, as JSON. */
let drawnStructure = "";

/**
 * Returns the SVG path of an edge. The edge runs straight down, and curves just above its target.
 * @param {Step} from
 * @param {Step} to
 */
function edgePath(from, to) {
  const startX = from.lane * LANE_SPACING + STEP_WIDTH / 2;
  const startY = from.row * ROW_SPACING + STEP_HEIGHT;
  const endX = to.lane * LANE_SPACING + STEP_WIDTH / 2;
  const endY = to.row * ROW_SPACING;
  const curveY = endY - (ROW_SPACING - STEP_HEIGHT);
  return `M${startX} ${startY}V${curveY}C${startX} ${endY} ${endX} ${curveY} ${endX} ${endY}`;
}

/**
 * Creates the button of the step at `index`.
 * @param {Step[]} steps
 * @param {number} index
 * @param {(step: number) => void} selectStep
 */
function createButton(steps, index, selectStep) {
  const step = steps[index];
  const name = createElement("span", "name", createElement("bdi", "", step.name));
  const summary = createElement("span", "muted");
  const watermark = createElement("span", "muted");
  const loadBar = createElement("span", "load");
  const button = createElement("button", "step", name, summary, watermark, loadBar);
  button.dataset.kind = step.kind;
  button.title = step.name;
  button.style.left = `${step.lane * LANE_SPACING}px`;
  button.style.top = `${step.row * ROW_SPACING}px`;
  button.style.width = `${STEP_WIDTH}px`;
  button.style.height = `${STEP_HEIGHT}px`;
  button.addEventListener("click", () => selectStep(index));
  button.addEventListener("keydown", (event) => {
    const next = stepAfterKeyPress(steps, index, event.key);
    if (next === undefined) return;
    event.preventDefault();
    selectStep(next);
    buttons[next].focus();
  });
  return button;
}

/**
 * Replaces the graph on the page.
 * @param {State} state
 * @param {(step: number) => void} selectStep
 */
function buildGraph({ steps, edges }, selectStep) {
  const width = Math.max(0, ...steps.map((step) => step.lane)) * LANE_SPACING + STEP_WIDTH;
  const height = Math.max(0, ...steps.map((step) => step.row)) * ROW_SPACING + STEP_HEIGHT;
  const lines = createSvgElement("svg", { width, height, class: "edges", "aria-hidden": "true" });
  for (const [from, to, isShuffle] of edges) {
    const path = edgePath(steps[from], steps[to]);
    lines.append(createSvgElement("path", { d: path, class: isShuffle ? "shuffle" : "" }));
  }
  buttons = steps.map((_, index) => createButton(steps, index, selectStep));

  const graph = byId("graph");
  graph.style.width = `${width}px`;
  graph.style.height = `${height}px`;
  graph.replaceChildren(lines, ...buttons);
}

/**
 * Returns the index of the step that a key press selects, or undefined for a key that does not
 * navigate. An arrow key selects the nearest step in its direction, if there is one.
 * @param {Step[]} steps
 * @param {number} current
 * @param {string} key
 */
function stepAfterKeyPress(steps, current, key) {
  if (key === "Home") return 0;
  if (key === "End") return steps.length - 1;
  const direction = DIRECTIONS[key];
  if (!direction) return undefined;

  let nearest = current;
  let nearestDistance = Infinity;
  for (const [index, step] of steps.entries()) {
    const rows = step.row - steps[current].row;
    const lanes = step.lane - steps[current].lane;
    const isInDirection = rows * direction.rows + lanes * direction.lanes > 0;
    // One row counts for more than any number of lanes.
    const distance = Math.abs(rows) * steps.length + Math.abs(lanes);
    if (isInDirection && distance < nearestDistance) {
      nearest = index;
      nearestDistance = distance;
    }
  }
  return nearest;
}

/**
 * Returns a step's rates, state size and back pressure, as one line.
 * @param {Step} step
 */
function summaryOf(step) {
  const parts = [];
  if (step.kind === "source") {
    parts.push(`${formatRate(step.rate_out)} out`);
  } else if (step.kind === "sink") {
    parts.push(`${formatRate(step.rate_in)} in`);
  } else {
    parts.push(`${formatRate(step.rate_in)} → ${formatRate(step.rate_out)}`);
  }
  if (step.state_bytes > 0) parts.push(formatBytes(step.state_bytes));
  if (step.blocked >= MIN_SHOWN_BACK_PRESSURE) {
    parts.push(`${formatPercent(step.blocked)} back pressure`);
  }
  return parts.join(" · ");
}

/**
 * Shortens a watermark such as "2024-05-01T12:00:00.250Z" to "2024-05-01 12:00:00".
 * @param {string | null} watermark
 */
function formatWatermark(watermark) {
  if (watermark === null) return "no watermark";
  return watermark.replace("T", " ").replace(/(\.\d+)?Z/, "");
}

/**
 * @param {State} state
 * @param {number} selected The index of the selected step.
 * @param {(step: number) => void} selectStep
 */
export function showGraph(state, selected, selectStep) {
  // The structure changes if another job starts at the same address.
  const structure = JSON.stringify([state.steps.map((step) => step.name), state.edges]);
  if (structure !== drawnStructure) {
    buildGraph(state, selectStep);
    drawnStructure = structure;
  }
  const problems = state.findings.filter((finding) => finding.is_problem);
  for (const [index, step] of state.steps.entries()) {
    const button = buttons[index];
    const [, summary, watermark] = button.children;
    setText(summary, summaryOf(step));
    setText(watermark, formatWatermark(step.watermark));
    button.style.setProperty("--busy", formatPercent(step.busy));
    button.style.setProperty("--busy-or-blocked", formatPercent(step.busy + step.blocked));
    button.dataset.problem = String(problems.some((problem) => problem.step.name === step.name));
    button.ariaPressed = String(index === selected);
    button.tabIndex = index === selected ? 0 : -1;
  }
}
