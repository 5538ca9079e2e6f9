/** The page's own words for what the API reports. */

import { Failure } from "./api.js";

/** @type {Record<string, string | undefined>} */
const FAILURES = {
  connection_lost:
    "The connection to the server was lost. Check that it is running, and try again.",
  invalid_api_key: "The server no longer accepts this key. Reload the page to enter it again.",
  queue_full: "The server is busy with other requests. Try again in a moment.",
  uploads_full: "The server is busy with other uploads. Try again in a moment.",
  request_too_large: "That is more than the server takes at once. Use smaller pictures.",
  timeout: "The upload took too long. Try again, or use smaller pictures.",
  shutting_down: "The server is shutting down. Try again when it is back.",
  engine_failed: "The model failed, and the server has stopped. Its log has the cause.",
  internal_error: "Something went wrong in the server. Its log has the cause.",
};

/** @type {Record<string, string | undefined>} */
export const ENDINGS = {
  max_images: "It reached its length.",
  max_text_tokens: "It reached the text limit.",
  context: "The model has no room for more.",
  unfinished: "It was not finished.",
};

/** @type {Record<string, string | undefined>} */
export const TASK_NAMES = { x2i: "Edit", ask: "Question", story: "Story", howto: "How-to" };

export const REASONING = {
  global_cot: "Reasoning about the answer",
  image_cot: "Reasoning about a picture",
};

/**
 * The control for a field of the API, if the form has one.
 * @param {?string} field
 */
export function controlFor(field) {
  const isPicture = field === "image" || field === "mask";
  const id = isPicture ? "references" : field?.replace("guidance_scale", "guidance");
  return id ? document.getElementById(id) : null;
}

/** @param {string} field */
function labelFor(field) {
  const control = controlFor(field);
  const labels = control && "labels" in control ? /** @type {NodeList} */ (control.labels) : [];
  return labels[0]?.textContent?.trim();
}

/**
 * A message of the API as a sentence, with the form's labels in place of the fields' names.
 * @param {string} message
 */
export function sentence(message) {
  const text = message
    .replace(/\bsize or aspect\b/g, "“Shape”")
    .replace(/\bimage (\d)\b/g, "reference $1")
    .replace(/\b[a-z]+(_[a-z]+)+\b/g, (name) => (labelFor(name) ? `“${labelFor(name)}”` : name));
  return text.charAt(0).toUpperCase() + text.slice(1) + (/[.?!]$/.test(text) ? "" : ".");
}

/** @param {unknown} error */
export function explain(error) {
  if (!(error instanceof Failure)) return `Something went wrong in the page. ${error}`;
  if (error.code === "page") return error.message;
  const { field, message } = error;
  const cause = field && message.startsWith(`${field}: `) && message.slice(field.length + 2);
  if (!cause) return FAILURES[error.code] ?? sentence(message);
  const subject = field === "mask" ? "The mask" : labelFor(field);
  return sentence(subject && /^(must|is) /.test(cause) ? `${subject} ${cause}` : cause);
}

/** @param {number} seconds */
export function duration(seconds) {
  const whole = Math.max(1, Math.round(seconds));
  return whole < 100 ? `${whole} s` : `${Math.round(whole / 60)} min`;
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}
