/** Drawing a painted part of a result again. */

import { refusal } from "./api.js";
import { fillForm } from "./composer.js";
import { paintMask } from "./mask-editor.js";
import { setReferences } from "./references.js";

/** @import { Draft, Work } from "./types.js" */

// The result has its size already, and the same seed would draw the same part.
const NOT_REUSED = ["seed", "size", "aspect", "extend"];

/** @type {{isBusy: () => boolean, start: (draft: Draft) => unknown}} */
let runner;

/** @param {typeof runner} given */
export function setUpRedo(given) {
  runner = given;
}

/**
 * A picture that was made from text is drawn again at once, from its own prompt. For an edit, the
 * form gets a masked edit of the result.
 * @param {Work} work
 * @param {File} file
 */
export async function redoPart({ draft }, file) {
  if (draft.fields.task === "t2i" && runner.isBusy()) {
    throw refusal("Wait for the request that is running, or stop it.");
  }
  const result = { name: file.name, file, preview: file };
  const mask = await paintMask(result);
  if (!mask) return;
  const reused = Object.entries(draft.fields).filter(([name]) => !NOT_REUSED.includes(name));
  const fields = Object.fromEntries(reused.filter(([, value]) => value));
  const references = [{ ...result, mask }, ...draft.references.slice(1)];
  if (fields.task === "t2i") {
    delete fields.area;
    runner.start({ fields, references });
  } else {
    fillForm(fields, "");
    setReferences(references);
  }
}
