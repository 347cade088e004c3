// What can be done to a conversation. Only Delete loses anything: all else makes a new version.
// A change first stops the reply that is being written, which keeps its words.

import { confirmed } from "../confirm.js";
import { byId } from "../dom.js";
import { clipped } from "../format.js";
import { catchUp, commit, current, onShown, reopen } from "../history/open.js";
import { clearProblems } from "../problems.js";
import { Task } from "../task.js";
import { restoreDraft, takeDraft } from "./composer.js";
import { Log } from "./log.js";
import { showContext } from "./meter.js";
import { isSpecial } from "./probabilities.js";
import { tokensOf, writeReply } from "./reply.js";

const SAVE_EVERY_MS = 3000; // while a reply is written, in case the tab is closed
const ELSEWHERE = "A reply is being written in another chat.";

const [form, input] = ["chat-form", "message"].map(byId);
const task = new Task(form, send, { escapeIn: document });
const log = new Log({ answerAgain, branch, edit, extend, regenerate, remove, turn });
let writing = null; // the reply that is being written, in whichever conversation
let shownId;

/** On a phone, the box would bring up the keyboard. */
const focusForm = () => (matchMedia("(pointer: coarse)").matches ? task.button : input).focus();

/**
 * Writes a reply under the message with the id `parent`, going on from `tokens`. If the model adds
 * nothing, the conversation stays as it was. Returns whether that happened, and no change follows.
 */
async function write(parent, { tokens = [], reasoning = "", isBranch = false } = {}) {
  const [conversation, wasLast] = [current, current.path().at(-1)];
  const content = tokens.map(({ text }) => text).join("");
  const reply = conversation.add(parent, { role: "assistant", content, reasoning, note: "unfinished" });
  const hasGrown = () => reply.content !== content || reply.reasoning !== reasoning;
  const save = () => (conversation.markChanged(reply), commit(conversation));

  [writing, conversation.isBusy, task.note.textContent] = [reply, true, ""];
  save();
  log.showEnd();
  const saver = setInterval(save, SAVE_EVERY_MS);
  const outcome = await task.run((signal) => writeReply(conversation.before(reply), reply, tokens, signal, () => log.grow(reply)));
  clearInterval(saver);
  [writing, conversation.isBusy, task.note.textContent] = [null, false, ""];

  const isKept = hasGrown() || (outcome === "done" && (isBranch || !content));
  if (!isKept) {
    const isShown = conversation.path().includes(reply);
    conversation.remove(reply);
    if (isShown) conversation.choose(wasLast);
    if (outcome === "done") task.note.textContent = "The model had nothing to add.";
  }
  save().then(catchUp);
  return !isKept && outcome !== "replaced";
}

const answer = (parent, start) => task.inTurn(() => write(parent, start));

/** Calls `make` once no reply is being written, stores what it did, and returns its result. */
async function change(make) {
  const made = await task.inTurn(make);
  commit(current);
  return made;
}

async function send() {
  const draft = await takeDraft();
  if (!draft) return;
  const conversation = current;
  const question = conversation.add(conversation.path().at(-1)?.id ?? null, { role: "user", ...draft });
  const cameToNothing = await answer(question.id);
  if (!cameToNothing) return;
  conversation.remove(question);
  commit(conversation);
  restoreDraft(draft);
}

function answerAgain(question) {
  focusForm();
  answer(question.id);
}

function regenerate(reply) {
  focusForm();
  answer(reply.parent);
}

async function extend(reply) {
  focusForm();
  answer(reply.parent, { tokens: await tokensOf(reply), reasoning: reply.reasoning });
}

/** Goes on from `tokens`, of which the last is an alternative to one of the reply's. */
async function branch(reply, tokens) {
  focusForm();
  const endsReply = await isSpecial(tokens.at(-1).text).catch(() => false); // then the request will say why
  if (!endsReply) return answer(reply.parent, { tokens, reasoning: reply.reasoning, isBranch: true });
  const content = tokens.slice(0, -1).map(({ text }) => text).join("");
  await change(() => current.add(reply.parent, { role: "assistant", content, reasoning: reply.reasoning, note: "ended early" }));
}

async function edit(message, { content, files }, wantsAnswer) {
  const { role, reasoning, parent } = message;
  const fields = role === "user" ? { role, content, files } : { role, content, reasoning, note: "edited" };
  if (wantsAnswer) return answerAgain(await change(() => current.add(parent, fields)));
  await change(() => current.amend(message, fields));
  log.focus(current.versionsOf(message).at(-1), "edit");
}

function turn(message, step) {
  const versions = current.versionsOf(message);
  const other = versions[versions.indexOf(message) + step];
  if (!other) return;
  current.choose(other);
  commit(current);
  log.focus(other, step < 0 ? "earlier" : "later");
}

async function remove(message) {
  const later = current.removedWith(message).length - 1;
  const question = later ? `Delete this version, and the ${later === 1 ? "message" : `${later} messages`} after it?` : "Delete this message?";
  if (!(await confirmed(question, clipped(message.content, 160)))) return;
  await change(() => current.remove(message));
  focusForm();
}

onShown(() => {
  if (current.id !== shownId) {
    clearProblems(form);
    task.note.textContent = writing && !current.isBusy ? ELSEWHERE : "";
  }
  shownId = current.id;
  log.show(current, writing);
  showContext(current.path().findLast(({ context }) => context)?.context ?? 0);
});
reopen();
