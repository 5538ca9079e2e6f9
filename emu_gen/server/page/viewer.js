/** The dialog that shows one work of the gallery, with all its settings. */

import { showDialog } from "./dialogs.js";
import { button, byId, element, toast } from "./dom.js";
import { listSettings } from "./settings.js";
import { WorkView } from "./work-view.js";

/** @import { Work } from "./types.js" */

const viewer = byId("viewer", HTMLDialogElement);
const body = byId("viewer-body", HTMLElement);

/** @type {{works: () => Work[], remove: (works: Work[]) => unknown}} */
let gallery;
let viewedId = "";
let isPressedOutside = false;

/** @param {typeof gallery} given */
export function setUpViewer(given) {
  gallery = given;
}

/** @param {Work} work */
export function view(work) {
  const isAnother = work.id !== viewedId;
  viewedId = work.id;
  const prompt = work.draft.fields.prompt ?? "";
  const shown = new WorkView(work);
  const remove = () => {
    viewer.close();
    return gallery.remove([work]);
  };
  shown.finish([button("delete", "Delete", remove)]);
  const when = new Date(work.created).toLocaleString([], {
    dateStyle: "medium",
    timeStyle: "short",
  });
  byId("viewer-title", HTMLElement).textContent = prompt;
  byId("viewer-about", HTMLElement).textContent = `${work.model} · ${when}`;
  const settings = listSettings(work).map(([label, value]) =>
    element("li", {}, element("span", {}, `${label}: `), value),
  );
  const hadFocus = body.contains(document.activeElement);
  body.replaceChildren(
    shown.root,
    copyable("Prompt", element("p", { dir: "auto" }, prompt)),
    copyable("Settings", element("ul", {}, ...settings)),
  );
  if (!viewer.open) showDialog(viewer);
  if (isAnother) viewer.scrollTop = 0;
  if (hadFocus) closeButton.focus({ preventScroll: true });
}

/** @param {Map<string, Work | undefined>} changes A work that is deleted has only its id. */
export function refreshViewer(changes) {
  if (!viewer.open || !changes.has(viewedId)) return;
  const work = changes.get(viewedId);
  if (work) return view(work);
  viewer.close();
  toast("That result was deleted in another tab.");
}

/**
 * @param {string} title
 * @param {HTMLElement} content
 */
function copyable(title, content) {
  const copy = button("copy", `Copy the ${title.toLowerCase()}`, () => {
    getSelection()?.selectAllChildren(content);
    // `navigator.clipboard` is missing on plain HTTP.
    if (document.execCommand("copy")) toast("Copied.");
  });
  return element("section", {}, element("h3", {}, title), copy, content);
}

/** @param {number} offset */
function step(offset) {
  const works = gallery.works();
  const next = works[works.findIndex(({ id }) => id === viewedId) + offset];
  if (next) view(next);
}

const closeButton = button("close", "Close", () => viewer.close());
closeButton.autofocus = true;
byId("viewer-buttons", HTMLElement).append(
  button("left", "Newer", () => step(-1)),
  button("right", "Older", () => step(1)),
  closeButton,
);
viewer.onkeydown = ({ key, target, altKey, metaKey, shiftKey }) => {
  // There the arrows move a slider, go back or select text.
  if (target instanceof HTMLInputElement || altKey || metaKey || shiftKey) return;
  if (key === "ArrowLeft" || key === "ArrowRight") step(key === "ArrowLeft" ? -1 : 1);
};
// Events on the backdrop come to the dialog. A drag that only ends there is selecting text.
viewer.onpointerdown = ({ x, y }) => {
  const { left, right, top, bottom } = viewer.getBoundingClientRect();
  isPressedOutside = x < left || x > right || y < top || y > bottom;
};
viewer.onclick = ({ target }) => {
  if (target === viewer && isPressedOutside) viewer.close();
  isPressedOutside = false;
};
