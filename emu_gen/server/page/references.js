/** The references of the form: adding, ordering and removing them, and the first one's mask. */

import { Failure, inspect, refusal } from "./api.js";
import { button, byId, element, showLines, toast, urlOf } from "./dom.js";
import { showFieldError } from "./field-errors.js";
import { paintMask } from "./mask-editor.js";
import { checkUpload, connectLater, model, watchModel } from "./model.js";
import { fileOf } from "./pictures.js";
import { loadReferences, saveReferences } from "./storage.js";
import { counted, explain, sentence } from "./wording.js";

/** @import { Reference } from "./types.js" */

/**
 * A place in the list. It has no reference until the first try at reading its file.
 * @typedef {{name: string, reference?: Reference, reading?: AbortController}} Slot
 */

/**
 * A picture whose settings are in the form, and what it knows of its references.
 * @typedef {{name: string, digests: (string | null)[], mask?: boolean}} Original
 */

// These failures say nothing about the file.
const UNREACHED = [
  ...["connection_lost", "invalid_api_key", "timeout"],
  ...["queue_full", "uploads_full", "shutting_down"],
];

const field = byId("references", HTMLElement);
const list = byId("reference-list", HTMLElement);
const addButton = byId("add-reference", HTMLButtonElement);
const maskButtons = byId("mask-buttons", HTMLElement);

/** @type {Slot[]} */
let slots = [];
/** @type {Reference[]} As they were before the present change. */
let previous = [];
/** @type {Slot | undefined} */
let dragged;
/** @type {Original | undefined} */
let original;
let task = "";
let refusals = 0;
// Files are read in their order, so that one which is refused leaves its place to the next.
let reads = Promise.resolve();

function limit() {
  return model?.limits.references ?? Number.POSITIVE_INFINITY;
}

function ready() {
  return slots.flatMap((slot) => slot.reference ?? []);
}

export function hasReferences() {
  return slots.length > 0;
}

/** Waits for the files that are being read, and raises if one of them is left out. */
export async function finishedReferences() {
  const before = refusals;
  while (slots.some((slot) => slot.reading)) await reads;
  if (refusals > before) throw refusal("A reference is left out. Check the rest, and start again.");
  return ready();
}

/** @param {Reference[]} references */
export function setReferences(references) {
  for (const slot of slots) slot.reading?.abort();
  slots = references.map((reference) => ({ name: reference.name, reference }));
  original = undefined;
  readUnchecked();
  changed();
}

/** @param {Original | undefined} picture */
export function askForReferences(picture) {
  original = picture?.digests.length ? picture : undefined;
  render();
}

export async function restoreReferences() {
  const kept = await loadReferences().catch(() => []);
  if (!slots.length) setReferences(kept);
}

/** @param {string} name */
export function showReferencesFor(name) {
  task = name;
  render();
}

/** @param {File[]} files */
export function addFiles(files) {
  for (const file of files) {
    const slot = { name: file.name };
    slots.push(slot);
    readInTurn(slot, file);
  }
  render();
}

function readUnchecked() {
  for (const slot of slots) {
    const { reference, reading } = slot;
    if (reference && !reference.digests && !reading) readInTurn(slot, reference.file);
  }
}

/**
 * @param {Slot} slot
 * @param {Blob} file
 */
function readInTurn(slot, file) {
  slot.reading = new AbortController();
  const { signal } = slot.reading;
  reads = reads.then(async () => {
    try {
      await read(slot, file, signal);
    } catch (error) {
      if (signal.aborted) return;
      slots = slots.filter((other) => other !== slot);
      refusals += 1;
      showFieldError(field, `${slot.name} is left out. ${explain(error)}`);
    }
    slot.reading = undefined;
    changed();
  });
}

/**
 * @param {Slot} slot
 * @param {Blob} given
 * @param {AbortSignal} signal
 */
async function read(slot, given, signal) {
  if (slots.indexOf(slot) >= limit()) {
    throw refusal(`The limit is ${counted(limit(), "reference")}.`);
  }
  checkUpload(given.size);
  // A copy, so that it does not matter if the file on disk changes.
  const bytes = await given.arrayBuffer().catch(() => {
    throw refusal("It is not a file that the browser can read.");
  });
  const file = new Blob([bytes], { type: given.type });
  const found = await inspect(file, signal).catch((error) => {
    if (!(error instanceof Failure && UNREACHED.includes(error.code))) throw error;
    connectLater();
    return undefined;
  });
  const preview = found ? fileOf(found.b64_json, "jpeg") : (slot.reference?.preview ?? file);
  const digests = found && [found.digest, found.full_size_digest];
  slot.reference = { ...slot.reference, name: slot.name, file, preview, digests };
  if (found?.note_parts.length) toast(`${slot.name}: ${found.note_parts.map(sentence).join(" ")}`);
}

function changed() {
  const [before, now] = [previous, ready()];
  const isMasked = new Set(now.map(({ name, mask }) => mask && name));
  if (before.some(({ name, mask }) => mask && !isMasked.has(name))) {
    toast("The mask is removed.", () => setReferences(before));
  }
  previous = now;
  render();
  saveReferences(now).catch(() => {}); // The form still works, and only a reload empties it.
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
  slot.reading?.abort();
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
  if (reference?.mask && task === "x2i") {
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

/**
 * Says which references the picture needs, and whether those in the list are the right ones.
 * @param {Original} picture
 */
function comparisonWith({ name, digests, mask }) {
  const lines = Array.from({ length: Math.max(digests.length, slots.length) }, (_, index) => {
    const [number, own] = [index + 1, slots[index]?.reference?.digests];
    if (!slots[index]) return `Add the picture that was reference ${number} of ${name}.`;
    if (!own) return "";
    const places = digests.flatMap((digest, at) => (digest && own.includes(digest) ? at + 1 : []));
    if (places.includes(number)) return `Reference ${number} is the one that ${name} had.`;
    if (places[0]) return `Reference ${number} was reference ${places[0]} of ${name}.`;
    if (index >= digests.length) return `${name} had no reference ${number}.`;
    if (!digests[index]) return `${name} is too old to tell whether reference ${number} is right.`;
    return `Reference ${number} is not the one that ${name} had, so the result will differ.`;
  });
  const lacksMask = mask && !slots[0]?.reference?.mask;
  return [...lines, lacksMask ? `${name} had a mask. Paint it again.` : ""];
}

function notes() {
  const lines = slots.flatMap(({ name, reference, reading }, index) => [
    reference?.mask && index > 0 && task === "x2i"
      ? `The mask of reference ${index + 1} is not used. Only that of the first is.`
      : "",
    reference && !reference.digests && !reading
      ? `${name} is kept, but the server has not checked it yet.`
      : "",
  ]);
  if (task === "ask" && !slots.length) lines.push("With no reference, the model sees no picture.");
  return [...lines, ...(original ? comparisonWith(original) : [])];
}

function render() {
  // The files beyond the limit wait for a place, unseen.
  list.replaceChildren(...slots.slice(0, limit()).map(tile));
  addButton.hidden = slots.length >= limit();
  showLines(byId("reference-notes", HTMLElement), notes());
  const [first] = slots;
  const reference = first?.reference;
  maskButtons.hidden = !(reference && task === "x2i");
  if (!first || !reference) return;
  const paint = async () => setMask(first, await paintMask(reference));
  maskButtons.replaceChildren(
    button("brush", reference.mask ? "Change the mask" : "Paint a mask", paint),
    ...(reference.mask
      ? [button("close", "Remove the mask", () => setMask(first, undefined))]
      : []),
  );
}

watchModel(readUnchecked);
