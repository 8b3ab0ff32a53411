// Shows the selected step: its statistics, its most frequent keys, and the panes of one key.
// To "trace" a key is to record its latest elements and panes. "Sampling" is the page's switch
// "Sample data", which lets the job send keys and values to the page.

import { byId, createElement, setText, showStatistics, updateList } from "./dom.js";
import { formatBytes, formatCount, formatPercent, formatRate } from "./format.js";

const EMPTY_SVG = '<svg xmlns="http://www.w3.org/2000/svg"/>';

/**
 * Returns the statistics that apply to a step.
 * @param {Step} step
 */
function statisticsOf(step) {
  /** @type {import("./dom.js").Statistic[]} */
  const statistics = [];
  /** @type {(label: string, value: string) => void} */
  const add = (label, value) => {
    statistics.push({ label, value });
  };

  if (step.kind !== "source") {
    add("Received", `${formatCount(step.received)} (${formatRate(step.rate_in)})`);
  }
  if (step.kind !== "sink") {
    add("Emitted", `${formatCount(step.emitted)} (${formatRate(step.rate_out)})`);
  }
  add("Watermark", step.watermark ?? "none");
  add("Busy", formatPercent(step.busy));
  add("Back pressure", formatPercent(step.blocked));
  add("Stage", String(step.stage));
  add("Workers", step.workers > 0 ? String(step.workers) : "on the cluster");
  if (step.state_keys > 0 || step.state_bytes > 0) {
    add("State", `${formatCount(step.state_keys)} keys, ${formatBytes(step.state_bytes)}`);
  }
  if (step.late > 0 || step.dropped > 0) {
    add("Late", formatCount(step.late));
    add("Dropped", formatCount(step.dropped));
  }
  if (step.rejected > 0) add("Rejected", formatCount(step.rejected));
  if (step.lag !== null) add("Source lag", formatCount(step.lag));
  if (step.fast_paths.length > 0) add("Fast paths", step.fast_paths.join(", "));
  return statistics;
}

/**
 * Shows a button for each of a step's most frequent keys, and the form for typing another key.
 * @param {Step} step
 * @param {boolean} isSampling
 * @param {(key: string) => void} traceKey
 */
function showKeys(step, isSampling, traceKey) {
  byId("step-keys").hidden = step.keys.length === 0;
  byId("keys-hint").hidden = isSampling;
  byId("trace-form").hidden = !(isSampling && step.has_panes);
  const createItem = () => createElement("li", "", createElement("button", ""));
  updateList(byId("keys"), step.keys, createItem, (item, { share, text }) => {
    const button = /** @type {HTMLButtonElement} */ (item.children[0]);
    setText(button, `${text ?? "•••"} ${formatPercent(share)}`);
    button.disabled = text === null || !step.has_panes;
    button.onclick = () => traceKey(text ?? "");
  });
}

/**
 * Shows the diagram and the table of the traced key's panes, or hides both if there is no trace.
 * @param {Trace | null} trace
 */
function showTrace(trace) {
  let title = "";
  if (trace) title = trace.svg ? `Panes of ${trace.key}` : `Waiting for ${trace.key}`;
  byId("trace").hidden = !trace;
  setText(byId("trace-title"), title);
  setText(byId("trace-table"), trace?.table ?? "");

  // The SVG is shown through an `img` element, in which it cannot run scripts.
  const picture = byId("trace-picture");
  const source = `data:image/svg+xml,${encodeURIComponent(trace?.svg ?? EMPTY_SVG)}`;
  picture.hidden = !trace?.svg;
  if (picture.src !== source) picture.src = source;
}

/**
 * @param {State} state
 * @param {number} selected The index of the selected step.
 * @param {(key: string) => void} traceKey Asks the job to trace a key of the selected step.
 */
export function showStep(state, selected, traceKey) {
  const step = state.steps[selected];
  if (!step) return;
  setText(byId("step-name"), step.name);
  setText(byId("step-location"), step.place);
  setText(byId("step-windowing"), step.windowing);
  showStatistics("step-statistics", statisticsOf(step));
  showKeys(step, state.sampling, traceKey);
  showTrace(state.trace?.step === selected ? state.trace : null);
}
