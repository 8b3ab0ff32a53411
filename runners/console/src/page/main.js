// Asks for the job's state twice a second, and sends the user's actions.

import { showCharts } from "./charts.js";
import { showStep } from "./details.js";
import { showGraph } from "./graph.js";
import { byId, bytes, clock, element, figures, fill, whole, write } from "./text.js";

/** @type {State | undefined} */
let state;
let selected = -1;

// The token from the printed URL is kept for this tab, and taken out of the address bar.
const token = new URLSearchParams(location.search).get("token");
if (token) {
  sessionStorage.setItem("token", token);
  history.replaceState(null, "", location.pathname);
}

/** @param {string} path @param {string} method */
const request = (path, method) =>
  fetch(path, { method, headers: { "X-Panewise": "1", Authorization: `Bearer ${sessionStorage.getItem("token") ?? ""}` } });

/** @param {string} action @param {Record<string, string>} query @param {string} done */
async function act(action, query = {}, done = "") {
  const answer = await request(`api/${action}?${new URLSearchParams(query)}`, "POST").catch(() => undefined);
  write(byId("message"), answer?.ok ? done : ((await answer?.text()) ?? "The job cannot be reached."));
}

/** @param {string} key */
const choose = (key) => act("trace", { step: state?.steps[selected].name ?? "", key });

/** @param {number} step */
function select(step) {
  selected = step;
  if (state) show(state);
}

/** @param {string} id @param {string[]} lines @param {string} none */
const log = (id, lines, none) => fill(byId(id), lines.length > 0 ? lines : [none], () => element("li", ""), write);

/** @param {string} status */
function showStatus(status) {
  write(byId("status"), status);
  byId("status").dataset.status = status;
}

/** @param {State} state */
function show(state) {
  if (!state.steps[selected]) selected = Math.max(0, state.steps.findIndex((step) => step.has_panes));
  document.title = `${state.name} · Panewise`;
  write(byId("name"), state.name ?? "");
  showStatus(state.status);
  const { read, written, late, dropped, rejected } = state;
  const totals = { Read: read, Written: written, Late: late, Dropped: dropped, Rejected: rejected };
  figures("totals", Object.entries(totals).map(([name, count]) => [name, whole(count)]));
  byId("savepoint").disabled = !state.has_checkpoints;

  const calm = { step: { name: "" }, text: "Nothing is holding the job back.", help: null, is_problem: false };
  const findings = state.findings.some((found) => found.is_problem) ? state.findings : [calm, ...state.findings];
  const item = () => element("li", "finding", element("b", ""), " ", element("span", ""), " ", element("span", "muted"));
  fill(byId("findings"), findings, item, (node, found) => {
    node.dataset.problem = String(found.is_problem);
    write(node.children[0], found.step.name && `${found.step.name}:`);
    write(node.children[1], found.step.name ? `${found.text}.` : found.text);
    write(node.children[2], found.help ? `Help: ${found.help}.` : "");
  });

  showGraph(state, selected, select);
  showStep(state, selected, choose);
  showCharts(state.history);
  const checkpoints = state.checkpoints.map((taken) => `${clock(taken.time)}  number ${taken.id}, ${bytes(taken.bytes)}`);
  log("checkpoints", checkpoints.reverse(), state.has_checkpoints ? "None yet." : "The job has no --checkpoint-dir.");
  const hidden = "Its text may quote data, and shows with “Sample data”.";
  const errors = state.errors.map((error) => `${clock(error.time)}  ${error.text ?? `${error.kind} in ${error.step ?? "the job"}. ${hidden}`}`);
  log("errors", [...errors.reverse(), ...[...state.notices].reverse()], "None.");
  byId("own").hidden = state.metrics.length === 0;
  figures("metrics", state.metrics.map((metric) => [metric.name, metric.value]));
}

async function poll() {
  const answer = await request("api/state", "GET").catch(() => undefined);
  /** @type {State | undefined} */
  const fresh = answer?.ok ? await answer.json().catch(() => undefined) : undefined;
  byId("login").hidden = answer?.status !== 401;
  setTimeout(poll, 500);
  if (!fresh) return showStatus(answer?.status === 401 ? "locked" : "ended, or out of reach");
  if (fresh.sampling !== state?.sampling) byId("sampling").checked = fresh.sampling;
  state = fresh;
  show(state);
}

byId("sampling").addEventListener("change", () => act("sampling", { on: String(byId("sampling").checked) }));
byId("savepoint").addEventListener("click", () => act("savepoint", {}, "The savepoint has been written."));
byId("drain").addEventListener("click", () => confirm("Fire every window, and finish the job for good?") && act("drain"));
byId("stop").addEventListener("click", () => confirm("Stop the job, with its windows open?") && act("stop"));
byId("choose").addEventListener("submit", (event) => {
  event.preventDefault();
  choose(byId("key").value);
});
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value);
});
poll();
