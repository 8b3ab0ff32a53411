// Numbers as text, and text into the page. Nothing is ever parsed as markup.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} number */
export const whole = (number) => number.toLocaleString("en");
/** @param {number} number */
export const rate = (number) => `${compact.format(number)}/s`;
/** @param {number} share */
export const percent = (share) => `${Math.round(share * 100)}%`;
/** @param {number} millis */
export const clock = (millis) => new Date(millis).toLocaleTimeString("en-GB");

/** @param {number} number @param {[number, string][]} units from the largest */
function scaled(number, units) {
  const [size, unit] = units.find(([size]) => number >= size) ?? units[units.length - 1];
  return `${Number((number / size).toPrecision(3))} ${unit}`;
}

/** @param {number} count */
export const bytes = (count) => scaled(count, [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [1024, "KiB"], [1, "B"]]);
/** @param {number} seconds */
export const span = (seconds) => scaled(seconds, [[31557600, "years"], [86400, "days"], [3600, "h"], [60, "min"], [1, "s"]]);

/** @param {string} id */
export const byId = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/** @param {string} tag @param {string} className @param {...(Node | string)} children */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/** @param {string} tag @param {Record<string, string | number>} attributes */
export function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  return made;
}

/** Leaves text that is the same alone, so that a selection lasts. @param {Element} node @param {string} text */
export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/**
 * Gives a list a child for each item. It keeps those that it has, and so the focus and the scrolling.
 * @template T
 * @param {HTMLElement} list
 * @param {T[]} items
 * @param {() => HTMLElement} make
 * @param {(node: HTMLElement, item: T) => void} update
 */
export function fill(list, items, make, update) {
  while (list.children.length > items.length) list.lastElementChild?.remove();
  for (const [index, item] of items.entries()) {
    update(/** @type {HTMLElement} */ (list.children[index] ?? list.appendChild(make())), item);
  }
}

/** @param {string} id @param {[string, string][]} pairs */
export function figures(id, pairs) {
  fill(byId(id), pairs, () => element("div", "", element("dt", ""), element("dd", "")), (node, [name, value]) => {
    write(node.children[0], name);
    write(node.children[1], value);
  });
}
