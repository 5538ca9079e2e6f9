/** Files for the user to keep, or to share. None of them holds a reference. */

import { element, toast, urlOf } from "./dom.js";
import { withoutSettings } from "./pictures.js";
import { caveats, isSinglePicture, REASONING } from "./wording.js";
import { zipFile } from "./zip.js";

/** @import { PicturePart, TextPart, Work } from "./types.js" */

const STYLE = `:root { color-scheme: light dark; }
body { font: 1.125rem/1.6 system-ui, sans-serif; max-width: 45rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; line-height: 1.3; }
h1, p { white-space: pre-wrap; overflow-wrap: anywhere; }
img { display: block; max-width: 100%; margin: 1rem 0; border-radius: .25rem; }
details, footer { font-size: .9rem; opacity: .75; }`;

/** @param {Work} work */
function stem({ draft: { fields } }) {
  const words = fields.prompt?.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? ["emu-gen"];
  return `${[...words.join("-")].slice(0, 48).join("")}-${fields.seed}`;
}

/**
 * @param {Work} work
 * @param {PicturePart} part
 */
export function pictureFile(work, part) {
  const pictures = work.parts.filter((other) => other.kind === "picture");
  const number = pictures.length > 1 ? `-${pictures.indexOf(part) + 1}` : "";
  return new File([part.file], `${stem(work)}${number}.png`, { type: part.file.type });
}

/**
 * @param {Work} work
 * @param {PicturePart} part
 */
export async function shareablePicture(work, part) {
  const file = pictureFile(work, part);
  // Release 0.1, whose works have no `settings`, put the references' codes into each picture.
  if (work.settings || !work.draft.references.length) return file;
  toast("An earlier release stored the references in the settings, so these are left out.");
  return new File([await withoutSettings(file)], file.name, { type: file.type });
}

/** @param {Work[]} works */
export async function downloadAll(works) {
  const files = [];
  for (const [index, work] of works.entries()) {
    const picture = isSinglePicture(work) && work.parts.find((part) => part.kind === "picture");
    const file = await (picture ? shareablePicture(work, picture) : pageFile(work));
    // Two works can have the same prompt and seed.
    const number = String(works.length - index).padStart(String(works.length).length, "0");
    files.push(new File([file], `${number}-${file.name}`, { lastModified: work.created }));
  }
  download(await zipFile(files, "emu-gen.zip"));
}

/** @param {File} file */
export function download(file) {
  element("a", { href: urlOf(file), download: file.name }).click();
}

/**
 * @param {Blob} file
 * @returns {Promise<HTMLElement>}
 */
function embedded(file) {
  const alt = "A picture of the answer";
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(element("img", { src: String(reader.result), alt }));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/**
 * A passage as a paragraph, folded away if it is reasoning.
 * @param {TextPart} part
 */
export function passage({ kind, text }) {
  const paragraph = element("p", { dir: "auto", className: "passage" }, text.trim());
  if (kind === "text") return paragraph;
  return element("details", {}, element("summary", {}, REASONING[kind]), paragraph);
}

/**
 * One HTML file with no script. Its pictures are the server's own files, with their settings.
 * @param {Work} work
 */
export async function pageFile(work) {
  const { prompt = "", seed } = work.draft.fields;
  const parts = work.parts.map(async (part) =>
    part.kind === "picture" ? embedded(await shareablePicture(work, part)) : passage(part),
  );
  const heading = element("h1", { dir: "auto" }, prompt);
  const elements = [
    element("title", {}, prompt.slice(0, 80)),
    element("header", {}, heading),
    element("main", {}, ...(await Promise.all(parts))),
    element(
      "footer",
      {},
      [...caveats(work), `Made by emu-gen with ${work.model}, seed ${seed}.`].join(" "),
    ),
  ];
  const lines = [
    '<!doctype html>\n<meta charset="utf-8">',
    '<meta name="viewport" content="width=device-width, initial-scale=1">',
    `<style>${STYLE}</style>`,
    ...elements.map((one) => one.outerHTML),
  ];
  return new File([lines.join("\n")], `${stem(work)}.html`, { type: "text/html" });
}
