// Draws the job's last few minutes as line charts.

import { byId, createElement, createSvgElement, setText, updateList } from "./dom.js";
import { formatCount, formatDuration, formatRate } from "./format.js";

/**
 * One line of a chart: a field of the history's points, and the label of the field's latest value.
 * @typedef {{ field: "read" | "written" | "watermark_lag" | "source_lag", label?: string }} Series
 */

/**
 * @typedef {object} Chart
 * @property {string} title
 * @property {Series[]} series
 * @property {(value: number) => string} format
 * @property {boolean} startsAtZero Whether the y axis starts at zero, and not at the lowest value.
 */

/** @type {Chart[]} */
const CHARTS = [
  {
    title: "Throughput",
    series: [
      { field: "read", label: "read" },
      { field: "written", label: "written" },
    ],
    format: formatRate,
    startsAtZero: true,
  },
  // When old data is replayed, the watermark lags by years, and only the lag's change is useful.
  {
    title: "Watermark lag",
    series: [{ field: "watermark_lag" }],
    format: formatDuration,
    startsAtZero: false,
  },
  {
    title: "Source lag",
    series: [{ field: "source_lag" }],
    format: formatCount,
    startsAtZero: true,
  },
];

/** The caption of an empty chart. It keeps the caption's height. */
const NO_BREAK_SPACE = "\u00a0";

/** Creates an empty chart. Both coordinates of its plot run from 0 to 100. */
function createCard() {
  const plot = createSvgElement("svg", {
    viewBox: "0 -4 100 108",
    preserveAspectRatio: "none",
    "aria-hidden": "true",
  });
  const heading = createElement("h2", "");
  const latestValues = createElement("p", "");
  const caption = createElement("small", "");
  return createElement("div", "card chart", heading, latestValues, plot, caption);
}

/**
 * @param {HTMLElement} card
 * @param {Chart} chart
 * @param {HistoryPoint[]} history At least one point, oldest first.
 */
function updateCard(card, { title, series, format, startsAtZero }, history) {
  const first = history[0];
  const last = history[history.length - 1];
  const millis = Math.max(last.time - first.time, 1);
  const values = series
    .flatMap(({ field }) => history.map((point) => point[field]))
    .filter((value) => value !== null);
  const min = startsAtZero ? 0 : Math.min(...values);
  const range = Math.max(...values) - min;

  const lines = series.map(({ field }) => {
    const coordinates = [];
    for (const point of history) {
      const value = point[field];
      if (value === null) continue;
      const x = ((point.time - first.time) / millis) * 100;
      const y = 100 - ((value - min) / (range || 1)) * 100;
      coordinates.push(`${x} ${y}`);
    }
    const path = coordinates.length > 0 ? `M${coordinates.join("L")}` : "";
    return createSvgElement("path", { d: path });
  });
  const latestTexts = series.map(({ field, label }) => {
    const value = last[field];
    const text = value === null ? "unknown" : format(value);
    return label ? `${text} ${label}` : text;
  });

  const [heading, latestValues, plot, caption] = card.children;
  setText(heading, title);
  setText(latestValues, latestTexts.join(", "));
  plot.replaceChildren(...lines);
  if (values.length > 0) {
    setText(caption, `Range: ${format(range)} in the last ${formatDuration(millis / 1000)}`);
  } else {
    setText(caption, NO_BREAK_SPACE);
  }
}

/** @param {HistoryPoint[]} history */
export function showCharts(history) {
  if (history.length === 0) return;
  updateList(byId("charts"), CHARTS, createCard, (card, chart) => updateCard(card, chart, history));
}
