/** One request, from sending it to its last event. */

import { bytesOf, Failure, requestAnswers } from "./api.js";
import { keep } from "./gallery.js";
import { checkUpload, models } from "./model.js";
import { fileOf, maskForApi } from "./pictures.js";
import { addNote, setStatus, showFailure, showWorks } from "./stage.js";
import { newId } from "./storage.js";
import { duration, isSinglePicture, sentence } from "./wording.js";
import { WorkView } from "./work-view.js";

/** @import { AnswerEvent, Draft, PicturePart, TextPart, Work } from "./types.js" */

const NOT_KEPT =
  "The browser has no room for this in the gallery, or does not allow it. Download it now.";

/** @param {Draft} draft */
async function bodyOf({ fields, references }) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  body.append("previews", "true");
  for (const { file } of references) body.append("image[]", file);
  const mask = ["x2i", "t2i"].includes(fields.task ?? "") && references[0]?.mask;
  if (mask) body.append("mask", await maskForApi(mask));
  checkUpload(bytesOf(body));
  return body;
}

/** Follows one answer's events, and keeps its view and the gallery up to date. */
class Answer {
  /** @type {"starting" | "waiting" | "reading" | "writing" | "drawing" | "done"} */
  phase = "starting";
  progress = 0;
  /** @type {number | undefined} */
  secondsLeft;
  pictures = 0;
  #began = { time: 0, progress: 0 };
  /** @type {TextPart | undefined} */
  #unfinishedText;
  #isKept = false;

  /** @param {Work} work */
  constructor(work) {
    this.work = work;
    this.view = new WorkView(work);
    if (isSinglePicture(work)) this.view.drawing({ grid: [1, 1], rows: 0 });
  }

  /** @param {AnswerEvent} event */
  async take(event) {
    const { work, view } = this;
    for (const note of event.note_parts ?? []) addNote(sentence(note));
    switch (event.type) {
      case "answer.queued":
        this.phase = "waiting";
        break;
      case "answer.started": {
        const parent = models.find(({ id }) => id === event.model)?.parent;
        this.phase = "reading";
        work.model = parent ? `${parent} + ${event.model}` : event.model;
        work.draft = { ...work.draft, fields: { ...work.draft.fields, seed: event.seed, n: "" } };
        work.settings = {
          request: event.request,
          model: parent ?? event.model,
          adapters: event.adapters,
          options: event.options,
          references: work.draft.references.length,
        };
        break;
      }
      case "answer.text.delta":
        this.phase = "writing";
        this.#unfinishedText ??= { kind: event.kind, text: "" };
        this.#unfinishedText.text += event.text;
        view.write(event);
        break;
      case "answer.text.done":
        this.#unfinishedText = undefined;
        this.#add({ kind: event.kind, text: event.text });
        break;
      case "answer.image.rows":
      case "answer.image.diagonals":
        this.#advance(event.progress);
        view.drawing(event);
        break;
      case "answer.image.partial":
        view.preview(`data:image/${event.output_format};base64,${event.b64_json}`);
        break;
      case "answer.image.done": {
        const [width = 1, height = 1] = event.size.split("x").map(Number);
        const file = fileOf(event.b64_json, event.output_format);
        this.#add({ kind: "picture", file, width, height });
        this.phase = "writing";
        this.pictures += 1;
        // A story is stored after each picture, so that closing the tab loses none.
        if (!isSinglePicture(work)) await this.#store();
        break;
      }
      case "answer.completed":
        work.ended = event.ended;
        await this.finish();
    }
  }

  /** Keeps what there is, even if the answer was cut short. */
  async finish() {
    if (this.phase === "done") return;
    this.phase = "done";
    this.progress = 1;
    if (this.#unfinishedText) this.#add(this.#unfinishedText);
    if (isSinglePicture(this.work) ? this.pictures : this.work.parts.length) {
      this.view.finish();
      await this.#store();
    } else {
      this.view.root.remove();
      if (this.work.ended !== "unfinished") addNote("The model gave an empty answer.");
    }
  }

  /** @param {TextPart | PicturePart} part */
  #add(part) {
    if (part.kind === "picture" || part.text.trim()) this.work.parts.push(part);
    this.view.add(part);
  }

  /** @param {number} progress */
  #advance(progress) {
    const time = performance.now() / 1000;
    if (this.phase !== "drawing") this.#began = { time, progress };
    const speed = (progress - this.#began.progress) / (time - this.#began.time);
    this.phase = "drawing";
    this.progress = progress;
    this.secondsLeft = speed > 0 ? (1 - progress) / speed : undefined;
  }

  async #store() {
    try {
      await keep(this.work, this.#isKept);
      this.#isKept = true;
    } catch {
      showFailure(NOT_KEPT);
    }
  }
}

/** @param {Answer[]} answers */
function showProgress(answers) {
  const drawing = answers.filter(({ phase }) => phase === "drawing");
  const [first] = drawing;
  /** @param {Answer["phase"]} wanted */
  const any = (wanted) => answers.some(({ phase }) => phase === wanted);
  if (first) {
    const progress = answers.reduce((sum, answer) => sum + answer.progress, 0) / answers.length;
    const estimates = drawing.flatMap((answer) => answer.secondsLeft ?? []);
    const known = estimates.length > 0 && !any("waiting");
    const text = isSinglePicture(first.work)
      ? "Drawing…"
      : `Drawing picture ${first.pictures + 1}…`;
    setStatus(text, progress, known ? Math.max(...estimates) : undefined);
  } else if (any("writing")) {
    setStatus("Writing…");
  } else if (any("reading")) {
    setStatus("Reading the prompt…");
  } else {
    setStatus(any("waiting") ? "Waiting for its turn…" : "Starting…");
  }
}

/**
 * Raises if the request is refused, fails or is stopped. What was finished by then is kept.
 * @param {Draft} draft
 * @param {AbortSignal} signal
 * @param {number} heartbeat As for `requestAnswers`.
 */
export async function run(draft, signal, heartbeat) {
  const created = Date.now();
  const events = await requestAnswers(await bodyOf(draft), signal, heartbeat);
  const answers = Array.from({ length: Number(draft.fields.n ?? 1) }, (_, number) => {
    const id = newId(created - number); // The first answer comes first in the gallery.
    return new Answer({ id, created, model: "", draft, parts: [], ended: "unfinished" });
  });
  showWorks(answers.map(({ view }) => view.root));
  showProgress(answers);
  try {
    for await (const event of events) {
      await answers[event.answer]?.take(event);
      if (answers.some(({ phase }) => phase !== "done")) showProgress(answers);
    }
    if (answers.some(({ phase }) => phase !== "done")) throw new Failure("connection_lost");
  } finally {
    for (const answer of answers) await answer.finish();
  }
  setStatus(`Done in ${duration((Date.now() - created) / 1000)}.`);
}
