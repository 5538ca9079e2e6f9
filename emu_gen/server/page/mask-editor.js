/** The dialog in which a mask is painted, by mouse, finger, pen or keyboard. */

import { refusal } from "./api.js";
import { showDialog } from "./dialogs.js";
import { byId, urlOf } from "./dom.js";
import { canvasFile, contextOf } from "./pictures.js";

/** @import { Reference } from "./types.js" */
/** @typedef {{x: number, y: number}} Point In the canvas's pixels. */
/** @typedef {{erases: boolean, width: number, points: Point[]}} Stroke */

const COLOUR = "#ff2d95";
const MIN_SIDE = 768; // A small picture gets a larger canvas, so that strokes look smooth.
/** @type {Record<string, [number, number] | undefined>} */
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const dialog = byId("mask-editor", HTMLDialogElement);
const canvas = byId("mask-canvas", HTMLCanvasElement);
const cursor = byId("mask-cursor", HTMLElement);
const brush = byId("mask-brush", HTMLInputElement);
const paintTool = byId("mask-paint", HTMLInputElement);
const undoButton = byId("mask-undo", HTMLButtonElement);
const context = contextOf(canvas);

/** @type {ImageBitmap | undefined} The mask that the dialog was opened with. */
let base;
/** @type {Stroke[]} */
let strokes = [];
/** @type {Stroke | undefined} */
let current;
/** @type {Point} */
let position = { x: 0, y: 0 };

/**
 * @param {Reference} reference
 * @returns {Promise<Blob | undefined>} The mask from now on, or undefined if nothing is painted.
 */
export async function paintMask(reference) {
  const source = byId("mask-source", HTMLImageElement);
  source.src = urlOf(reference.preview);
  await source.decode().catch(() => {
    throw refusal(`The browser cannot show ${reference.name} until the server has read it.`);
  });
  const scale = Math.ceil(MIN_SIDE / Math.max(source.naturalWidth, source.naturalHeight));
  canvas.width = source.naturalWidth * scale;
  canvas.height = source.naturalHeight * scale;
  byId("mask-frame", HTMLElement).style.setProperty("--ratio", `${canvas.width / canvas.height}`);
  base = reference.mask && (await createImageBitmap(reference.mask));
  strokes = [];
  current = undefined;
  position = { x: canvas.width / 2, y: canvas.height / 2 };
  paintTool.checked = true;
  cursor.hidden = true;
  redraw();
  showDialog(dialog);
  // From here on nothing waits, so the mask is in the form before Start can be pressed.
  const isKept = await new Promise((resolve) => {
    byId("mask-cancel", HTMLButtonElement).onclick = () => resolve(false);
    // Escape and Back keep the strokes too.
    const keep = () => resolve(true);
    byId("mask-done", HTMLButtonElement).onclick = dialog.oncancel = keep;
    dialog.onclose = () => dialog.open || keep();
  });
  dialog.close();
  if (!isKept || !strokes.length) return reference.mask;
  const { data } = context.getImageData(0, 0, canvas.width, canvas.height);
  const isPainted = data.some((level, at) => at % 4 === 3 && level >= 128);
  return isPainted ? canvasFile(canvas, "png") : undefined;
}

function longSide() {
  return Math.max(canvas.width, canvas.height);
}

function brushWidth() {
  return (brush.valueAsNumber / 100) * longSide();
}

/** @param {Stroke} stroke */
function draw({ erases, width, points }) {
  context.globalCompositeOperation = erases ? "destination-out" : "source-over";
  Object.assign(context, { strokeStyle: COLOUR, lineCap: "round", lineJoin: "round" });
  context.lineWidth = width;
  context.beginPath();
  for (const { x, y } of points) {
    context.lineTo(x, y);
    context.lineTo(x + 0.01, y); // A line of no length would leave no dot.
  }
  context.stroke();
}

function redraw() {
  context.reset();
  if (base) context.drawImage(base, 0, 0, canvas.width, canvas.height);
  strokes.forEach(draw);
  undoButton.disabled = strokes.length === 0;
}

/** @param {Point} point */
function moveTo(point) {
  position = point;
  cursor.hidden = false;
  cursor.style.left = `${(100 * point.x) / canvas.width}%`;
  cursor.style.top = `${(100 * point.y) / canvas.height}%`;
  cursor.style.width = `${(100 * brushWidth()) / canvas.width}%`;
  if (!current) return;
  current.points.push(point);
  draw({ ...current, points: current.points.slice(-2) });
}

function putDown() {
  current = { erases: !paintTool.checked, width: brushWidth(), points: [] };
  strokes.push(current);
  undoButton.disabled = false;
  moveTo(position);
}

function lift() {
  current = undefined;
}

/** @param {PointerEvent} event */
function follow(event) {
  if (!event.isPrimary) return;
  const box = canvas.getBoundingClientRect();
  moveTo({
    x: ((event.clientX - box.left) / box.width) * canvas.width,
    y: ((event.clientY - box.top) / box.height) * canvas.height,
  });
}

canvas.onpointerdown = (event) => {
  if (!event.isPrimary || event.button !== 0) return;
  canvas.setPointerCapture(event.pointerId);
  lift();
  follow(event);
  putDown();
};
canvas.onpointermove = follow;
canvas.onpointerup = lift;
canvas.onpointercancel = lift;
canvas.onblur = lift;
canvas.onpointerleave = () => {
  cursor.hidden = true;
};
canvas.onkeydown = (event) => {
  const arrow = ARROWS[event.key];
  if (arrow) {
    const step = longSide() / 50;
    moveTo({
      x: Math.min(Math.max(position.x + arrow[0] * step, 0), canvas.width),
      y: Math.min(Math.max(position.y + arrow[1] * step, 0), canvas.height),
    });
  } else if (event.key !== " ") {
    return;
  } else if (!event.repeat) {
    (current ? lift : putDown)();
  }
  event.preventDefault();
};
brush.oninput = () => moveTo(position);
undoButton.onclick = () => {
  strokes.pop();
  redraw();
  if (undoButton.disabled) canvas.focus();
};
byId("mask-clear", HTMLButtonElement).onclick = () => {
  // One stroke that erases everything, so that Undo brings it back.
  strokes.push({ erases: true, width: 4 * longSide(), points: [{ x: 0, y: 0 }] });
  redraw();
};
