// The conversation. It lasts as long as the tab.

import { byId, element, followingEnd } from "./dom.js";
import { usageLine } from "./format.js";
import { generate, speakerName } from "./generate.js";
import { render } from "./markdown.js";
import { forDevice, forTab } from "./stored.js";
import { Task } from "./task.js";

const [form, input, system] = ["chat-form", "message", "system"].map(byId);
const [log, scroller] = ["messages", "chat-scroll"].map(byId);
const task = new Task(form, send);
let messages = forTab.get("chat") ?? []; // a reply also has `reasoning` and a `note`

function bubble(message) {
  if (message.role === "user") {
    return element("article", { className: "user words", ariaLabel: "You" }, message.content);
  }
  const made = element(
    "article",
    { className: "assistant", ariaLabel: "Reply" },
    element("details", {}, element("summary", {}, "Reasoning"), element("p")),
    element("div", { className: "words" }),
    element("p", { className: "hint" }),
  );
  fill(made, message);
  return made;
}

function fill({ children: [details, words, footer] }, { reasoning, content, note }) {
  details.hidden = !reasoning;
  details.lastChild.textContent = reasoning.trim();
  words.replaceChildren(...render(content));
  footer.textContent = note;
}

function showAll() {
  log.replaceChildren(...messages.map(bubble));
  scroller.scrollTop = scroller.scrollHeight;
  settle();
}

function settle() {
  forTab.set("chat", messages);
  byId("new-chat").hidden = byId("regenerate").hidden = task.isRunning || !messages.length;
}

/** Answers `history`. If nothing at all arrives, the conversation stays as it was. */
async function answer(history) {
  const before = messages;
  const reply = { role: "assistant", reasoning: "", content: "", note: "" };
  const sent = history.map(({ role, content }) => ({ role, content }));
  if (system.value.trim()) sent.unshift({ role: "system", content: system.value });
  const notes = [speakerName()];
  messages = [...history, reply];
  log.ariaBusy = "true";

  const outcome = await task.run(async (signal) => {
    showAll();
    const usage = await generate("v1/chat/completions", { messages: sent }, signal, (choices) => {
      for (const { message, delta = message, finish_reason: reason } of choices) {
        reply.reasoning += delta.reasoning_content ?? "";
        reply.content += delta.content ?? "";
        if (reason === "length") notes.push("cut at the length limit");
      }
      followingEnd(scroller, () => fill(log.lastChild, reply));
    });
    notes.push(usageLine(usage));
  });

  log.ariaBusy = "false";
  if (outcome !== "done" && !reply.content && !reply.reasoning) {
    messages = before;
    showAll();
    return false;
  }
  reply.note = [...notes, ...(outcome === "done" ? [] : [outcome])].join(" · ");
  followingEnd(scroller, () => fill(log.lastChild, reply));
  settle();
  return true;
}

async function send() {
  const content = input.value;
  if (!content.trim()) return;
  input.value = "";
  if (!(await answer([...messages, { role: "user", content }]))) {
    input.value = [content, input.value].filter(Boolean).join("\n");
  }
}

input.addEventListener("keydown", (event) => {
  // A phone's keyboard has no Shift+Enter, so there Enter starts a new line.
  const hasKeyboard = !matchMedia("(pointer: coarse)").matches;
  if (event.key === "Enter" && hasKeyboard && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    form.requestSubmit();
  }
});
byId("regenerate").addEventListener("click", () => {
  task.button.focus();
  answer(messages.slice(0, -1));
});
byId("new-chat").addEventListener("click", () => {
  messages = [];
  task.problem.textContent = "";
  showAll();
  input.focus();
});
system.value = forDevice.get("system") ?? "";
system.addEventListener("input", () => forDevice.set("system", system.value));
showAll();
