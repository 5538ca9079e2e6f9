/** The references of the form: adding, ordering and removing them, and the first one's mask. */

import { Failure, inspect } from "./api.js";
import { button, byId, element, toast, urlOf } from "./dom.js";
import { showFieldError } from "./field-errors.js";
import { paintMask } from "./mask-editor.js";
import { fileOf } from "./pictures.js";
import { loadReferences, saveReferences } from "./storage.js";
import { explain, sentence } from "./wording.js";

/** @import { Reference } from "./types.js" */

/**
 * A place in the list. It has no reference while the server is reading the file.
 * @typedef {{name: string, reference?: Reference, reading?: Promise<boolean>, abort?: () => void}} Slot
 */

const MAX_REFERENCES = 3;
const MAX_BYTES = 64 * 2 ** 20;

const field = byId("references", HTMLElement);
const list = byId("reference-list", HTMLElement);
const addButton = byId("add-reference", HTMLButtonElement);
const maskButtons = byId("mask-buttons", HTMLElement);

/** @type {Slot[]} */
let slots = [];
/** @type {Slot | undefined} */
let dragged;
let masksApply = false;

function ready() {
  return slots.flatMap((slot) => slot.reference ?? []);
}

/** Waits for the files that are being read. Resolves to undefined if one of them is refused. */
export async function finishedReferences() {
  while (slots.some((slot) => !slot.reference)) {
    const read = await Promise.all(slots.map((slot) => slot.reference ?? slot.reading));
    if (read.includes(false)) return undefined;
  }
  return ready();
}

/** @param {Reference[]} references */
export function setReferences(references) {
  for (const slot of slots) slot.abort?.();
  slots = references.map((reference) => ({ name: reference.name, reference }));
  changed();
}

export async function restoreReferences() {
  const kept = await loadReferences().catch(() => []);
  if (!slots.length) setReferences(kept);
}

/** @param {boolean} allowed */
export function allowMask(allowed) {
  masksApply = allowed;
  render();
}

/** @param {File[]} files */
export function addFiles(files) {
  for (const file of files) {
    if (slots.length >= MAX_REFERENCES) {
      showFieldError(field, `${file.name} is left out: the limit is ${MAX_REFERENCES} references.`);
    } else {
      const controller = new AbortController();
      /** @type {Slot} */
      const slot = { name: file.name, abort: () => controller.abort() };
      slots.push(slot);
      slot.reading = read(slot, file, controller.signal);
    }
  }
  render();
}

/**
 * @param {Slot} slot
 * @param {File} given
 * @param {AbortSignal} signal
 * @returns {Promise<boolean>} False if the file is refused.
 */
async function read(slot, given, signal) {
  try {
    if (given.size > MAX_BYTES) throw new Failure("request_too_large");
    // A copy, so that it does not matter if the file on disk changes.
    const bytes = await given.arrayBuffer().catch(() => {
      throw new Failure("page", "It is not a file that the browser can read.");
    });
    const file = new Blob([bytes], { type: given.type });
    const found = await inspect(file, signal);
    slot.reference = { name: slot.name, file, preview: fileOf(found.b64_json, "jpeg") };
    if (found.notes.length) toast(`${slot.name}: ${found.notes.map(sentence).join(" ")}`);
    return true;
  } catch (error) {
    slots = slots.filter((other) => other !== slot);
    if (!signal.aborted) showFieldError(field, `${slot.name} is left out. ${explain(error)}`);
    return signal.aborted;
  } finally {
    changed();
  }
}

function changed() {
  render();
  saveReferences(ready()).catch(() => {}); // The form still works, and only a reload empties it.
}

/**
 * @param {Slot} slot
 * @param {number} place
 */
function move(slot, place) {
  slots = slots.filter((other) => other !== slot).toSpliced(place, 0, slot);
  changed();
  list.children[place]?.querySelector("button")?.focus();
}

/** @param {Slot} slot */
function remove(slot) {
  slot.abort?.();
  slots = slots.filter((other) => other !== slot);
  changed();
  addButton.focus();
}

/**
 * @param {Slot} slot
 * @param {Blob | undefined} mask
 */
function setMask(slot, mask) {
  // A new object, because works in the gallery may share the old one.
  if (slot.reference) slot.reference = { ...slot.reference, mask };
  changed();
  maskButtons.querySelector("button")?.focus();
}

/**
 * @param {Slot} slot
 * @param {number} index
 */
function tile(slot, index) {
  const { reference, name } = slot;
  const number = index + 1;
  const item = element("li", { title: name, draggable: true, ariaBusy: String(!reference) });
  if (reference) {
    item.append(element("img", { src: urlOf(reference.preview), alt: name, draggable: false }));
  }
  if (reference?.mask && index === 0 && masksApply) {
    const src = urlOf(reference.mask);
    item.append(element("img", { src, alt: "Its mask", className: "mask", draggable: false }));
  }
  item.append(element("span", { className: "number", ariaHidden: "true" }, String(number)));
  if (index > 0) {
    const earlier = button("left", `Move reference ${number} earlier`, () => move(slot, index - 1));
    earlier.className = "earlier";
    item.append(earlier);
  }
  item.append(button("close", `Remove reference ${number}`, () => remove(slot)));
  item.ondragstart = (event) => {
    dragged = slot;
    event.dataTransfer?.setData("application/x-emu-gen-reference", name);
  };
  item.ondragend = () => {
    dragged = undefined;
  };
  item.ondragover = (event) => dragged && event.preventDefault();
  item.ondrop = () => dragged && move(dragged, index);
  return item;
}

function render() {
  list.replaceChildren(...slots.map(tile));
  addButton.hidden = slots.length >= MAX_REFERENCES;
  const [first] = slots;
  const reference = first?.reference;
  maskButtons.hidden = !(reference && masksApply);
  if (!first || !reference) return;
  const paint = async () => setMask(first, await paintMask(reference));
  maskButtons.replaceChildren(
    button("brush", reference.mask ? "Change the mask" : "Paint a mask", paint),
    ...(reference.mask
      ? [button("close", "Remove the mask", () => setMask(first, undefined))]
      : []),
  );
}
