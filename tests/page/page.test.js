// Tests the web page in Chromium, and checks /metrics with promtool. Both programs must be on the
// PATH. The variable PROGRAMS names the build folder that has `panewise` and `examples/flights`.
// Screenshots are saved in that folder.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { gunzipSync } from "node:zlib";
import { chromium } from "playwright-core";

const programs = process.env.PROGRAMS ?? "target/debug";
const executablePath = execFileSync("which", ["chromium"], { encoding: "utf8" }).trim();
const browser = await chromium.launch({
  executablePath,
  args: ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
});
after(() => browser.close());

// Every third flight gets the tail number "<script>", which is both a hot key and markup.
const csv = gunzipSync(readFileSync("examples/data/flights-week.csv.gz")).toString();
const rows = csv.trimEnd().split("\n").map((row) => row.split(","));
const tailNumberColumn = rows[0].indexOf("tailnum");
const flights = rows
  .map((row, index) => (index % 3 === 1 ? row.with(tailNumberColumn, "<script>") : row))
  .map((row) => `${row.join(",")}\n`)
  .join("");

/** Starts a job whose standard input stays open, and waits until the job prints its page's URL. */
async function startJob(context, program, args, env = {}) {
  const child = spawn(`${programs}/${program}`, [...args, "--ui", "0"], {
    env: { ...process.env, ...env },
  });
  const job = { child, stdout: "", stderr: "", ended: once(child, "close") };
  context.after(() => child.kill("SIGKILL"));
  child.stdout.on("data", (text) => {
    job.stdout += text;
  });
  child.stderr.on("data", (text) => {
    job.stderr += text;
  });
  // The job may stop before it has read all its input.
  child.stdin.on("error", () => {});
  child.stdin.write(flights);
  job.url = await waitUntil(() => job.stderr.match(/http:\S+/)?.[0]);
  return job;
}

/** Calls `condition` until it returns a truthy value, and returns that value. */
async function waitUntil(condition) {
  for (let tries = 0; tries < 600; tries++) {
    const result = await condition();
    if (result) return result;
    await sleep(100);
  }
  assert.fail(`timed out waiting for: ${condition}`);
}

/** Opens a page. The test fails if the page throws an error or sends a request to another site. */
async function openPage(context, url) {
  const page = await browser.newPage({ viewport: { width: 1360, height: 1000 } });
  const errors = [];
  page.on("pageerror", (error) => errors.push(error.message));
  page.on("request", (request) => {
    const target = request.url();
    const isAllowed = target.startsWith(`${new URL(url).origin}/`) || target.startsWith("data:");
    if (!isAllowed) errors.push(target);
  });
  context.after(async () => {
    await page.close();
    assert.deepEqual(errors, []);
  });
  await page.goto(url);
  return page;
}

/** Returns the number that has this label in the page's header. */
async function headerCount(page, label) {
  const text = await page.locator(`#totals dt:text-is("${label}") + dd`).textContent();
  return Number(text.replaceAll(",", ""));
}

/** Returns the value of one sample in the text of /metrics. */
function metricValue(text, name) {
  return Number(text.match(new RegExp(`^panewise_${name} (.*)$`, "m"))?.[1]);
}

test("the counts move, and a key is shown as text once sampling is on", async (context) => {
  const job = await startJob(context, "examples/flights", ["rotation-sizes", "--stream", "--rate", "200", "--input", "-", "--parallelism", "2"]);
  const page = await openPage(context, job.url);
  const before = await waitUntil(() => headerCount(page, "Read"));
  await waitUntil(async () => (await headerCount(page, "Read")) > before + 400);
  await page.getByText(/one key has 3\d%/).waitFor();
  assert.ok(!(await page.locator("body").innerText()).includes("<script>"));

  await page.getByLabel("Sample data").press("Space");
  await page.getByRole("button", { name: /^<script> \d+%$/ }).press("Enter");
  await page.getByText("Panes of <script>").waitFor();
  await waitUntil(async () => /early +\+/.test(await page.locator("#trace-table").textContent()));
  await waitUntil(() => page.locator("#trace-picture").evaluate((picture) => picture.naturalWidth > 500));
  assert.equal(await page.locator("script").count(), 1);
  for (const colorScheme of ["light", "dark"]) {
    await page.emulateMedia({ colorScheme });
    await sleep(600);
    await page.screenshot({ path: `${programs}/page-${colorScheme}.png`, fullPage: true });
  }

  await page.locator(".step[aria-pressed=true]").press("Home");
  await page.keyboard.press("ArrowDown");
  assert.equal(await page.locator("#step-name").textContent(), "window_into");
  page.once("dialog", (dialog) => dialog.accept());
  await page.getByRole("button", { name: "Stop" }).press("Enter");
  assert.equal((await job.ended)[0], 130);
  await page.getByText("ended or unreachable").waitFor();
});

test("the metrics are valid, need the token, and agree with the input and output", async (context) => {
  const token = "only-for-tests-0123456789";
  const job = await startJob(context, "examples/flights", ["hourly-late", "--panes", "--input", "-"], { PANEWISE_UI_TOKEN: token });
  const get = (path, bearer) => fetch(job.url + path, { headers: { Authorization: `Bearer ${bearer}` } });
  const statuses = await Promise.all(["metrics", "api/state", "healthz"].map(async (path) => (await get(path, "wrong")).status));
  assert.deepEqual(statuses, [401, 401, 200]);

  const metrics = await waitUntil(async () => {
    const text = await (await get("metrics", token)).text();
    const isAllRead = metricValue(text, "read_total") === rows.length - 1 && text.includes('symptom="silent_split"');
    const isAllPrinted = metricValue(text, "written_total") === job.stdout.split("\n").length - 2;
    return isAllRead && isAllPrinted ? text : undefined;
  });
  execFileSync("promtool", ["check", "metrics"], { input: metrics });
  execFileSync("promtool", ["check", "rules", "examples/alerts.yml"]);
  for (const [name] of readFileSync("examples/alerts.yml", "utf8").matchAll(/panewise_\w+/g)) {
    assert.ok(metrics.includes(`TYPE ${name} `), name);
  }

  const page = await openPage(context, job.url);
  await page.getByLabel("This job needs its token").fill(token);
  await page.keyboard.press("Enter");
  await page.getByText("would have kept 99% of all").waitFor();
  job.child.stdin.end();
  await job.ended;
  const dropped = metricValue(metrics, 'step_dropped_total{step="hourly/aggregate_per_key"}');
  assert.ok(dropped > 0 && job.stderr.includes(`dropped ${dropped}, rejected 0`), job.stderr);
});
