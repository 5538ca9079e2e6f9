/** The ways in which pictures come in: the file pickers, dropping and pasting. */

import { openDialog } from "./dialogs.js";
import { byId } from "./dom.js";

/** @typedef {(files: File[]) => unknown} Receiver */

/**
 * @param {string} buttonId
 * @param {string} inputId
 * @param {Receiver} receive
 */
function connectPicker(buttonId, inputId, receive) {
  const input = byId(inputId, HTMLInputElement);
  byId(buttonId, HTMLButtonElement).onclick = () => input.click();
  input.onchange = () => {
    const files = [...(input.files ?? [])];
    input.value = ""; // so that the same file can be chosen again
    if (files.length) receive(files);
  };
}

/**
 * @param {Receiver} asReferences
 * @param {Receiver} asSettings
 */
export function receivePictures(asReferences, asSettings) {
  connectPicker("add-reference", "reference-files", asReferences);
  connectPicker("load-settings", "settings-file", asSettings);

  document.addEventListener("paste", (event) => {
    const files = [...(event.clipboardData?.files ?? [])];
    // Text that is copied from an office program comes with a picture of itself.
    const isText = event.clipboardData?.types.includes("text/rtf");
    if (!files.length || isText || openDialog()) return;
    event.preventDefault();
    asReferences(files);
  });

  const overlay = byId("drop", HTMLElement);
  const settingsZone = byId("drop-settings", HTMLElement);
  /** @param {DragEvent} event */
  const isOverSettings = ({ target }) => target instanceof Node && settingsZone.contains(target);
  document.addEventListener("dragover", (event) => {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    overlay.hidden = false;
    overlay.classList.toggle("for-settings", isOverSettings(event));
  });
  overlay.ondragleave = (event) => {
    overlay.hidden = !event.relatedTarget;
  };
  document.addEventListener("drop", (event) => {
    overlay.hidden = true;
    const files = [...(event.dataTransfer?.files ?? [])];
    if (!files.length) return;
    event.preventDefault(); // The browser would leave the page and show the file.
    (isOverSettings(event) ? asSettings : asReferences)(files);
  });
}
