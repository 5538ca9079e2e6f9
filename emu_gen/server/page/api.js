/** The server's public API. Every failure becomes a `Failure`. */

/** @import { AnswerEvent, Inspection, Message, Model } from "./types.js" */

// A connection that drops packets raises no error, so each wait has an end.
const MODEL_MS = 15_000;
const REPLY_MS = 50_000;
const MISSED_HEARTBEATS = 4;
const SLOWEST_BYTES_PER_MS = 20; // A browser does not tell how far an upload has come.

export class Failure extends Error {
  /**
   * @param {string} code One of the API's, "connection_lost", or "page" for the page's own checks.
   * @param {Message} [parts]
   * @param {?string} [field] The API's name of the field that is at fault.
   */
  constructor(code, parts = [], field = null) {
    super(code);
    this.code = code;
    this.parts = parts;
    this.field = field;
  }
}

/**
 * A failure of one of the page's own checks.
 * @param {string} text
 * @param {string} [field]
 */
export function refusal(text, field) {
  return new Failure("page", [text], field);
}

/** @param {{code: string, parts: Message, param: ?string}} error */
function failureOf({ code, parts, param }) {
  return new Failure(code, parts, param);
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

/** @param {Response} response */
async function readJson(response) {
  return parse(await response.text().catch(lost));
}

/** @param {FormData} body */
export function bytesOf(body) {
  return new Blob([...body.values()]).size;
}

/**
 * @template T
 * @param {string} route
 * @param {(response: Response) => T} read Its time counts as waiting for the reply.
 * @param {FormData} [body]
 * @param {AbortSignal} [signal]
 */
async function call(route, read, body, signal) {
  // This keeps a proxy's path, and drops a password in the address, which fetch would refuse.
  const url = new URL(route, location.origin + location.pathname);
  const patience = body ? REPLY_MS + bytesOf(body) / SLOWEST_BYTES_PER_MS : MODEL_MS;
  const deadline = new AbortController();
  const timer = setTimeout(() => deadline.abort(), patience);
  try {
    const response = await fetch(url, {
      method: body ? "POST" : "GET",
      body,
      cache: "no-store",
      signal: AbortSignal.any(signal ? [signal, deadline.signal] : [deadline.signal]),
    }).catch(lost);
    if (response.ok) return await read(response);
    const reply = await response.json().catch(() => null);
    if (reply?.error?.code) throw failureOf(reply.error);
    // The reply is a proxy's.
    throw new Failure(response.status === 413 ? "request_too_large" : "connection_lost");
  } finally {
    clearTimeout(timer);
  }
}

/** @returns {Promise<[Model, ...Model[]]>} */
export async function fetchModels() {
  return (await call("v1/models", readJson)).data;
}

/**
 * @param {Blob} file
 * @param {AbortSignal} [signal]
 * @returns {Promise<Inspection>}
 */
export async function inspect(file, signal) {
  const body = new FormData();
  body.append("image", file);
  return call("v1/images/inspect", readJson, body, signal);
}

/**
 * Resolves once the server has accepted the request.
 * @param {FormData} body
 * @param {AbortSignal} signal
 * @param {number} heartbeat The most seconds that the server lets a stream be silent.
 */
export function requestAnswers(body, signal, heartbeat) {
  return call("v1/answers", (response) => events(response.body ?? lost(), heartbeat), body, signal);
}

/**
 * @param {ReadableStream<Uint8Array<ArrayBuffer>>} body
 * @param {number} heartbeat
 * @returns {AsyncGenerator<AnswerEvent>}
 */
async function* events(body, heartbeat) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  const hangUp = () => reader.cancel().catch(() => {});
  let unread = "";
  try {
    while (true) {
      const watchdog = setTimeout(hangUp, MISSED_HEARTBEATS * heartbeat * 1000);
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
