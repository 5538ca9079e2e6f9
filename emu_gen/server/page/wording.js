/** The page's own words for what the API reports. */

import { Failure } from "./api.js";

/** @import { Message, Work } from "./types.js" */

/** @type {Record<string, string | undefined>} */
const FAILURES = {
  connection_lost:
    "The connection to the server was lost. Check that it is running, and try again.",
  invalid_api_key: "The server no longer accepts this key. Reload the page to enter it again.",
  queue_full: "The server is busy with other requests. Try again in a moment.",
  uploads_full: "The server is busy with other uploads. Try again in a moment.",
  request_too_large: "That is more than the server takes at once. Use smaller pictures.",
  context_length_exceeded:
    "That is more than the model has room for. Use a smaller “Size” or “Area”, a shorter " +
    "prompt or fewer references.",
  timeout: "The upload took too long. Try again, or use smaller pictures.",
  shutting_down: "The server is shutting down. Try again when it is back.",
  engine_failed: "The model failed, and the server has stopped. Its log has the cause.",
  internal_error: "Something went wrong in the server. Its log has the cause.",
};

/** @type {Record<string, string | undefined>} */
const ENDINGS = {
  max_images: "It reached its length.",
  max_text_tokens: "It reached the text limit.",
  context: "The model has no room for more.",
  unfinished: "It is not finished.",
};

/** @type {Record<string, string | undefined>} */
export const TASK_NAMES = { x2i: "Edit", ask: "Question", story: "Story", howto: "How-to" };

export const REASONING = {
  global_cot: "Reasoning about the answer",
  image_cot: "Reasoning about a picture",
};

/** @type {Record<string, string | undefined>} The options that have no control of their name. */
const PARTS_OF_REFERENCES = { image: "References", images: "References", mask: "The mask" };

/**
 * The control for an option, if the form has one.
 * @param {?string} option
 */
export function controlFor(option) {
  if (!option) return null;
  if (PARTS_OF_REFERENCES[option]) return document.getElementById("references");
  const name = option === "guidance_scale" ? "guidance" : option;
  const control = document.forms[0]?.querySelector(`[name="${CSS.escape(name)}"]`);
  return control instanceof HTMLElement ? control : null;
}

/**
 * An option's label in the form, or else its name in the API.
 * @param {string} option
 */
export function labelFor(option) {
  const control = controlFor(option);
  const labels = control && "labels" in control ? /** @type {NodeList} */ (control.labels) : [];
  return PARTS_OF_REFERENCES[option] ?? labels[0]?.textContent?.trim() ?? option;
}

/**
 * A message of the API as a sentence, with the form's labels for the options that it refers to.
 * @param {Message} parts
 */
export function sentence(parts) {
  const words = parts.map((part) => {
    if (typeof part === "string") return part;
    const hasValue = part.value != null && part.value !== true;
    const value = part.value === false ? "off" : part.value;
    return `“${labelFor(part.option)}”${hasValue ? ` set to ${value}` : ""}`;
  });
  const text = words.join("");
  return text.charAt(0).toUpperCase() + text.slice(1) + (/[.?!]$/.test(text) ? "" : ".");
}

/** @param {unknown} error */
export function explain(error) {
  if (!(error instanceof Failure)) return `Something went wrong in the page. ${error}`;
  const { code, field, parts } = error;
  if (code === "page") return parts.join("");
  // A cause such as "must be a whole number" needs its field as the subject.
  const subject = field && /^(must|is) /.test(String(parts[0])) ? [`${labelFor(field)} `] : [];
  return FAILURES[code] ?? sentence([...subject, ...parts]);
}

/** @param {Work} work */
export function isSinglePicture(work) {
  return ["t2i", "x2i"].includes(work.draft.fields.task ?? "");
}

/**
 * What the reader of a story or an answer must know, on the page and in a download.
 * @param {Work} work
 */
export function caveats({ draft, ended }) {
  const isBlind = draft.fields.task === "ask" && !draft.references.length;
  return [isBlind ? "No picture was sent with this question." : [], ENDINGS[ended] ?? []].flat();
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
