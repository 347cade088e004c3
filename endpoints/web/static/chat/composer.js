// The box where a message is written, and files are picked, pasted or dropped.

import { byId } from "../dom.js";
import { clearProblems, showProblem } from "../problems.js";
import { forTab } from "../stored.js";
import { fileItems, readAttachment } from "./attachments.js";

const [form, input, picker, view] = ["chat-form", "message", "attach-file", "chat-view"].map(byId);
let attached = [];
let reading = Promise.resolve();

function setWords(text) {
  forTab.set("draft", (input.value = text));
}

function setAttached(files) {
  attached = files;
  const items = fileItems(files, (removed) => {
    setAttached(attached.filter((file) => file !== removed));
    input.focus();
  });
  byId("attached").replaceChildren(...items);
}

function attach([...files]) {
  clearProblems(form);
  reading = reading.then(async () => {
    const refusals = [];
    for (const file of files) {
      await readAttachment(file).then(
        (read) => setAttached([...attached, read]),
        ({ message }) => refusals.push(`${file.name} was not attached. ${message}`),
      );
    }
    showProblem(form.querySelector(".problem"), { message: refusals.join("\n") });
  });
}

/** Empties the box, and returns its `content` and `files`, or null if it held nothing. */
export async function takeDraft() {
  await reading;
  if (!input.value.trim() && !attached.length) return null;
  const draft = { content: input.value, files: attached };
  setWords("");
  setAttached([]);
  return draft;
}

/** Puts a draft back, before whatever has been written since. */
export function restoreDraft({ content, files }) {
  setWords([content, input.value].filter(Boolean).join("\n"));
  setAttached([...files, ...attached]);
}

/** Whether a key means "send". A phone's keyboard has no Shift+Enter, so there Enter breaks the line. */
export const isSendKey = ({ key, shiftKey, isComposing }) =>
  key === "Enter" && !shiftKey && !isComposing && !matchMedia("(pointer: coarse)").matches;

input.value = forTab.get("draft") ?? "";
input.addEventListener("input", () => forTab.set("draft", input.value));
input.addEventListener("keydown", (event) => {
  if (!isSendKey(event)) return;
  event.preventDefault();
  form.requestSubmit();
});
byId("attach").addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  attach(picker.files);
  picker.value = ""; // or the same file could not be chosen again
});
input.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  const isRichText = types.includes("text/html") && types.includes("text/plain"); // offices add a picture of it
  if (!files.length || isRichText) return;
  event.preventDefault();
  attach(files);
});
view.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
view.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});
