// The chosen step: its figures, its most frequent keys, and the panes of one.

import { byId, bytes, element, figures, fill, percent, rate, whole, write } from "./text.js";

/** @param {Step} step @returns {[string, string][]} */
function figuresOf(step) {
  /** @type {[string, string | false][]} */
  const all = [
    ["Received", step.kind !== "source" && `${whole(step.received)} (${rate(step.rate_in)})`],
    ["Emitted", step.kind !== "sink" && `${whole(step.emitted)} (${rate(step.rate_out)})`],
    ["Watermark", step.watermark ?? "none"],
    ["Busy, and held back", `${percent(step.busy)}, ${percent(step.blocked)}`],
    ["Stage, and workers", `${step.stage}, ${step.workers || "on the cluster"}`],
    ["State", step.state_keys + step.state_bytes > 0 && `${whole(step.state_keys)} keys, ${bytes(step.state_bytes)}`],
    ["Late, and dropped", step.late + step.dropped > 0 && `${whole(step.late)}, ${whole(step.dropped)}`],
    ["Rejected", step.rejected > 0 && whole(step.rejected)],
    ["Lag", step.lag !== null && whole(step.lag)],
    ["Fast paths", step.fast_paths.join(", ")],
  ];
  return all.flatMap(([name, value]) => (value ? [[name, value]] : []));
}

/** @param {State} state @param {number} selected @param {(key: string) => void} choose */
export function showStep(state, selected, choose) {
  const step = state.steps[selected];
  if (!step) return;
  write(byId("step-name"), step.name);
  write(byId("step-place"), step.place);
  write(byId("step-windowing"), step.windowing);
  figures("step-figures", figuresOf(step));

  byId("step-keys").hidden = step.keys.length === 0;
  byId("keys-hint").hidden = state.sampling;
  byId("choose").hidden = !(state.sampling && step.has_panes);
  const item = () => element("li", "", element("button", ""));
  fill(byId("keys"), step.keys, item, (node, { share, text }) => {
    const button = /** @type {HTMLButtonElement} */ (node.children[0]);
    write(button, `${text ?? "•••"} ${percent(share)}`);
    button.disabled = text === null || !step.has_panes;
    button.onclick = () => choose(text ?? "");
  });

  const trace = state.trace?.step === selected ? state.trace : null;
  const picture = byId("trace-picture");
  byId("trace").hidden = !trace;
  picture.hidden = !trace?.svg;
  write(byId("trace-title"), trace ? `${trace.svg ? "Panes of" : "Waiting for"} ${trace.key}` : "");
  write(byId("trace-table"), trace?.table ?? "");
  // As an image it can run no script.
  const source = `data:image/svg+xml,${encodeURIComponent(trace?.svg ?? '<svg xmlns="http://www.w3.org/2000/svg"/>')}`;
  if (picture.src !== source) picture.src = source;
}
