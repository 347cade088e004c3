// The conversation that this tab has open, and keeping it in step with the store.

import { confirmed } from "../confirm.js";
import { byId } from "../dom.js";
import { forTab } from "../stored.js";
import { Conversation } from "./conversation.js";
import { deleteChat, onStored, readChat } from "./store.js";

const warning = byId("unsaved");
const listeners = [];
const inHand = new Set(); // those that are ahead of the store: being answered, or not yet saved

export let current = new Conversation();

/** `listener` is called when the open conversation has changed, or another has been opened. */
export const onShown = (listener) => listeners.push(listener);

const heldWith = (id) => [...inHand].find((conversation) => conversation.id === id);

function announce() {
  for (const listener of listeners) listener();
}

function show(conversation) {
  current = conversation;
  forTab.set("open", current.id);
  if (!inHand.size) warning.hidden = true;
  announce();
}

/** Shows and stores the changes to a conversation, which need not be the open one. */
export async function commit(conversation) {
  inHand.add(conversation);
  announce();
  try {
    await conversation.save();
    if (conversation.isSaved && !conversation.isBusy) inHand.delete(conversation);
    if ([...inHand].every(({ isSaved }) => isSaved)) warning.hidden = true;
  } catch ({ message }) {
    byId("unsaved-reason").textContent = message;
    warning.hidden = false;
  }
}

/** Takes in what other tabs have done to the open conversation. */
export async function catchUp() {
  await current.reload().catch(() => {}); // the list reports a store that cannot be read
  announce();
}

/** Opens the chat with this id, or else a new one. */
export async function openChat(id) {
  if (id === current.id) return;
  if (!warning.hidden && !current.isSaved) {
    if (!(await confirmed("Leave this chat?", "What is not saved of it will be lost.", "Leave"))) return;
    inHand.delete(current);
  }
  show(heldWith(id) ?? new Conversation(id && (await readChat(id))));
}

/** Deletes a chat, unless a reply that would bring it back is being written. */
export async function removeChat(id) {
  const held = heldWith(id);
  if (held?.isBusy) throw new Error("A reply is being written in that chat. Stop it first.");
  inHand.delete(held);
  if (id === current.id) show(new Conversation());
  await deleteChat(id);
}

/** Tortie 0.1 kept one chat in the tab. It stays there until the store has it. */
async function adopt(messages) {
  const conversation = new Conversation();
  messages.reduce((parent, message) => conversation.add(parent, message).id, null);
  show(conversation);
  await commit(conversation);
  if (conversation.isSaved) forTab.set("chat", null);
}

/** Opens what this tab had open before a reload. */
export async function reopen() {
  if (forTab.get("chat")?.length) return adopt(forTab.get("chat"));
  const id = forTab.get("open");
  const chat = id && (await readChat(id).catch(() => null));
  if (!current.messages.length) show(chat ? new Conversation(chat) : current);
}

onStored((id, isOwn) => {
  if (id === current.id && !isOwn) catchUp();
  if (!warning.hidden && !heldWith(id)) inHand.forEach(commit); // another chat may have made room
});
addEventListener("beforeunload", (event) => inHand.size && event.preventDefault());
