// Asks for a key when the server wants one, and keeps only a key that it has accepted.

import { hasKey, request, useKey } from "./api.js";
import { byId } from "./dom.js";
import { onStatus, refresh } from "./status.js";

const dialog = byId("key-dialog");
const form = dialog.querySelector("form");
const problem = form.querySelector(".problem");
let wasLocked = false;

function ask() {
  form.reset();
  problem.textContent = "";
  byId("forget-key").hidden = !hasKey();
  dialog.showModal();
}

function adopt(key, remember) {
  useKey(key, remember);
  form.reset();
  dialog.close();
  refresh();
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  // People copy the whole line of the file as often as the key alone.
  const key = form.elements.key.value.trim().replace(/^(api|admin)_key:\s+/, "");
  try {
    await request("v1/auth/permission", null, { key });
    adopt(key, form.elements.remember.checked);
  } catch (error) {
    problem.textContent = error.status === 401 ? "The server does not know that key." : error.message;
  }
});
byId("forget-key").addEventListener("click", () => adopt("", false));
byId("close-key").addEventListener("click", () => dialog.close());
for (const button of document.querySelectorAll(".change-key")) {
  button.addEventListener("click", ask);
}

onStatus(({ state }) => {
  const isLocked = state === "locked";
  if (isLocked && !wasLocked && !dialog.open) ask();
  wasLocked = isLocked;
});
