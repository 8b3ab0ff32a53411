// The job's last minutes as lines.

import { byId, element, fill, rate, shape, span, whole, write } from "./text.js";

/** @typedef {"read" | "written" | "watermark_lag" | "source_lag"} Series */
/** @type {{ title: string, series: Series[], text: (value: number) => string }[]} */
const CHARTS = [
  { title: "Read, and written", series: ["read", "written"], text: rate },
  { title: "Watermark lag", series: ["watermark_lag"], text: span },
  { title: "Source lag", series: ["source_lag"], text: whole },
];

function frame() {
  const card = element("div", "card chart", element("h2", ""), element("p", ""));
  card.append(shape("svg", { viewBox: "0 -4 100 108", preserveAspectRatio: "none", "aria-hidden": "true" }));
  card.append(element("small", ""));
  return card;
}

/** @param {Point[]} history */
export function showCharts(history) {
  const [first, last] = [history[0], history.at(-1)];
  if (!last) return;
  const width = Math.max(last.time - first.time, 1);
  fill(byId("charts"), CHARTS, frame, (card, { title, series, text }) => {
    const [heading, now, picture, scale] = card.children;
    const values = series.flatMap((name) => history.map((point) => point[name])).filter((value) => value !== null);
    // A replay is years behind, and only its change says anything.
    const [least, most] = [series[0] === "watermark_lag" ? Math.min(...values) : 0, Math.max(...values)];
    const line = (/** @type {Series} */ name) => {
      const points = history.flatMap((point) => {
        const value = point[name];
        return value === null ? [] : [`${((point.time - first.time) / width) * 100} ${100 - ((value - least) / (most - least || 1)) * 100}`];
      });
      return shape("path", { d: points.length > 0 ? `M${points.join("L")}` : "" });
    };
    write(heading, title);
    write(now, series.map((name) => (last[name] === null ? "not known" : text(last[name]))).join(", and "));
    write(scale, values.length > 0 ? `a range of ${text(most - least)} over ${span(width / 1000)}` : "\u00a0");
    picture.replaceChildren(...series.map(line));
  });
}
