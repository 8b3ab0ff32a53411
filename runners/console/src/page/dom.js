// Creates and updates the page's elements. Text is never parsed as markup.

/** @typedef {{ label: string, value: string }} Statistic */

/**
 * Returns the element with this ID. It is typed as an input, so that callers need no cast.
 * @param {string} id
 */
export const byId = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/**
 * @param {string} tag
 * @param {string} className
 * @param {...(Node | string)} children
 */
export function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 */
export function createSvgElement(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) {
    element.setAttribute(name, String(value));
  }
  return element;
}

/**
 * Sets an element's text. Unchanged text is left alone, so that the user's selection survives.
 * @param {Element} element
 * @param {string} text
 */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Gives a list one child for each item. Existing children are reused, which preserves the focus
 * and the scroll position.
 * @template T
 * @param {HTMLElement} list
 * @param {T[]} items
 * @param {() => HTMLElement} createChild
 * @param {(child: HTMLElement, item: T) => void} updateChild
 */
export function updateList(list, items, createChild, updateChild) {
  while (list.children.length > items.length) list.lastElementChild?.remove();
  while (list.children.length < items.length) list.append(createChild());
  for (const [index, item] of items.entries()) {
    updateChild(/** @type {HTMLElement} */ (list.children[index]), item);
  }
}

/**
 * Shows labelled values in the description list that has this ID.
 * @param {string} id
 * @param {Statistic[]} statistics
 */
export function showStatistics(id, statistics) {
  const createEntry = () =>
    createElement("div", "", createElement("dt", ""), createElement("dd", ""));
  updateList(byId(id), statistics, createEntry, (entry, { label, value }) => {
    const [term, description] = entry.children;
    setText(term, label);
    setText(description, value);
  });
}
