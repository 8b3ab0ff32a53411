// The pipeline as buttons over lines. The server has placed the steps.

import { byId, bytes, element, percent, rate, shape, write } from "./text.js";

const [WIDTH, HEIGHT, ACROSS, DOWN] = [268, 62, 284, 80];
/** @type {HTMLElement[]} */
let buttons = [];
let drawn = "";

/** @param {State} state @param {(step: number) => void} select */
function build({ steps, edges }, select) {
  const width = Math.max(0, ...steps.map((step) => step.lane)) * ACROSS + WIDTH;
  const height = Math.max(0, ...steps.map((step) => step.row)) * DOWN + HEIGHT;
  const lines = shape("svg", { width, height, class: "edges", "aria-hidden": "true" });
  for (const [from, to, isShuffle] of edges) {
    const [x, end] = [from, to].map((step) => steps[step].lane * ACROSS + WIDTH / 2);
    const top = steps[to].row * DOWN;
    const turn = top - (DOWN - HEIGHT);
    const d = `M${x} ${steps[from].row * DOWN + HEIGHT}V${turn}C${x} ${top} ${end} ${turn} ${end} ${top}`;
    lines.append(shape("path", { d, class: isShuffle ? "shuffle" : "" }));
  }
  buttons = steps.map((step, index) => {
    const parts = [element("span", "name", element("bdi", "", step.name)), ...["muted", "muted", "load"].map((name) => element("span", name))];
    const button = element("button", "step", ...parts);
    button.dataset.kind = step.kind;
    button.title = step.name;
    const [left, top] = [step.lane * ACROSS, step.row * DOWN];
    Object.assign(button.style, { left: `${left}px`, top: `${top}px`, width: `${WIDTH}px`, height: `${HEIGHT}px` });
    button.addEventListener("click", () => select(index));
    button.addEventListener("keydown", (event) => {
      const next = neighbour(steps, index, event.key);
      if (next === undefined) return;
      event.preventDefault();
      select(next);
      buttons[next].focus();
    });
    return button;
  });
  Object.assign(byId("graph").style, { width: `${width}px`, height: `${height}px` });
  byId("graph").replaceChildren(lines, ...buttons);
}

/** The nearest step in the direction of a key. @param {Step[]} steps @param {number} from @param {string} key */
function neighbour(steps, from, key) {
  if (key === "Home" || key === "End") return key === "Home" ? 0 : steps.length - 1;
  const direction = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[key];
  if (!direction) return undefined;
  const offsets = steps.map((step, index) => [index, step.row - steps[from].row, step.lane - steps[from].lane]);
  const ahead = offsets.filter(([, rows, lanes]) => rows * direction[0] + lanes * direction[1] > 0);
  const distance = (/** @type {number[]} */ [, rows, lanes]) => Math.abs(rows) * steps.length + Math.abs(lanes);
  return ahead.sort((a, b) => distance(a) - distance(b))[0]?.[0] ?? from;
}

/** @param {State} state @param {number} selected @param {(step: number) => void} select */
export function showGraph(state, selected, select) {
  // Another job may have come up at the same address.
  const outline = JSON.stringify([state.steps.map((step) => step.name), state.edges]);
  if (outline !== drawn) build(state, select);
  drawn = outline;
  for (const [index, step] of state.steps.entries()) {
    const button = buttons[index];
    const flow = { source: `${rate(step.rate_out)} out`, sink: `${rate(step.rate_in)} in` }[step.kind];
    const notes = [
      flow ?? `${rate(step.rate_in)} → ${rate(step.rate_out)}`,
      step.state_bytes > 0 && bytes(step.state_bytes),
      step.blocked >= 0.05 && `${percent(step.blocked)} held back`,
    ];
    write(button.children[1], notes.filter(Boolean).join(" · "));
    write(button.children[2], step.watermark?.replace("T", " ").replace(/(\.\d+)?Z/, "") ?? "no watermark");
    button.style.setProperty("--busy", percent(step.busy));
    button.style.setProperty("--taken", percent(step.busy + step.blocked));
    button.dataset.problem = String(state.findings.some((found) => found.is_problem && found.step.name === step.name));
    button.ariaPressed = String(index === selected);
    button.tabIndex = index === selected ? 0 : -1;
  }
}
