/** The panel of the current request: its status, notes, errors and answers. */

import { byId, element, reveal } from "./dom.js";
import { duration } from "./wording.js";

const stage = byId("stage", HTMLElement);
const status = byId("status", HTMLElement);
const bar = byId("progress", HTMLProgressElement);
const failure = byId("failure", HTMLElement);
const notes = byId("notes", HTMLElement);
const works = byId("works", HTMLElement);
const stopButton = byId("stop", HTMLButtonElement);
const startButton = byId("start", HTMLButtonElement);

/** @param {(() => void) | undefined} stop What Stop does, or undefined if nothing is running. */
function setRunning(stop) {
  stopButton.onclick = stop ?? null;
  stopButton.hidden = !stop;
  bar.hidden = !stop;
  // Not `disabled`, which would take the keyboard's focus away.
  startButton.ariaDisabled = String(Boolean(stop));
  startButton.textContent = stop ? "Working…" : "Start";
}

/**
 * Clears the last request away, so that no status or failure can seem to be about it.
 * @param {string} title
 * @param {() => void} stop
 */
export function beginRequest(title, stop) {
  Object.assign(byId("stage-title", HTMLElement), { textContent: title, title });
  byId("status-bar", HTMLElement).hidden = false;
  failure.hidden = true;
  notes.replaceChildren();
  works.replaceChildren();
  setRunning(stop);
  setStatus("Sending…");
}

export function endRequest() {
  if (document.activeElement === stopButton) startButton.focus({ preventScroll: true });
  setRunning(undefined);
}

/**
 * @param {string} text Screen readers announce it, so it changes seldom.
 * @param {number} [progress] From 0 to 1, if it is known.
 * @param {number} [secondsLeft]
 */
export function setStatus(text, progress, secondsLeft) {
  if (status.textContent !== text) status.textContent = text;
  if (progress === undefined) bar.removeAttribute("value");
  else bar.value = progress;
  const percent = progress === undefined ? "" : `${Math.floor(100 * progress)}%`;
  const left = secondsLeft === undefined ? "" : `, about ${duration(secondsLeft)} left`;
  byId("time-left", HTMLElement).textContent = percent + left;
  document.title = percent ? `${percent} · emu-gen` : "emu-gen";
}

/**
 * Shows the answers of the request, and brings the panel into view.
 * @param {HTMLElement[]} views
 */
export function showWorks(views) {
  works.replaceChildren(...views);
  const { top } = stage.getBoundingClientRect();
  if (top < 0 || top > innerHeight / 4) reveal(stage, "start");
}

/** @param {string} text */
export function addNote(text) {
  if ([...notes.children].some((note) => note.textContent === text)) return;
  notes.append(element("li", {}, text));
}

/** @param {string} text */
export function showFailure(text) {
  failure.textContent = text;
  failure.hidden = false;
  reveal(failure, "center");
}
