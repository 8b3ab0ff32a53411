// Polls the job's state, shows the state on the page, and sends the user's actions to the job.
// The diagnosis is a list of findings about what delays the job. "Sampling" is the switch "Sample
// data", which lets the job send the user's keys, values and error messages to the page.

import { showCharts } from "./charts.js";
import { showStep } from "./details.js";
import { byId, createElement, setText, showStatistics, updateList } from "./dom.js";
import { formatBytes, formatCount, formatTimeOfDay } from "./format.js";
import { showGraph } from "./graph.js";

const POLL_INTERVAL_MILLIS = 500;
const HTTP_UNAUTHORIZED = 401;

/** The first entry of the diagnosis when no finding is a problem. */
const NO_PROBLEMS = {
  step: { name: "" },
  text: "No problems found.",
  help: null,
  is_problem: false,
};

/**
 * The latest state that the job has sent.
 * @type {State | undefined}
 */
let latestState;
/** The index of the selected step, or -1 before the first state arrives. */
let selectedStep = -1;

// The access token from the printed URL is kept for this tab, and removed from the address bar.
const urlToken = new URLSearchParams(location.search).get("token");
if (urlToken) {
  sessionStorage.setItem("token", urlToken);
  history.replaceState(null, "", location.pathname);
}

/**
 * Sends a request with the token. Returns undefined if the job cannot be reached.
 * @param {string} method
 * @param {string} path
 */
function request(method, path) {
  const token = sessionStorage.getItem("token") ?? "";
  const headers = { "X-Panewise": "1", Authorization: `Bearer ${token}` };
  return fetch(path, { method, headers }).catch(() => undefined);
}

/**
 * Asks the job to perform an action, and shows the outcome.
 * @param {string} action
 * @param {Record<string, string>} query
 * @param {string} successMessage
 */
async function sendAction(action, query = {}, successMessage = "") {
  const response = await request("POST", `api/${action}?${new URLSearchParams(query)}`);
  if (!response) {
    setText(byId("message"), "The job cannot be reached.");
  } else if (response.ok) {
    setText(byId("message"), successMessage);
  } else {
    setText(byId("message"), await response.text());
  }
}

/**
 * Asks the job to record the elements and panes of one key in the selected step.
 * @param {string} key
 */
function traceKey(key) {
  sendAction("trace", { step: latestState?.steps[selectedStep].name ?? "", key });
}

/** @param {number} index */
function selectStep(index) {
  selectedStep = index;
  if (latestState) showState(latestState);
}

/**
 * Shows lines in the list that has this ID, or `placeholder` if there are no lines.
 * @param {string} id
 * @param {string[]} lines
 * @param {string} placeholder
 */
function showLog(id, lines, placeholder) {
  const items = lines.length > 0 ? lines : [placeholder];
  updateList(byId(id), items, () => createElement("li", ""), setText);
}

/** @param {string} status */
function showStatus(status) {
  setText(byId("status"), status);
  byId("status").dataset.status = status;
}

/** @param {State} state */
function showHeader(state) {
  document.title = `${state.name} · Panewise`;
  setText(byId("name"), state.name ?? "");
  showStatus(state.status);
  showStatistics("totals", [
    { label: "Read", value: formatCount(state.read) },
    { label: "Written", value: formatCount(state.written) },
    { label: "Late", value: formatCount(state.late) },
    { label: "Dropped", value: formatCount(state.dropped) },
    { label: "Rejected", value: formatCount(state.rejected) },
  ]);
  byId("savepoint").disabled = !state.has_checkpoints;
}

function createFindingItem() {
  const stepName = createElement("b", "");
  const text = createElement("span", "");
  const help = createElement("span", "muted");
  return createElement("li", "finding", stepName, " ", text, " ", help);
}

/** @param {Finding[]} findings */
function showFindings(findings) {
  const hasProblem = findings.some((finding) => finding.is_problem);
  const entries = hasProblem ? findings : [NO_PROBLEMS, ...findings];
  updateList(byId("findings"), entries, createFindingItem, (item, finding) => {
    const [stepName, text, help] = item.children;
    item.dataset.problem = String(finding.is_problem);
    setText(stepName, finding.step.name ? `${finding.step.name}:` : "");
    setText(text, finding.step.name ? `${finding.text}.` : finding.text);
    setText(help, finding.help ? `Help: ${finding.help}.` : "");
  });
}

/** @param {State} state */
function showCheckpoints(state) {
  const lines = state.checkpoints.map(
    ({ time, id, bytes }) => `${formatTimeOfDay(time)}  checkpoint ${id}, ${formatBytes(bytes)}`,
  );
  const placeholder = state.has_checkpoints ? "None yet." : "The job has no --checkpoint-dir.";
  showLog("checkpoints", lines.reverse(), placeholder);
}

/** @param {State} state */
function showErrorsAndNotices(state) {
  const hint = "The message may quote your data. Turn on “Sample data” to see the message.";
  const errors = state.errors.map((error) => {
    const text = error.text ?? `${error.kind} in ${error.step ?? "the job"}. ${hint}`;
    return `${formatTimeOfDay(error.time)}  ${text}`;
  });
  const notices = [...state.notices];
  showLog("errors", [...errors.reverse(), ...notices.reverse()], "None.");
}

/** @param {State} state */
function showState(state) {
  if (!state.steps[selectedStep]) {
    const firstGrouping = state.steps.findIndex((step) => step.has_panes);
    selectedStep = Math.max(0, firstGrouping);
  }
  showHeader(state);
  showFindings(state.findings);
  showGraph(state, selectedStep, selectStep);
  showStep(state, selectedStep, traceKey);
  showCharts(state.history);
  showCheckpoints(state);
  showErrorsAndNotices(state);
  const metrics = state.metrics.map(({ name, value }) => ({ label: name, value }));
  byId("user-metrics").hidden = metrics.length === 0;
  showStatistics("metrics", metrics);
}

/** Fetches and shows the job's state, and schedules the next poll. */
async function poll() {
  const response = await request("GET", "api/state");
  /** @type {State | undefined} */
  const state = response?.ok ? await response.json().catch(() => undefined) : undefined;
  const needsToken = response?.status === HTTP_UNAUTHORIZED;
  byId("login").hidden = !needsToken;
  setTimeout(poll, POLL_INTERVAL_MILLIS);
  if (!state) {
    showStatus(needsToken ? "token required" : "ended or unreachable");
    return;
  }
  // The checkbox is set only on a change, so that a poll does not undo the user's click.
  if (state.sampling !== latestState?.sampling) byId("sampling").checked = state.sampling;
  latestState = state;
  showState(state);
}

byId("sampling").addEventListener("change", () => {
  sendAction("sampling", { on: String(byId("sampling").checked) });
});
byId("savepoint").addEventListener("click", () => {
  sendAction("savepoint", {}, "The savepoint has been written.");
});
byId("drain").addEventListener("click", () => {
  if (confirm("Fire every window and finish the job permanently?")) sendAction("drain");
});
byId("stop").addEventListener("click", () => {
  if (confirm("Stop the job without firing its open windows?")) sendAction("stop");
});
byId("trace-form").addEventListener("submit", (event) => {
  event.preventDefault();
  traceKey(byId("key").value);
});
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value);
});
poll();
