/** Connects the parts of the page. */

import { Failure, fetchModel, inspect } from "./api.js";
import { addReferences, fieldsFor, finishedDraft, reuse, setModel } from "./composer.js";
import { byId, toast } from "./dom.js";
import { showFieldError } from "./field-errors.js";
import { openGallery } from "./gallery.js";
import { receivePictures } from "./incoming.js";
import { restoreReferences } from "./references.js";
import { run } from "./run.js";
import { setRunning, setStatus, showFailure } from "./stage.js";
import { controlFor, counted, explain } from "./wording.js";

const RETRY_MS = 3000;

let running = false;
let retryTimer = 0;
let modelName = "";

/** Asks which model is loaded, since a restart can change it. Goes on asking until it is told. */
async function connect() {
  const model = await fetchModel().catch(() => undefined);
  const label = byId("model", HTMLElement);
  label.dataset.state = model ? "online" : "offline";
  if (label.textContent !== (model?.id ?? "Offline")) label.textContent = model?.id ?? "Offline";
  clearTimeout(retryTimer);
  if (model) {
    modelName = model.id;
    setModel(model);
  } else {
    retryTimer = setTimeout(connect, RETRY_MS);
  }
}

async function start() {
  if (running) return;
  const controller = new AbortController();
  const { signal } = controller;
  const stopped = new Promise((resolve) => signal.addEventListener("abort", resolve));
  running = true;
  setRunning(() => controller.abort());
  setStatus("Sending…");
  try {
    const draft = await Promise.race([finishedDraft(), stopped.then(() => undefined)]);
    if (draft) await run(draft, signal);
    else setStatus(signal.aborted ? "Stopped." : "");
  } catch (error) {
    setStatus(signal.aborted ? "Stopped." : "");
    if (!signal.aborted) report(error);
  } finally {
    running = false;
    setRunning(undefined);
    connect();
  }
}

/** @param {unknown} error */
function report(error) {
  const control = error instanceof Failure && controlFor(error.field);
  if (control && !control.closest("[hidden]")) showFieldError(control, explain(error));
  else showFailure(explain(error));
}

/** @param {File} file */
async function reuseSettingsOf(file) {
  const { settings, size, notes } = await inspect(file);
  if (!settings) {
    throw new Failure(
      "page",
      [`${file.name} holds no settings that can be used.`, ...notes].join(" "),
    );
  }
  reuse({ fields: fieldsFor(settings.request, size), references: [] });
  const lines = [`The settings of ${file.name} are loaded.`];
  if (settings.references) {
    const mask = settings.mask ? ", and paint its mask" : "";
    lines.push(`Add its ${counted(settings.references, "reference")} again${mask}.`);
  }
  if (settings.model && settings.model !== modelName) {
    lines.push(`It was made with ${settings.model}, so the result will differ.`);
  }
  toast(lines.join(" "));
}

byId("composer", HTMLFormElement).onsubmit = (event) => {
  event.preventDefault();
  start();
};
receivePictures(
  async (files) => addReferences(files),
  ([file]) => file && reuseSettingsOf(file),
);
addEventListener("unhandledrejection", (event) => {
  if (event.reason instanceof Failure) event.preventDefault();
  toast(explain(event.reason));
});
addEventListener("beforeunload", (event) => running && event.preventDefault());
addEventListener("focus", connect);
connect();
openGallery();
restoreReferences();
