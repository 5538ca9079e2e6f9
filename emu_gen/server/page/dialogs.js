/** What all dialogs share: Back closes them, and a double click does not reach through them. */

const DOUBLE_CLICK_MS = 500;
const DOUBLE_CLICK_PIXELS = 16;

let isGoingBack = false;
/** @type {{event: MouseEvent, dialog: HTMLDialogElement | undefined} | undefined} */
let lastClick;

export function openDialog() {
  return [...document.querySelectorAll("dialog")].find((dialog) => dialog.open);
}

/** @param {HTMLDialogElement} dialog */
export function showDialog(dialog) {
  dialog.showModal();
  updateHistory();
}

/** An open dialog has an entry of its own in the history. */
function updateHistory() {
  if (isGoingBack || Boolean(openDialog()) === (history.state === "dialog")) return;
  if (openDialog()) {
    // Otherwise going back would undo the scrolling to the form that "Edit this" begins.
    history.scrollRestoration = "manual";
    history.pushState("dialog", "");
  } else {
    isGoingBack = true;
    history.back();
  }
}

/**
 * If a click opens or closes a dialog, a second one would press whatever is now under the pointer.
 * @param {MouseEvent} event
 */
function dropSecondClick(event) {
  if (lastClick && lastClick.dialog !== openDialog()) {
    const { timeStamp, clientX, clientY } = lastClick.event;
    const isSoon = event.detail > 1 || event.timeStamp - timeStamp < DOUBLE_CLICK_MS;
    const distance = Math.hypot(event.clientX - clientX, event.clientY - clientY);
    if (isSoon && distance < DOUBLE_CLICK_PIXELS) {
      event.stopPropagation();
      event.preventDefault();
      return;
    }
  }
  // A click that the keyboard makes has no count.
  if (event.type === "click" && event.detail) lastClick = { event, dialog: openDialog() };
}

addEventListener("pointerdown", dropSecondClick, true);
addEventListener("click", dropSecondClick, true);
addEventListener("close", updateHistory, true);
addEventListener("popstate", () => {
  if (!isGoingBack) openDialog()?.close();
  isGoingBack = false;
  updateHistory();
});
updateHistory(); // The page may have been reloaded with a dialog open.
