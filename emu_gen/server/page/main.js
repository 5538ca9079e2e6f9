/** Connects the parts of the page. */

import { Failure } from "./api.js";
import { addReferences, checkedFields } from "./composer.js";
import { byId, toast } from "./dom.js";
import { showFieldError } from "./field-errors.js";
import { openGallery } from "./gallery.js";
import { receivePictures } from "./incoming.js";
import { connect, refreshModel } from "./model.js";
import { setUpRedo } from "./redo.js";
import { askForReferences, finishedReferences, restoreReferences } from "./references.js";
import { run } from "./run.js";
import { reuseFile } from "./settings.js";
import { beginRequest, endRequest, setStatus, showFailure } from "./stage.js";
import { controlFor, explain } from "./wording.js";

/** @import { Reference } from "./types.js" */

let running = false;

/**
 * @param {Record<string, string>} fields
 * @param {Reference[]} [given] In place of the form's references.
 */
async function start(fields, given) {
  const controller = new AbortController();
  const { signal } = controller;
  /** @type {Promise<never>} */
  const stopped = new Promise((_, reject) => signal.addEventListener("abort", reject));
  running = true;
  beginRequest(fields.prompt ?? "", () => controller.abort());
  try {
    const reading = given ?? (fields.task === "t2i" ? [] : finishedReferences());
    // Asking for the model first finds a dead connection sooner than an upload could.
    const ready = Promise.all([reading, refreshModel()]);
    const [references, { limits }] = await Promise.race([ready, stopped]);
    askForReferences(undefined);
    await run({ fields, references }, signal, limits.heartbeat_seconds);
  } catch (error) {
    setStatus(signal.aborted ? "Stopped." : "Failed.");
    if (!signal.aborted) report(error);
    connect();
  } finally {
    running = false;
    endRequest();
  }
}

/** @param {unknown} error */
function report(error) {
  const control = error instanceof Failure && controlFor(error.field);
  if (control && !control.closest("[hidden]")) showFieldError(control, explain(error));
  else showFailure(explain(error));
}

byId("composer", HTMLFormElement).onsubmit = (event) => {
  event.preventDefault();
  try {
    if (!running) start(checkedFields());
  } catch (error) {
    report(error);
  }
};
setUpRedo({ isBusy: () => running, start: ({ fields, references }) => start(fields, references) });
receivePictures(
  async (files) => addReferences(files),
  ([file]) => file && reuseFile(file),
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
