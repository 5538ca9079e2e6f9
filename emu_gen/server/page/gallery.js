/** The gallery of everything made in this browser, and the dialog that shows one work. */

import { button, byId, element, toast, urlOf } from "./dom.js";
import { thumbnailOf } from "./pictures.js";
import { deleteWork, loadWorks, saveWork, watchOtherTabs } from "./storage.js";
import { counted, TASK_NAMES } from "./wording.js";
import { WorkView } from "./work-view.js";

/** @import { Work } from "./types.js" */

const PAGE_SIZE = 48;

const list = byId("gallery-list", HTMLElement);
const count = byId("gallery-count", HTMLElement);
const moreButton = byId("gallery-more", HTMLButtonElement);
const viewer = byId("viewer", HTMLDialogElement);

/** @type {Map<string, {work: Work, card?: HTMLElement}>} */
const entries = new Map();
let limit = PAGE_SIZE;
let viewed = "";

function newestFirst() {
  return [...entries.values()].sort((a, b) => (a.work.id < b.work.id ? 1 : -1));
}

export async function openGallery() {
  watchOtherTabs(update);
  try {
    for (const work of await loadWorks()) entries.set(work.id, { work });
    render();
  } catch {
    count.textContent = "This browser does not let the page keep anything. Download what you need.";
  }
}

/**
 * Adds the work, or brings it up to date. Raises if the browser cannot store it.
 * @param {Work} work
 */
export async function keep(work) {
  const picture = work.parts.find((part) => part.kind === "picture");
  if (picture) work.thumbnail ??= await thumbnailOf(picture.file);
  await saveWork(work);
  update(work.id, work);
  // Without this, a browser that is short of space may delete the gallery unasked.
  if (entries.size === 1) navigator.storage?.persist?.();
}

/**
 * @param {string} id
 * @param {Work | undefined} work
 */
function update(id, work) {
  entries.get(id)?.card?.remove();
  if (work) entries.set(id, { work });
  else entries.delete(id);
  render();
}

function render() {
  const all = newestFirst();
  for (const entry of all.slice(limit)) entry.card?.remove();
  for (const [index, entry] of all.slice(0, limit).entries()) {
    entry.card ??= card(entry.work);
    // Cards that are in place are left alone, so that they keep the keyboard's focus.
    if (list.children[index] !== entry.card)
      list.insertBefore(entry.card, list.children[index] ?? null);
  }
  moreButton.hidden = all.length <= limit;
  count.textContent = all.length
    ? `${counted(all.length, "result")}, kept in this browser`
    : "What you make is kept here, in this browser.";
}

/** @param {Work} work */
function card(work) {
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
  return element("li", {}, open);
}

/** @param {Work} work */
function view(work) {
  viewed = work.id;
  const shown = new WorkView(work);
  shown.finish([button("delete", "Delete", () => remove(work))]);
  const when = new Date(work.created).toLocaleString([], {
    dateStyle: "medium",
    timeStyle: "short",
  });
  byId("viewer-title", HTMLElement).textContent = work.draft.fields.prompt ?? "";
  byId("viewer-about", HTMLElement).textContent = `${work.model} · ${when}`;
  const hadFocus = byId("viewer-body", HTMLElement).contains(document.activeElement);
  byId("viewer-body", HTMLElement).replaceChildren(shown.root);
  if (!viewer.open) viewer.showModal();
  if (hadFocus) closeButton.focus();
}

/** @param {number} offset */
function step(offset) {
  const all = newestFirst();
  const next = all[all.findIndex(({ work }) => work.id === viewed) + offset];
  if (next) view(next.work);
}

/** @param {Work} work */
async function remove(work) {
  viewer.close();
  await deleteWork(work.id);
  update(work.id, undefined);
  byId("gallery", HTMLElement).focus({ preventScroll: true });
  toast("Deleted from the gallery.", () => keep(work));
}

const closeButton = button("close", "Close", () => viewer.close());
closeButton.autofocus = true;
byId("viewer-buttons", HTMLElement).append(
  button("left", "Newer", () => step(-1)),
  button("right", "Older", () => step(1)),
  closeButton,
);
viewer.onkeydown = ({ key, target }) => {
  if (target instanceof HTMLInputElement) return; // The arrows move its slider.
  if (key === "ArrowLeft" || key === "ArrowRight") step(key === "ArrowLeft" ? -1 : 1);
};
viewer.onclick = ({ target }) => target === viewer && viewer.close(); // the backdrop
moreButton.onclick = () => {
  limit += PAGE_SIZE;
  render();
};
