// Export and import.

import { byId, element } from "../dom.js";
import { readText } from "../files.js";
import { clearProblems, showProblem } from "../problems.js";
import { Conversation } from "./conversation.js";
import { fromFile, toFile } from "./file.js";
import { catchUp, current } from "./open.js";
import { readAllChats, readChat, writeChat } from "./store.js";

const [picker, note, problem] = ["import-file", "history-note", "history-problem"].map(byId);

function download(name, chats) {
  const text = toFile(chats.map((chat) => new Conversation(chat).record));
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  element("a", { href, download: `${name}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export async function exportChat(id) {
  const chat = id === current.id && !current.isSaved ? current.record : await readChat(id);
  download(chat.title || "chat", [chat]);
}

/** A chat that is here already gains the messages that it lacks, and loses none. */
async function importFile(file) {
  const chats = fromFile(await readText(file));
  if (!chats.length) throw new Error("It holds no chats.");
  for (const [place, chat] of chats.entries()) {
    await writeChat(chat);
    note.textContent = `Imported ${place + 1} of ${chats.length}.`;
  }
  await catchUp();
}

function begin() {
  clearProblems(problem);
  note.textContent = "";
}

byId("export").addEventListener("click", () => {
  begin();
  const name = `tortie-chats-${new Date().toISOString().slice(0, 10)}`;
  readAllChats().then((chats) => download(name, chats), (error) => showProblem(problem, error));
});
byId("export-unsaved").addEventListener("click", () => exportChat(current.id));
byId("import").addEventListener("click", () => picker.click());
picker.addEventListener("change", async () => {
  const [file] = picker.files;
  picker.value = ""; // or the same file could not be chosen again
  begin();
  await importFile(file).catch(({ message }) => showProblem(problem, { message: `${file.name} cannot be imported. ${message}` }));
});
