/** The server's public API. Every failure becomes a `Failure`. */

/** @import { AnswerEvent, Inspection, Model } from "./types.js" */

// A stream has a comment every 15 s, so a longer silence means that the connection is gone.
const SILENCE_MS = 50_000;

export class Failure extends Error {
  /**
   * @param {string} code One of the API's, "connection_lost", or "page" for the page's own checks.
   * @param {string} [message]
   * @param {?string} [field] The API's name of the field that is at fault.
   */
  constructor(code, message = "", field = null) {
    super(message);
    this.code = code;
    this.field = field;
  }
}

/** @param {{code: string, message: string, param: ?string}} error */
function failureOf({ code, message, param }) {
  return new Failure(code, message, param);
}

/** @returns {never} */
function lost() {
  throw new Failure("connection_lost");
}

/**
 * Seeds become strings, because a JavaScript number holds only 53 of their 64 bits.
 * @param {string} json
 */
function parse(json) {
  return JSON.parse(json.replace(/([{ ]"seed": )(\d+)/g, '$1"$2"'));
}

/**
 * @param {string} route
 * @param {RequestInit} [options]
 */
async function call(route, options) {
  // This keeps a proxy's path, and drops a password in the address, which fetch would refuse.
  const url = new URL(route, location.origin + location.pathname);
  const response = await fetch(url, { cache: "no-store", ...options }).catch(lost);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  if (body?.error?.code) throw failureOf(body.error);
  // The reply is a proxy's.
  throw new Failure(response.status === 413 ? "request_too_large" : "connection_lost");
}

/** @returns {Promise<Model>} */
export async function fetchModel() {
  const response = await call("v1/models", { signal: AbortSignal.timeout(SILENCE_MS) });
  return parse(await response.text().catch(lost)).data[0];
}

/**
 * @param {Blob} file
 * @param {AbortSignal} [signal]
 * @returns {Promise<Inspection>}
 */
export async function inspect(file, signal) {
  const body = new FormData();
  body.append("image", file);
  const response = await call("v1/images/inspect", { method: "POST", body, signal });
  return parse(await response.text().catch(lost));
}

/**
 * Resolves once the server has accepted the request.
 * @param {FormData} body
 * @param {AbortSignal} signal
 */
export async function requestAnswers(body, signal) {
  const response = await call("v1/answers", { method: "POST", body, signal });
  return events(response.body ?? lost());
}

/**
 * @param {ReadableStream<Uint8Array<ArrayBuffer>>} body
 * @returns {AsyncGenerator<AnswerEvent>}
 */
async function* events(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  const hangUp = () => reader.cancel().catch(() => {});
  let unread = "";
  try {
    while (true) {
      const watchdog = setTimeout(hangUp, SILENCE_MS);
      const chunk = await reader.read().catch(lost);
      clearTimeout(watchdog);
      if (chunk.done) return;
      // Only the new text is searched, because one line can hold a picture of many megabytes.
      const [first, ...rest] = chunk.value.split("\n");
      const lines = [unread + first, ...rest];
      unread = lines.pop() ?? "";
      for (const line of lines.filter((one) => one.startsWith("data: "))) {
        const event = parse(line.slice("data: ".length));
        if (event.type === "error") throw failureOf(event.error);
        yield event;
      }
    }
  } finally {
    hangUp();
  }
}
