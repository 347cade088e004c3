// Asks before something is lost for good.

import { byId } from "./dom.js";

const dialog = byId("confirm-dialog");

/** Resolves to whether the user chose `verb`. */
export function confirmed(question, detail, verb = "Delete") {
  byId("confirm-question").textContent = question;
  byId("confirm-detail").textContent = detail;
  byId("confirm-yes").textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

byId("confirm-yes").addEventListener("click", () => dialog.close("yes"));
byId("confirm-no").addEventListener("click", () => dialog.close());
