/** The shapes of the data that the modules share. */

/**
 * @typedef {object} Reference
 * @property {string} name
 * @property {Blob} file The bytes as they were given, so that a result keeps its own codes.
 * @property {Blob} preview The picture as the server reads it, in a format that browsers show.
 * @property {(string | null)[]} [digests] They are missing until the server has read the file.
 * @property {Blob} [mask] Opaque where it is painted. It applies while the reference is first.
 */

/**
 * What the form holds.
 * @typedef {object} Draft
 * @property {Record<string, string>} fields By their names in the API.
 * @property {Reference[]} references
 */

/** @typedef {{kind: "text" | "global_cot" | "image_cot", text: string}} TextPart */
/** @typedef {{kind: "picture", file: Blob, width: number, height: number}} PicturePart */

/**
 * One answer of the model. The gallery stores these.
 * @typedef {object} Work
 * @property {string} id Ids sort by time.
 * @property {number} created Milliseconds since 1970.
 * @property {string} model
 * @property {Draft} draft With this answer's own seed.
 * @property {(TextPart | PicturePart)[]} parts
 * @property {string} ended The API's reason, or "unfinished".
 * @property {Blob} [thumbnail]
 * @property {Settings} [settings] Release 0.1 did not keep them.
 */

/**
 * @typedef {object} Task
 * @property {Record<string, unknown>} defaults
 * @property {string[]} examples
 */

/** @typedef {{name: string, scale: number, digest: string}} Adapter */

/**
 * @typedef {object} Model
 * @property {string} id
 * @property {string} [parent] The loaded model, if `id` names an adapter.
 * @property {Record<string, Task | undefined>} tasks
 * @property {Record<string, unknown>} options
 * @property {Adapter[]} adapters
 * @property {{n: number, references: number, body_bytes: number, heartbeat_seconds: number}} limits
 */

/** @typedef {(string | {option: string, value?: unknown})[]} Message */

/**
 * How a result was made.
 * @typedef {object} Settings
 * @property {Record<string, unknown>} request With the defaults filled in.
 * @property {?string} model
 * @property {Adapter[]} adapters
 * @property {Record<string, unknown>} options The model's.
 * @property {number} references
 */

/**
 * @typedef {object} Inspection
 * @property {string} b64_json
 * @property {string} digest
 * @property {?string} full_size_digest A huge picture has this one where it is not shrunk.
 * @property {?(Settings & {reference_digests: (string | null)[], mask: boolean})} settings
 * @property {Message[]} note_parts
 */

/**
 * How much of a picture is drawn.
 * @typedef {object} Extent
 * @property {[number, number]} grid Rows and columns of codes.
 * @property {number} rows
 * @property {number} [diagonals] Where the model draws from the top left corner outwards.
 */

/**
 * @typedef {{answer: number, note_parts?: Message[]} & (
 *   | {type: "answer.queued"}
 *   | {type: "answer.started", seed: string, model: string}
 *     & Pick<Settings, "request" | "adapters" | "options">
 *   | {type: "answer.text.delta" | "answer.text.done", kind: TextPart["kind"], text: string}
 *   | {type: "answer.image.rows" | "answer.image.diagonals", progress: number} & Extent
 *   | {type: "answer.image.partial", output_format: string, b64_json: string}
 *   | {type: "answer.image.done", size: string, output_format: string, b64_json: string}
 *   | {type: "answer.completed", ended: string}
 * )} AnswerEvent
 */

export {};
