// Formats numbers, sizes and times as text.

/** @typedef {{ size: number, name: string }} Unit */

/** @type {Unit[]} */
const BYTE_UNITS = [
  { size: 2 ** 30, name: "GiB" },
  { size: 2 ** 20, name: "MiB" },
  { size: 1024, name: "KiB" },
  { size: 1, name: "B" },
];

/** @type {Unit[]} */
const TIME_UNITS = [
  { size: 31557600, name: "years" },
  { size: 86400, name: "days" },
  { size: 3600, name: "h" },
  { size: 60, name: "min" },
  { size: 1, name: "s" },
];

const compactFormat = new Intl.NumberFormat("en", {
  notation: "compact",
  maximumSignificantDigits: 3,
});

/** @param {number} count */
export const formatCount = (count) => count.toLocaleString("en");

/** @param {number} perSecond */
export const formatRate = (perSecond) => `${compactFormat.format(perSecond)}/s`;

/** @param {number} share A number from 0 to 1. */
export const formatPercent = (share) => `${Math.round(share * 100)}%`;

/** @param {number} millis Milliseconds since the epoch. */
export const formatTimeOfDay = (millis) => new Date(millis).toLocaleTimeString("en-GB");

/** @param {number} bytes */
export const formatBytes = (bytes) => formatWithUnit(bytes, BYTE_UNITS);

/** @param {number} seconds */
export const formatDuration = (seconds) => formatWithUnit(seconds, TIME_UNITS);

/**
 * Formats an amount with three significant digits, in the largest unit that the amount reaches.
 * @param {number} amount
 * @param {Unit[]} units The units, largest first.
 */
function formatWithUnit(amount, units) {
  const unit = units.find(({ size }) => amount >= size) ?? units[units.length - 1];
  return `${Number((amount / unit.size).toPrecision(3))} ${unit.name}`;
}
