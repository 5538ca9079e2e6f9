/** Conversions between base64, canvases and picture files. */

const THUMBNAIL_SIDE = 384;

/**
 * @param {string} base64
 * @param {string} format png, jpeg or webp
 */
export function fileOf(base64, format) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Blob([bytes], { type: `image/${format}` });
}

/** @param {HTMLCanvasElement} canvas */
export function contextOf(canvas) {
  const context = canvas.getContext("2d");
  if (!context) throw new Error("The browser gives no canvas.");
  return context;
}

/**
 * @param {HTMLCanvasElement} canvas
 * @param {string} [type]
 * @returns {Promise<Blob>}
 */
export function canvasFile(canvas, type = "image/png") {
  return new Promise((resolve, reject) => {
    canvas.toBlob((blob) => (blob ? resolve(blob) : reject(new Error("Out of memory."))), type);
  });
}

/**
 * @param {number} width
 * @param {number} height
 */
function blankCanvas(width, height) {
  const size = { width: Math.ceil(width), height: Math.ceil(height) };
  return Object.assign(document.createElement("canvas"), size);
}

/** @param {Blob} file */
export async function thumbnailOf(file) {
  const picture = await createImageBitmap(file);
  const scale = Math.min(1, THUMBNAIL_SIDE / Math.max(picture.width, picture.height));
  const canvas = blankCanvas(picture.width * scale, picture.height * scale);
  const context = contextOf(canvas);
  context.imageSmoothingQuality = "high";
  context.drawImage(picture, 0, 0, canvas.width, canvas.height);
  return canvasFile(canvas, "image/jpeg");
}

/**
 * The mask as the API takes it: transparent where it is painted, and opaque elsewhere.
 * @param {Blob} painted
 */
export async function maskForApi(painted) {
  const picture = await createImageBitmap(painted);
  const canvas = blankCanvas(picture.width, picture.height);
  const context = contextOf(canvas);
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.globalCompositeOperation = "destination-out";
  context.drawImage(picture, 0, 0);
  return canvasFile(canvas);
}
