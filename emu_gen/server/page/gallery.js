/** The gallery of everything made in this browser: its cards, searching, selecting and deleting. */

import { openDialog } from "./dialogs.js";
import { button, byId, element, urlOf } from "./dom.js";
import { downloadAll } from "./download.js";
import { thumbnailOf } from "./pictures.js";
import { deleteWorks, loadWorks, saveWorks, updateWork, watchWorks } from "./storage.js";
import { refreshViewer, setUpViewer, view } from "./viewer.js";
import { counted, TASK_NAMES } from "./wording.js";

/** @import { Work } from "./types.js" */

const PAGE_SIZE = 48;

const gallery = byId("gallery", HTMLElement);
const list = byId("gallery-list", HTMLElement);
const count = byId("gallery-count", HTMLElement);
const search = byId("gallery-search", HTMLInputElement);
const selectAll = byId("gallery-all", HTMLInputElement);
const moreButton = byId("gallery-more", HTMLButtonElement);

/** @type {Map<string, {work: Work, card?: HTMLElement, isSelected?: boolean}>} */
const entries = new Map();
/** @type {Work[][]} Each deletion of this visit, the last one at the end. */
const deletions = [];
let limit = PAGE_SIZE;

/** The entries whose prompt has every word of the search, the newest first. */
function found() {
  const words = search.value.toLowerCase().split(/\s+/);
  return [...entries.values()]
    .filter(({ work }) => {
      const prompt = work.draft.fields.prompt?.toLowerCase() ?? "";
      return words.every((word) => prompt.includes(word));
    })
    .sort((a, b) => (a.work.id < b.work.id ? 1 : -1));
}

/** A work that the search hides is never deleted unseen. */
function selected() {
  return found().flatMap(({ work, isSelected }) => (isSelected ? work : []));
}

export async function openGallery() {
  watchWorks(update);
  try {
    for (const work of await loadWorks()) entries.set(work.id, { work });
    render();
  } catch {
    count.textContent = "This browser does not let the page keep anything. Download what you need.";
  }
}

/**
 * Stores the work. Raises if the browser cannot.
 * @param {Work} work
 * @param {boolean} wasKept Whether it was stored before. If it is deleted since, it stays deleted.
 */
export async function keep(work, wasKept) {
  const picture = work.parts.find((part) => part.kind === "picture");
  if (picture) work.thumbnail ??= await thumbnailOf(picture.file);
  await (wasKept ? updateWork(work) : saveWorks([work]));
  // Without this, a browser that is short of space may delete the gallery unasked.
  if (entries.size === 1) navigator.storage?.persist?.();
}

/** @param {Map<string, Work | undefined>} changes A work that is deleted has only its id. */
function update(changes) {
  for (const [id, work] of changes) {
    const { card, isSelected } = entries.get(id) ?? {};
    card?.remove();
    if (work) entries.set(id, { work, isSelected });
    else entries.delete(id);
  }
  render();
  refreshViewer(changes);
}

function render() {
  const matching = found();
  const cards = matching.slice(0, limit).map((entry) => {
    entry.card ??= card(entry);
    const box = entry.card.querySelector("input");
    if (box) box.checked = Boolean(entry.isSelected);
    return entry.card;
  });
  // Cards that are in place are left alone, so that they keep the keyboard's focus.
  for (const [index, one] of cards.entries()) {
    if (list.children[index] !== one) list.insertBefore(one, list.children[index] ?? null);
  }
  while (list.children.length > cards.length) list.lastChild?.remove();
  moreButton.hidden = matching.length <= limit;
  const chosen = matching.filter(({ isSelected }) => isSelected).length;
  selectAll.checked = chosen > 0 && chosen === matching.length;
  selectAll.indeterminate = chosen > 0 && !selectAll.checked;
  byId("gallery-tools", HTMLElement).hidden = entries.size === 0;
  byId("gallery-selection", HTMLElement).hidden = chosen === 0;
  for (const one of undoButtons) one.hidden = deletions.length === 0;
  count.textContent = summary(matching.length, chosen);
}

/**
 * @param {number} matching
 * @param {number} chosen
 */
function summary(matching, chosen) {
  const deleted = deletions.length ? ` · ${deletions.flat().length} deleted` : "";
  if (chosen) return `${chosen} of ${matching} selected${deleted}`;
  if (matching < entries.size) return `${matching} of ${counted(entries.size, "result")}${deleted}`;
  if (entries.size || deleted) return `${counted(matching, "result")} in this browser${deleted}`;
  return "What you make is kept here, in this browser.";
}

/** @param {{work: Work, isSelected?: boolean}} entry */
function card(entry) {
  const { work } = entry;
  const { prompt = "", task = "", seed } = work.draft.fields;
  const text = work.parts.flatMap((part) => (part.kind === "text" ? part.text : [])).join(" ");
  const face = work.thumbnail
    ? element("img", { src: urlOf(work.thumbnail), alt: "" })
    : element("span", { className: "quote", dir: "auto" }, text.slice(0, 300));
  const about = [TASK_NAMES[task], `Seed ${seed}`].filter(Boolean).join(" · ");
  const open = element(
    "button",
    { type: "button", title: prompt, onclick: () => view(work) },
    face,
    element("span", { className: "prompt", dir: "auto" }, prompt),
    element("span", { className: "about" }, about),
  );
  const box = element("input", { type: "checkbox", ariaLabel: `Select ${prompt}` });
  box.onchange = () => {
    entry.isSelected = box.checked;
    render();
  };
  return element("li", {}, open, element("label", {}, box));
}

/** @param {Work[]} works */
async function remove(works) {
  await deleteWorks(works.map(({ id }) => id));
  deletions.push(works);
  render();
  undoButtons[0]?.focus();
}

async function undo() {
  const works = deletions.pop() ?? [];
  try {
    await saveWorks(works);
  } catch (error) {
    deletions.push(works);
    throw error;
  }
  if (!deletions.length) (openDialog() ?? gallery).focus({ preventScroll: true });
}

/** @param {string} placeId */
function addUndoButton(placeId) {
  const made = button("undo", "Undo", undo);
  Object.assign(made, { title: "Undo the last deletion", hidden: true });
  byId(placeId, HTMLElement).prepend(made);
  return made;
}

setUpViewer({ works: () => found().map(({ work }) => work), remove });
const undoButtons = ["gallery-buttons", "viewer-buttons"].map(addUndoButton);
byId("gallery-selection", HTMLElement).append(
  button("download", "Download selected", () => downloadAll(selected())),
  button("delete", "Delete selected", () => remove(selected())),
);
search.oninput = () => {
  limit = PAGE_SIZE;
  render();
};
selectAll.onchange = () => {
  for (const entry of entries.values()) entry.isSelected = false;
  for (const entry of found()) entry.isSelected = selectAll.checked;
  render();
};
moreButton.onclick = () => {
  limit += PAGE_SIZE;
  render();
};
