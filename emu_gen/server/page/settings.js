/** The settings of a result: shown as text, or put back into the form. */

import { inspect, refusal } from "./api.js";
import { fillForm, shapeFor, textOf } from "./composer.js";
import { connect, model, models } from "./model.js";
import { askForReferences, setReferences } from "./references.js";
import { controlFor, isSinglePicture, labelFor, sentence, TASK_NAMES } from "./wording.js";

/** @import { Adapter, Model, Settings, Work } from "./types.js" */

// The options of the model that change its results.
const PRECISION = ["dtype", "quantize", "kv_cache"];

/** @param {Adapter[]} adapters */
function adapterNames(adapters) {
  return adapters.map(({ name, scale }) => `${name} at ${scale}`).join(", ");
}

/**
 * Equal for two lists that have the same effect, whatever their names.
 * @param {Adapter[]} adapters
 */
function effect(adapters) {
  return String(adapters.map(({ digest, scale }) => [digest, scale]));
}

/**
 * Every setting but the prompt, as a label and a value.
 * @param {Work} work
 * @returns {[string, string][]}
 */
export function listSettings(work) {
  const { model, draft, settings } = work;
  const { task, prompt, ...options } = settings?.request ?? draft.fields;
  const all = {
    Task: TASK_NAMES[String(task)] ?? "Generate",
    Model: model,
    Adapters: adapterNames(settings?.adapters ?? []),
    References: draft.references.map(({ name }) => name).join(", "),
    Mask: isSinglePicture(work) && draft.references[0]?.mask ? "painted" : "",
    ...options,
    ...(isSinglePicture(work) && { max_images: null }),
  };
  return Object.entries(all)
    .filter(([, value]) => value !== "" && value != null)
    .map(([name, value]) => [
      labelFor(name),
      name === "aspect" ? shapeFor(value) : textOf(name, value),
    ]);
}

/**
 * What the form cannot make as it was, each in a few words.
 * @param {Settings} settings
 * @param {Model} now
 * @param {string[]} unset The options that differ from their defaults, and have no control.
 */
function differences(settings, now, unset) {
  const { model, adapters, options, request } = settings;
  const found = unset.map((name) =>
    request[name] == null ? `no “${labelFor(name)}”` : `${name} ${textOf(name, request[name])}`,
  );
  if (request.task === "t2i" && settings.references) found.push("a part of an earlier picture");
  if (model && model !== (now.parent ?? now.id)) found.push(`the model ${model}`);
  if (effect(adapters) !== effect(now.adapters)) {
    found.push(adapters.length ? `the adapters ${adapterNames(adapters)}` : "no adapter");
  }
  if (PRECISION.some((name) => name in options && options[name] !== now.options[name])) {
    found.push("another precision");
  }
  return found;
}

/**
 * Fills in the form. A field stays empty where its default gives the same.
 * @param {Settings} settings
 */
function load(settings) {
  const now =
    models.find(({ adapters }) => effect(adapters) === effect(settings.adapters)) ?? model;
  const defaults = { ...now?.tasks[String(settings.request.task)]?.defaults };
  const request = { ...settings.request };
  // A size, a shape or a reference replaces the default shape, however that is given.
  if (request.size || settings.references) delete defaults.aspect;
  if (request.aspect || settings.references) delete defaults.size;
  // A result that names no lag was made with none.
  request.lag ??= "off";
  defaults.lag ??= "off";
  defaults.mask_padding = request.mask_padding == null ? null : (defaults.mask_padding ?? "auto");
  // Beside a size, the area applies only to references.
  if (!request.area || (request.size && !settings.references)) request.area = defaults.area;
  const differing = Object.keys({ ...defaults, ...request }).filter(
    (name) => String(request[name] ?? "") !== String(defaults[name] ?? ""),
  );
  const settable = differing.filter((name) => request[name] != null && controlFor(name));
  const fields = Object.fromEntries(settable.map((name) => [name, textOf(name, request[name])]));
  if (fields.aspect) fields.aspect = shapeFor(request.aspect);
  if (now?.parent) fields.model = now.id;
  const unset = differing.filter((name) => !settable.includes(name));
  const found = now ? differences(settings, now, unset) : [];
  const warning = `The result may differ, because the first was made with ${found.join(", and ")}.`;
  fillForm(fields, found.length ? warning : "");
}

/** @param {Work} work */
export async function reuseWork({ draft, settings, model: name }) {
  await connect();
  if (settings) {
    load(settings);
  } else {
    fillForm(
      draft.fields,
      `The result may differ, because an earlier release made the first, with ${name}, and kept ` +
        "only the settings that you had changed.",
    );
  }
  if (draft.fields.task !== "t2i") setReferences(draft.references);
}

/** @param {File} file */
export async function reuseFile(file) {
  const [{ settings, note_parts }] = await Promise.all([inspect(file), connect()]);
  if (!settings) {
    const notes = note_parts.map(sentence);
    throw refusal([`${file.name} holds no settings that can be used.`, ...notes].join(" "));
  }
  load(settings);
  askForReferences({ name: file.name, digests: settings.reference_digests, mask: settings.mask });
}
