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
 * Unlike `toBlob`, which waits until the browser is idle, this gives the file at once.
 * @param {HTMLCanvasElement} canvas
 * @param {"png" | "jpeg"} format
 */
export function canvasFile(canvas, format) {
  const [, base64] = canvas.toDataURL(`image/${format}`).split(",");
  if (!base64) throw new Error("Out of memory.");
  return fileOf(base64, format);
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
  Object.assign(context, { imageSmoothingQuality: "high", fillStyle: "white" });
  context.fillRect(0, 0, canvas.width, canvas.height); // A JPEG would make transparency black.
  context.drawImage(picture, 0, 0, canvas.width, canvas.height);
  return canvasFile(canvas, "jpeg");
}

/**
 * The mask in the one form that cannot be misread: white where it is painted, and black elsewhere.
 * @param {Blob} painted
 */
export async function maskForApi(painted) {
  const picture = await createImageBitmap(painted);
  const canvas = blankCanvas(picture.width, picture.height);
  const context = contextOf(canvas);
  context.drawImage(picture, 0, 0);
  Object.assign(context, { globalCompositeOperation: "source-in", fillStyle: "white" });
  context.fillRect(0, 0, canvas.width, canvas.height);
  Object.assign(context, { globalCompositeOperation: "destination-over", fillStyle: "black" });
  context.fillRect(0, 0, canvas.width, canvas.height);
  return canvasFile(canvas, "png");
}

/**
 * A PNG of ours without the chunk that holds its settings as JSON.
 * @param {Blob} file
 */
export async function withoutSettings(file) {
  const bytes = await file.arrayBuffer();
  // After the signature, each chunk has its length, its type, its data and a checksum.
  for (let at = 8, end = 0; at < file.size; at = end) {
    end = at + 12 + new DataView(bytes).getUint32(at);
    if (new TextDecoder().decode(bytes.slice(at + 8, at + 16)) === "emu-gen\0") {
      return new Blob([file.slice(0, at), file.slice(end)], { type: file.type });
    }
  }
  return file;
}
