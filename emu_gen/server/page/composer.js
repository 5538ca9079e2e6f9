/** The form: it shows the fields that the task takes, and remembers what is typed. */

import { refusal } from "./api.js";
import { byId, element, reveal, showLines } from "./dom.js";
import { clearFieldErrors } from "./field-errors.js";
import { model, models, watchModel } from "./model.js";
import { addFiles, hasReferences, setReferences, showReferencesFor } from "./references.js";
import { loadFields, saveFields } from "./storage.js";

/** @import { Model } from "./types.js" */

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
const otherShape = byId("other-shape", HTMLOptionElement);
const adapter = byId("adapter", HTMLSelectElement);
const warning = byId("warning", HTMLElement);
const more = byId("more", HTMLDetailsElement);
const tabs = /** @type {HTMLInputElement[]} */ ([...form.querySelectorAll("[name=task]")]);
const controls = /** @type {HTMLInputElement[]} */ ([
  ...form.querySelectorAll("[name]:not([name=task])"),
]);
const moreControls = controls.filter((control) => more.contains(control));
const plainPlaceholders = new Map(controls.map((control) => [control, control.placeholder]));

/** @type {Map<string, string>} A shape that suits one task would distort another's result. */
const shapesByTask = new Map();
let shownModels = "";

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
  otherShape.value = otherShape.text = "";
  if (![...shape.options].some(({ value }) => value === (fields.aspect ?? ""))) {
    otherShape.value = otherShape.text = fields.aspect ?? "";
  }
  otherShape.hidden = !otherShape.value;
  listAdapters(fields.model);
  for (const control of controls) {
    if (control.type === "checkbox") control.checked = fields[control.name] === "true";
    else control.value = fields[control.name] ?? "";
  }
  showTask();
  edited();
}

/** @param {string} [chosen] It stays even if the server lacks it, until another is chosen. */
function listAdapters(chosen) {
  const options = models.slice(1).map(({ id }) => new Option(id, id));
  if (chosen && !options.some(({ value }) => value === chosen)) {
    options.push(new Option(model ? `${chosen} (no longer offered)` : chosen, chosen));
  }
  adapter.replaceChildren(new Option("None", ""), ...options);
  byId("adapter-field", HTMLElement).hidden = options.length === 0;
}

function edited() {
  byId("size-field", HTMLElement).hidden = shape.value !== "size" || task() === "ask";
  const changed = moreControls.filter((one) => one.value.trim() && !one.closest("[hidden]"));
  const badge = byId("changed", HTMLElement);
  badge.hidden = changed.length === 0;
  badge.textContent = `${changed.length} changed`;
  shapesByTask.set(task(), shape.value);
  saveFields(valuesOf(controls));
}

function showTask() {
  for (const part of form.querySelectorAll("[data-tasks]")) {
    part.toggleAttribute("hidden", !part.getAttribute("data-tasks")?.split(" ").includes(task()));
  }
  const chosen = models.find(({ id }) => id === adapter.value) ?? model;
  const { defaults = {}, examples = [] } = chosen?.tasks[task()] ?? {};
  for (const control of controls.filter((one) => one instanceof HTMLInputElement)) {
    const usual = defaults[control.name];
    control.placeholder =
      usual == null ? (plainPlaceholders.get(control) ?? "") : textOf(control.name, usual);
  }
  prompt.placeholder = HINTS[task()] ?? "";
  byId("examples", HTMLElement).replaceChildren(...examples.map(exampleItem));
  byId("usual-shape", HTMLElement).textContent = task() === "x2i" ? "As reference" : "Default";
  showReferencesFor(task());
}

/**
 * An option's value as people would type it.
 * @param {string} name
 * @param {unknown} value
 */
export function textOf(name, value) {
  const side = Math.sqrt(Number(value));
  if (name === "area" && Number.isInteger(side)) return `${side}x${side}`;
  return Array.isArray(value) ? value.join(name === "extend" ? "," : "x") : String(value);
}

/**
 * The form's value for a shape, which the API reports as width / height.
 * @param {unknown} aspect
 */
export function shapeFor(aspect) {
  if (typeof aspect !== "number") return String(aspect);
  const named = [...shape.options].find(({ value }) => {
    const [width = 0, height = 0] = value.split(":").map(Number);
    return width / height === aspect;
  });
  return named?.value ?? `${aspect}:1`;
}

/** @param {string} text */
function exampleItem(text) {
  const onclick = () => {
    prompt.value = text;
    prompt.dispatchEvent(new Event("input", { bubbles: true }));
  };
  return element("li", {}, element("button", { type: "button", title: text, onclick }, text));
}

/**
 * @param {string} name
 * @param {string} [aspect]
 */
function chooseTask(name, aspect = shapesByTask.get(name)) {
  setFields({ ...valuesOf(controls), task: name, aspect });
}

/** @param {Model} loaded */
function showModel(loaded) {
  if (JSON.stringify(models) === shownModels) return;
  shownModels = JSON.stringify(models);
  for (const tab of tabs) {
    tab.disabled = !loaded.tasks[tab.value];
    tab.parentElement?.toggleAttribute("hidden", tab.disabled);
  }
  for (const count of byId("n", HTMLSelectElement).options) {
    count.disabled = Number(count.value) > loaded.limits.n;
  }
  chooseTask(offers(task()) ? task() : (tabs.find((tab) => !tab.disabled)?.value ?? "t2i"));
}

/** @param {File[]} files */
export function addReferences(files) {
  if (task() === "t2i") {
    if (!offers("x2i")) throw refusal("This model takes no references.");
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
  chooseTask("x2i", "");
  showLines(warning, []);
  addReferences([file]);
  prompt.focus({ preventScroll: true });
  prompt.select();
}

/**
 * Replaces what the form holds by the fields of a request.
 * @param {Record<string, string>} fields
 * @param {string} text A warning, which stays until Start is pressed. It may be empty.
 */
export function fillForm(fields, text) {
  if (!offers(fields.task))
    throw refusal("These settings are for a task that is not offered here.");
  clearFieldErrors();
  setFields(fields.size ? { ...fields, aspect: "size" } : fields);
  showLines(warning, [text]);
  prompt.focus({ preventScroll: true });
  reveal(form, "start");
}

/** The fields of the request that the form holds. Raises if something is missing. */
export function checkedFields() {
  clearFieldErrors();
  const shown = controls.filter((control) => !control.closest("[hidden]"));
  /** @type {Record<string, string>} */
  const fields = valuesOf(shown);
  if (fields.task === "x2i" && !hasReferences()) {
    throw refusal("Add the picture that you want to edit.", "image");
  }
  if (!fields.prompt) throw refusal("Write a prompt first.", "prompt");
  if (fields.aspect === "size") {
    if (!fields.size) throw refusal("Write the size in pixels, such as 1024x768.", "size");
    delete fields.aspect;
  }
  showLines(warning, []);
  return fields;
}

form.oninput = (event) => {
  clearFieldErrors();
  if (tabs.some((tab) => tab === event.target)) chooseTask(task());
  else if (event.target === adapter) showTask();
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
watchModel(showModel);
