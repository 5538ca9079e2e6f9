/** The form: it shows the fields that the task takes, and remembers what is typed. */

import { Failure } from "./api.js";
import { byId, element, reveal } from "./dom.js";
import { clearFieldErrors } from "./field-errors.js";
import { addFiles, allowMask, finishedReferences, setReferences } from "./references.js";
import { loadFields, saveFields } from "./storage.js";

/** @import { Draft, Inspection, Model } from "./types.js" */

/** @type {Record<string, string | undefined>} */
const HINTS = {
  t2i: "Describe the picture",
  x2i: "Say what should change",
  ask: "Ask about the pictures",
  story: "Say what the story is about",
  howto: "Say what to explain, step by step",
};

const form = byId("composer", HTMLFormElement);
const prompt = byId("prompt", HTMLTextAreaElement);
const shape = byId("aspect", HTMLSelectElement);
const more = byId("more", HTMLDetailsElement);
const tabs = /** @type {HTMLInputElement[]} */ ([...form.querySelectorAll("[name=task]")]);
const controls = /** @type {HTMLInputElement[]} */ ([
  ...form.querySelectorAll("[name]:not([name=task])"),
]);
const moreControls = controls.filter((control) => more.contains(control));
const plainPlaceholders = new Map(controls.map((control) => [control, control.placeholder]));

/** @type {Model | undefined} */
let model;

function task() {
  return tabs.find((tab) => tab.checked)?.value ?? "t2i";
}

/**
 * Whether both the page and the model have this task.
 * @param {string | undefined} name
 */
export function offers(name) {
  return tabs.some((tab) => tab.value === name && !tab.disabled);
}

/** @param {HTMLInputElement[]} chosen */
function valuesOf(chosen) {
  const set = chosen.filter((one) => (one.type === "checkbox" ? one.checked : one.value.trim()));
  return { task: task(), ...Object.fromEntries(set.map((one) => [one.name, one.value])) };
}

/** @param {Record<string, string | undefined>} fields */
function setFields(fields) {
  for (const tab of tabs) tab.checked ||= tab.value === fields.task && !tab.disabled;
  for (const control of controls) {
    if (control.type === "checkbox") control.checked = Boolean(fields[control.name]);
    else control.value = fields[control.name] ?? "";
  }
  if (fields.size && !fields.aspect) shape.value = "size";
  if (shape.selectedIndex < 0) shape.value = "";
  showTask();
  edited();
}

function edited() {
  byId("size-field", HTMLElement).hidden = shape.value !== "size" || task() === "ask";
  const changed = moreControls.filter((one) => one.value.trim() && !one.closest("[hidden]"));
  const badge = byId("changed", HTMLElement);
  badge.hidden = changed.length === 0;
  badge.textContent = `${changed.length} changed`;
  saveFields(valuesOf(controls));
}

function showTask() {
  for (const part of form.querySelectorAll("[data-tasks]")) {
    part.toggleAttribute("hidden", !part.getAttribute("data-tasks")?.split(" ").includes(task()));
  }
  const { defaults = {}, examples = [] } = model?.tasks[task()] ?? {};
  for (const control of controls.filter((one) => one instanceof HTMLInputElement)) {
    const usual = defaults[control.name];
    control.placeholder =
      usual == null ? (plainPlaceholders.get(control) ?? "") : textOf(control.name, usual);
  }
  prompt.placeholder = HINTS[task()] ?? "";
  byId("examples", HTMLElement).replaceChildren(...examples.map(exampleItem));
  allowMask(task() === "x2i");
}

/**
 * An option's value as people would type it.
 * @param {string} name
 * @param {unknown} value
 */
function textOf(name, value) {
  const side = Math.sqrt(Number(value));
  if (name === "area" && Number.isInteger(side)) return `${side}x${side}`;
  return Array.isArray(value) ? value.join("x") : String(value);
}

/** @param {string} text */
function exampleItem(text) {
  const onclick = () => {
    prompt.value = text;
    prompt.dispatchEvent(new Event("input", { bubbles: true }));
  };
  return element("li", {}, element("button", { type: "button", title: text, onclick }, text));
}

/** @param {string} name */
function chooseTask(name) {
  setFields({ ...valuesOf(controls), task: name });
}

/** @param {Model} loaded */
export function setModel(loaded) {
  if (JSON.stringify(loaded) === JSON.stringify(model)) return;
  model = loaded;
  for (const tab of tabs) {
    tab.disabled = !loaded.tasks[tab.value];
    tab.parentElement?.toggleAttribute("hidden", tab.disabled);
  }
  chooseTask(offers(task()) ? task() : (tabs.find((tab) => !tab.disabled)?.value ?? "t2i"));
}

/** @param {File[]} files */
export function addReferences(files) {
  if (task() === "t2i") {
    if (!offers("x2i")) throw new Failure("page", "This model takes no references.");
    chooseTask("x2i");
  }
  clearFieldErrors();
  addFiles(files);
  reveal(byId("references", HTMLElement), "center");
}

/**
 * Starts an edit of this picture alone.
 * @param {File} file
 */
export function editPicture(file) {
  setReferences([]);
  chooseTask("x2i");
  addReferences([file]);
  prompt.focus({ preventScroll: true });
  prompt.select();
}

/** @param {Draft} draft */
export function reuse({ fields, references }) {
  if (!offers(fields.task)) {
    throw new Failure("page", "These settings are for a task that is not offered here.");
  }
  clearFieldErrors();
  setFields(fields);
  if (fields.task !== "t2i") setReferences(references);
  prompt.focus({ preventScroll: true });
  reveal(form, "start");
}

/**
 * The form's fields for the settings in a picture. Those that are the defaults here stay empty.
 * @param {Record<string, unknown>} request
 * @param {Inspection["size"]} size
 */
export function fieldsFor(request, size) {
  const defaults = model?.tasks[String(request.task)]?.defaults ?? {};
  const differing = Object.entries(request).filter(
    ([name, value]) => value != null && String(value) !== String(defaults[name]),
  );
  const fields = Object.fromEntries(differing.map(([name, value]) => [name, textOf(name, value)]));
  if (fields.aspect && fields.aspect !== "auto") {
    const named = [...shape.options].find(({ value }) => {
      const [width = 0, height = 0] = value.split(":").map(Number);
      return width / height === request.aspect;
    });
    Object.assign(fields, named ? { aspect: named.value } : { aspect: "", size });
  }
  return fields;
}

/** Waits for references that are being read. Resolves to undefined if one of them is refused. */
export async function finishedDraft() {
  clearFieldErrors();
  const shown = controls.filter((control) => !control.closest("[hidden]"));
  /** @type {Record<string, string>} */
  const fields = valuesOf(shown.filter((one) => !(one.name === "aspect" && one.value === "size")));
  const references = fields.task === "t2i" ? [] : await finishedReferences();
  if (!references) return undefined;
  if (fields.task === "x2i" && !references.length) {
    throw new Failure("page", "Add the picture that you want to edit.", "image");
  }
  if (!fields.prompt) throw new Failure("page", "Write a prompt first.", "prompt");
  if (shape.value === "size" && fields.task !== "ask" && !fields.size) {
    throw new Failure("page", "Write the size in pixels, such as 1024x768.", "size");
  }
  return { fields, references };
}

form.oninput = (event) => {
  clearFieldErrors();
  if (tabs.some((tab) => tab === event.target)) showTask();
  edited();
};
form.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    form.requestSubmit();
  }
};
byId("reset-settings", HTMLButtonElement).onclick = () => {
  clearFieldErrors();
  setFields(valuesOf(controls.filter((control) => !moreControls.includes(control))));
};
setFields(loadFields());
