/** Errors that are shown under the field which they are about. */

import { byId, element, reveal } from "./dom.js";

const form = byId("composer", HTMLFormElement);

export function clearFieldErrors() {
  for (const message of form.querySelectorAll(".error")) message.remove();
  for (const control of form.querySelectorAll("[aria-invalid]")) {
    control.removeAttribute("aria-invalid");
    control.removeAttribute("aria-describedby");
  }
}

/**
 * @param {HTMLElement} control
 * @param {string} text
 */
export function showFieldError(control, text) {
  const message = element("p", { className: "error", role: "alert" }, text);
  message.id = `error-${form.querySelectorAll(".error").length}`;
  const isPrompt = control.id === "prompt"; // The examples follow it in its field.
  let last = isPrompt ? control : (control.closest(".row") ?? control.closest(".field"));
  while (last?.nextElementSibling?.matches(".error")) last = last.nextElementSibling;
  last?.after(message);
  control.setAttribute("aria-invalid", "true");
  control.setAttribute("aria-describedby", message.id);
  control.closest("details")?.setAttribute("open", "");
  control.focus({ preventScroll: true });
  reveal(message, "center");
}
