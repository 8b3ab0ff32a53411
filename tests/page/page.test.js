// The page in Chromium, and /metrics under promtool. Both must be on the PATH, and PROGRAMS is the build folder with `panewise` and
// `examples/flights`. Screenshots go to that folder.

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
const browser = await chromium.launch({ executablePath, args: ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"] });
after(() => browser.close());

// Every third flight is flown by one aircraft with a bad name.
const rows = gunzipSync(readFileSync("examples/data/flights-week.csv.gz")).toString().trimEnd().split("\n").map((row) => row.split(","));
const tailnum = rows[0].indexOf("tailnum");
const flights = `${rows.map((row, number) => (number % 3 === 1 ? row.with(tailnum, "<script>") : row).join(",")).join("\n")}\n`;

/** Starts a job whose standard input stays open, and waits for its page. */
async function start(context, program, args, env = {}) {
  const child = spawn(`${programs}/${program}`, [...args, "--ui", "0"], { env: { ...process.env, ...env } });
  const job = { child, printed: "", said: "", ended: once(child, "close") };
  context.after(() => child.kill("SIGKILL"));
  for (const [stream, name] of [[child.stdout, "printed"], [child.stderr, "said"]]) {
    stream.on("data", (text) => {
      job[name] += text;
    });
  }
  child.stdin.on("error", () => {}).write(flights);
  job.url = await until(() => job.said.match(/http:\S+/)?.[0]);
  return job;
}

async function until(look) {
  for (let tries = 0; tries < 600; tries++) {
    const seen = await look();
    if (seen) return seen;
    await sleep(100);
  }
  assert.fail(`it has not happened: ${look}`);
}

async function open(context, url) {
  const page = await browser.newPage({ viewport: { width: 1360, height: 1000 } });
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("request", (request) => request.url().startsWith(`${new URL(url).origin}/`) || request.url().startsWith("data:") || faults.push(request.url()));
  context.after(async () => {
    await page.close();
    assert.deepEqual(faults, []);
  });
  await page.goto(url);
  return page;
}

const count = async (page, name) => Number((await page.locator(`#totals dt:text-is("${name}") + dd`).textContent()).replaceAll(",", ""));

test("the counts move, and a key is shown as text once sampling is on", async (context) => {
  const job = await start(context, "examples/flights", ["rotation-sizes", "--stream", "--rate", "200", "--input", "-", "--parallelism", "2"]);
  const page = await open(context, job.url);
  const before = await until(() => count(page, "Read"));
  await until(async () => (await count(page, "Read")) > before + 400);
  await page.getByText(/one key has 3\d%/).waitFor();
  assert.ok(!(await page.locator("body").innerText()).includes("<script>"));

  await page.getByLabel("Sample data").press("Space");
  await page.getByRole("button", { name: /^<script> \d+%$/ }).press("Enter");
  await page.getByText("Panes of <script>").waitFor();
  await until(async () => /early +\+/.test(await page.locator("#trace-table").textContent()));
  await until(() => page.locator("#trace-picture").evaluate((picture) => picture.naturalWidth > 500));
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
  await page.getByText("ended, or out of reach").waitFor();
});

test("the metrics are valid, need the token, and agree with the input and output", async (context) => {
  const token = "only-for-tests-0123456789";
  const job = await start(context, "examples/flights", ["hourly-late", "--panes", "--input", "-"], { PANEWISE_UI_TOKEN: token });
  const get = (path, bearer) => fetch(job.url + path, { headers: { Authorization: `Bearer ${bearer}` } });
  const statuses = await Promise.all(["metrics", "api/state", "healthz"].map(async (path) => (await get(path, "wrong")).status));
  assert.deepEqual(statuses, [401, 401, 200]);

  const value = (text, name) => Number(text.match(new RegExp(`^panewise_${name} (.*)$`, "m"))?.[1]);
  const metrics = await until(async () => {
    const text = await (await get("metrics", token)).text();
    const isDone = value(text, "read_total") === rows.length - 1 && text.includes('symptom="silent_split"');
    return isDone && value(text, "written_total") === job.printed.split("\n").length - 2 && text;
  });
  execFileSync("promtool", ["check", "metrics"], { input: metrics });
  execFileSync("promtool", ["check", "rules", "examples/alerts.yml"]);
  for (const [name] of readFileSync("examples/alerts.yml", "utf8").matchAll(/panewise_\w+/g)) assert.ok(metrics.includes(`TYPE ${name} `), name);

  const page = await open(context, job.url);
  await page.getByLabel("This job needs its token").fill(token);
  await page.keyboard.press("Enter");
  await page.getByText("would have kept 99% of all").waitFor();
  job.child.stdin.end();
  await job.ended;
  const dropped = value(metrics, 'step_dropped_total{step="hourly/aggregate_per_key"}');
  assert.ok(dropped > 0 && job.said.includes(`dropped ${dropped}, rejected 0`), job.said);
});
