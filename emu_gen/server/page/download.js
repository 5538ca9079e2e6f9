/** Files for the user to keep: a picture as the server sent it, or a whole answer as one page. */

import { element, urlOf } from "./dom.js";
import { REASONING } from "./wording.js";

/** @import { PicturePart, TextPart, Work } from "./types.js" */

const STYLE = `:root { color-scheme: light dark; }
body { font: 1.125rem/1.6 system-ui, sans-serif; max-width: 45rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; line-height: 1.3; }
h1, p { white-space: pre-wrap; overflow-wrap: anywhere; }
img { display: block; max-width: 100%; margin: 1rem 0; border-radius: .25rem; }
header img { display: inline; max-height: 8rem; margin-right: .5rem; }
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

/** @param {File} file */
export function download(file) {
  element("a", { href: urlOf(file), download: file.name }).click();
}

/**
 * @param {Blob} file
 * @param {string} alt
 * @returns {Promise<HTMLElement>}
 */
function embedded(file, alt) {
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
  const references = work.draft.references.map((one) => embedded(one.preview, one.name));
  const parts = work.parts.map((part) =>
    part.kind === "picture" ? embedded(part.file, "A picture of the answer") : passage(part),
  );
  const heading = element("h1", { dir: "auto" }, prompt);
  const elements = [
    element("title", {}, prompt.slice(0, 80)),
    element("header", {}, heading, ...(await Promise.all(references))),
    element("main", {}, ...(await Promise.all(parts))),
    element("footer", {}, `Made by emu-gen with ${work.model}, seed ${seed}.`),
  ];
  const lines = [
    '<!doctype html>\n<meta charset="utf-8">',
    '<meta name="viewport" content="width=device-width, initial-scale=1">',
    `<style>${STYLE}</style>`,
    ...elements.map((one) => one.outerHTML),
  ];
  return new File([lines.join("\n")], `${stem(work)}.html`, { type: "text/html" });
}
