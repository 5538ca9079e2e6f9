/** One answer on the screen, while it is made and afterwards, with what can be done with it. */

import { addReferences, editPicture, offers } from "./composer.js";
import { openDialog } from "./dialogs.js";
import { button, element, urlOf } from "./dom.js";
import { download, pageFile, passage, pictureFile, shareablePicture } from "./download.js";
import { redoPart } from "./redo.js";
import { reuseWork } from "./settings.js";
import { caveats, isSinglePicture } from "./wording.js";

/** @import { Extent, PicturePart, Reference, TextPart, Work } from "./types.js" */

/**
 * A button that leads to the form, and so closes the viewer.
 * @param {string} icon
 * @param {string} label
 * @param {() => unknown} act
 */
function formButton(icon, label, act) {
  return button(icon, label, async () => {
    openDialog()?.close();
    await act();
  });
}

/**
 * Lays the source over the left of the picture, up to a line that can be dragged.
 * @param {HTMLElement} frame
 * @param {Reference} source
 */
function compareButton(frame, source) {
  const slider = element("input", { type: "range", ariaLabel: "How much of the source is shown" });
  const before = element("img", { src: urlOf(source.preview), alt: "The source" });
  const layer = element("div", { className: "comparison" }, before, slider);
  slider.oninput = () => layer.style.setProperty("--split", `${slider.value}%`);
  const toggle = button("compare", "Compare", () => {
    if (layer.parentNode) layer.remove();
    else frame.append(layer);
    toggle.ariaPressed = String(Boolean(layer.parentNode));
  });
  toggle.ariaPressed = "false";
  return toggle;
}

/**
 * The drawn part of a picture, as a CSS shape.
 * @param {Extent} extent
 */
function outlineOf({ grid: [height, width], rows, diagonals }) {
  if (diagonals === undefined) return `inset(0 0 ${100 - (100 * rows) / height}%)`;
  return `polygon(0 0, ${(100 * diagonals) / width}% 0, 0 ${(100 * diagonals) / height}%)`;
}

export class WorkView {
  /** @type {HTMLElement | undefined} The passage or picture that is being made. */
  #live;
  #body = element("div", { className: "parts" });
  #about = element("span", { className: "about" });
  #buttons = element("div", { className: "buttons" });

  /** @param {Work} work */
  constructor(work) {
    this.work = work;
    const footer = element("footer", {}, this.#about, this.#buttons);
    const className = `work ${isSinglePicture(work) ? "single" : "sequence"}`;
    this.root = element("article", { className }, this.#body, footer);
    const { references } = work.draft;
    if (references.length && !isSinglePicture(work)) {
      const images = references.map(({ preview, name }) =>
        element("img", { src: urlOf(preview), alt: name }),
      );
      this.root.prepend(element("header", {}, ...images));
    }
    for (const part of work.parts) this.add(part);
  }

  /** @param {TextPart} delta */
  write({ kind, text }) {
    if (!this.#live || this.#live.matches(".frame")) {
      const started = passage({ kind, text: "" });
      this.#body.insertBefore(started, this.#live ?? null);
      this.#live?.remove();
      this.#live = started;
    }
    (this.#live.querySelector("p") ?? this.#live).append(text);
  }

  /** @param {Extent} extent */
  drawing(extent) {
    if (!this.#live?.matches(".frame")) {
      this.#live = this.#body.appendChild(element("div", { className: "frame drawing" }));
    }
    this.#live.style.setProperty("--ratio", `${extent.grid[1] / extent.grid[0]}`);
    this.#live.style.setProperty("--drawn", outlineOf(extent));
  }

  /**
   * Shows the part that is drawn by now. Until the next preview, further codes are shaded.
   * @param {string} url
   */
  preview(url) {
    const image = this.#live?.querySelector("img") ?? element("img", { alt: "The picture so far" });
    const outline = this.#live?.style.getPropertyValue("--drawn") ?? "";
    image.onload = () => image.style.setProperty("clip-path", outline);
    image.src = url;
    this.#live?.append(image);
  }

  /** @param {TextPart | PicturePart} part A finished one, which replaces what was being made. */
  add(part) {
    const shown = part.kind === "picture" ? this.#figure(part) : passage(part);
    if (this.#live?.hasAttribute("open")) shown.setAttribute("open", "");
    this.#live?.remove();
    this.#live = undefined;
    if (part.kind === "picture" || part.text.trim()) this.#body.append(shown);
  }

  /** @param {HTMLElement[]} [more] Further buttons. */
  finish(more = []) {
    const { work } = this;
    if (this.#live?.matches(".frame")) this.#live.remove();
    const picture = work.parts.find((part) => part.kind === "picture");
    const single = isSinglePicture(work);
    const facts = single && picture ? [`${picture.width}×${picture.height}`] : caveats(work);
    this.#about.textContent = [`Seed ${work.draft.fields.seed}`, ...facts].join(" · ");
    if (!single) {
      const label = picture ? "Download the story" : "Download the answer";
      this.#buttons.append(button("download", label, async () => download(await pageFile(work))));
    }
    this.#buttons.append(
      formButton("reuse", "Reuse settings", () => reuseWork(work)),
      ...more,
    );
  }

  /** @param {PicturePart} part */
  #figure(part) {
    const { work } = this;
    const image = element("img", { src: urlOf(part.file), alt: work.draft.fields.prompt });
    const frame = element("div", { className: "frame" }, image);
    frame.style.setProperty("--ratio", `${part.width / part.height}`);
    const file = () => pictureFile(work, part);
    // An extended picture does not line up with its source.
    const source = isSinglePicture(work) && !work.draft.fields.extend && work.draft.references[0];
    const buttons = [
      source && compareButton(frame, source),
      offers("x2i") && formButton("edit", "Edit this", () => editPicture(file())),
      isSinglePicture(work) && formButton("brush", "Redo a part", () => redoPart(work, file())),
      offers("x2i") && formButton("add", "Add as reference", () => addReferences([file()])),
      button("download", "Download", async () => download(await shareablePicture(work, part))),
    ].flatMap((one) => one || []);
    if (isSinglePicture(work)) {
      this.#buttons.prepend(...buttons);
      return frame;
    }
    return element("figure", {}, frame, element("div", { className: "buttons" }, ...buttons));
  }
}
