// The list of chats, with search, rename and delete.

import { confirmed } from "../confirm.js";
import { byId, element, iconButton, setChildren, setText } from "../dom.js";
import { goToChat } from "../navigation.js";
import { clearProblems, showProblem } from "../problems.js";
import { exportChat } from "./backup.js";
import { current, onShown, openChat, removeChat } from "./open.js";
import { chatsWith } from "./search.js";
import { listChats, onStored, renameChat } from "./store.js";

const [list, search, problem] = ["chats", "search", "history-problem"].map(byId);
let rows = new Map(); // by a chat's id; kept, so that the focus and a half-typed name stay
let newest = 0;

async function attempt(action) {
  clearProblems(list);
  await action().catch((error) => showProblem(problem, error));
}

async function open(id) {
  await openChat(id);
  goToChat();
}

async function remove(id, opener) {
  opener.focus(); // the dialog gives the focus back, which a hidden button could not take
  if (!(await confirmed("Delete this chat?", opener.textContent))) return;
  await removeChat(id);
  search.focus(); // the button is about to go
}

function rename(id, opener) {
  const box = element("input", { value: opener.textContent, ariaLabel: "Name", dir: "auto", maxLength: 200 });
  box.onkeydown = (event) => {
    if (!["Enter", "Escape"].includes(event.key) || event.isComposing) return;
    event.preventDefault();
    if (event.key === "Escape") box.value = "";
    box.blur();
    opener.focus();
  };
  box.onblur = () => {
    box.onblur = null; // removing the box would call it again
    box.remove();
    if (box.value.trim()) attempt(() => renameChat(id, box.value.trim()));
  };
  opener.before(box); // history.css hides what follows it
  box.focus();
  box.select();
}

function row(id) {
  const opener = element("button", { className: "title", dir: "auto", onclick: () => attempt(() => open(id)) });
  const tools = [
    iconButton("pencil", "Rename", () => rename(id, opener)),
    iconButton("download", "Export", () => attempt(() => exportChat(id))),
    iconButton("trash", "Delete chat", () => attempt(() => remove(id, opener))),
  ];
  return element("li", {}, opener, ...tools);
}

function markOpen() {
  for (const [id, item] of rows) item.ariaCurrent = id === current.id ? "true" : null;
}

async function show() {
  const [turn, query] = [++newest, search.value.trim()];
  const chats = await (query ? chatsWith(query) : listChats());
  if (turn !== newest) return;
  chats.sort((a, b) => b.updated - a.updated);
  rows = new Map(chats.map(({ id }) => [id, rows.get(id) ?? row(id)]));
  for (const { id, title, updated } of chats) {
    const opener = rows.get(id).querySelector(".title");
    setText(opener, title || "Untitled");
    opener.title = `${title}\n${new Date(updated).toLocaleString()}`;
  }
  setChildren(list, [...rows.values()]);
  markOpen();
  setText(byId("no-chats"), chats.length ? "" : query ? "No chat has those words." : "Your chats will be listed here.");
}

const refresh = () => show().catch((error) => showProblem(problem, error));

for (const button of document.querySelectorAll(".new-chat")) button.addEventListener("click", () => open());
search.addEventListener("input", refresh);
onStored(refresh);
onShown(markOpen);
refresh();
