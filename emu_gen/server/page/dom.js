/** Small helpers for elements. Text always goes in as text, and never as markup. */

import { openDialog } from "./dialogs.js";

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} type
 * @returns {T}
 */
export function byId(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) throw new TypeError(`#${id} is not a ${type.name}`);
  return found;
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Partial<HTMLElementTagNameMap[K]>} [properties]
 * @param {...(Node | string)} children
 * @returns {HTMLElementTagNameMap[K]}
 */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** @param {string} name A symbol of index.html, without its prefix. */
function icon(name) {
  const namespace = "http://www.w3.org/2000/svg";
  const svg = document.createElementNS(namespace, "svg");
  svg.setAttribute("aria-hidden", "true");
  const use = svg.appendChild(document.createElementNS(namespace, "use"));
  use.setAttribute("href", `#icon-${name}`);
  return svg;
}

/**
 * A button with an icon. Where room is short, the style sheets hide its label.
 * @param {string} iconName
 * @param {string} label
 * @param {() => unknown} onclick
 */
export function button(iconName, label, onclick) {
  const properties = { title: label, ariaLabel: label, onclick };
  const text = element("span", {}, label);
  return element("button", { type: "button", ...properties }, icon(iconName), text);
}

/**
 * Fills a list with the lines that are not empty. Screen readers announce it only if it changes.
 * @param {HTMLElement} list
 * @param {string[]} lines
 */
export function showLines(list, lines) {
  if (list.textContent === lines.join("")) return;
  list.replaceChildren(...lines.filter(Boolean).map((line) => element("li", {}, line)));
}

/** @type {WeakMap<Blob, string>} */
const urls = new WeakMap();

/** @param {Blob} blob */
export function urlOf(blob) {
  const url = urls.get(blob) ?? URL.createObjectURL(blob);
  urls.set(blob, url);
  return url;
}

/**
 * @param {HTMLElement} target
 * @param {ScrollLogicalPosition} [block]
 */
export function reveal(target, block = "nearest") {
  const still = matchMedia("(prefers-reduced-motion: reduce)").matches;
  target.scrollIntoView({ block, behavior: still ? "instant" : "smooth" });
}

let toastTimer = 0;

/**
 * Shows a short message at the bottom of the window.
 * @param {string} text
 * @param {() => unknown} [undo]
 */
export function toast(text, undo) {
  const box = byId("toast", HTMLElement);
  // A dialog covers all that is not inside it.
  const parent = openDialog() ?? document.body;
  if (box.parentNode !== parent) parent.append(box);
  const close = () => box.replaceChildren();
  box.replaceChildren(element("span", {}, text));
  if (undo) box.append(element("button", { onclick: () => [close(), undo()] }, "Undo"));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(close, (undo ? 10_000 : 3000) + 40 * text.length);
}
