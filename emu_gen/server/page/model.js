/** The loaded model with its defaults and limits, and the label that says whether it is there. */

import { Failure, fetchModels } from "./api.js";
import { byId } from "./dom.js";

/** @import { Model } from "./types.js" */

const RETRY_MS = 3000;

/** @type {Model | undefined} The server's last answer. */
export let model;
/** @type {Model[]} That model, and then that model under each adapter which the server offers. */
export let models = [];

/** @type {((model: Model) => void)[]} */
const watchers = [];
let retryTimer = 0;

/** @param {(model: Model) => void} watcher It is called whenever the server has answered. */
export function watchModel(watcher) {
  watchers.push(watcher);
}

/**
 * @param {"online" | "offline"} state
 * @param {string} text
 */
function show(state, text) {
  const label = byId("model", HTMLElement);
  label.dataset.state = state;
  if (label.textContent !== text) label.textContent = text;
}

/** Asks again, since a restart can change the model. If that fails, it raises and keeps trying. */
export async function refreshModel() {
  try {
    const listed = await fetchModels();
    [model, models] = [listed[0], listed];
  } catch (error) {
    const isLocked = error instanceof Failure && error.code === "invalid_api_key";
    show("offline", isLocked ? "Wrong key: reload" : "Offline");
    connectLater();
    throw error;
  }
  clearTimeout(retryTimer);
  show("online", model.id);
  for (const watcher of watchers) watcher(model);
  return model;
}

/** As `refreshModel`, but only the label tells of a failure. */
export async function connect() {
  await refreshModel().catch(() => {});
}

export function connectLater() {
  clearTimeout(retryTimer);
  retryTimer = setTimeout(connect, RETRY_MS);
}

/**
 * A server hangs up on too large an upload, which a browser reports as a lost connection.
 * @param {number} bytes
 */
export function checkUpload(bytes) {
  if (model && bytes > model.limits.body_bytes) throw new Failure("request_too_large");
}
