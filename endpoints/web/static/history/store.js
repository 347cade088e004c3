// The chats, in IndexedDB. Each message is a record of its own, so tabs that write to one chat add
// to it and replace nothing. Whatever goes wrong is thrown as an error whose message is a sentence.

import { fullName } from "../stored.js";
import { openDB } from "../vendor/idb/index.js";

const VERSION = 1;
const REASONS = {
  QuotaExceededError: "The browser's storage is full. Delete some chats to make room.",
  SecurityError: "The browser's settings let this site store nothing.",
};

const listeners = [];
let database;
let tabs;

const messagesOf = (id) => IDBKeyRange.bound([id], [id, []]); // a list sorts after any string

/** `listener` gets a changed chat's id, and whether this tab changed it. */
export const onStored = (listener) => listeners.push(listener);

function upgrade(empty) {
  empty.createObjectStore("chats", { keyPath: "id" });
  empty.createObjectStore("messages", { keyPath: ["chat", "id"] });
}

/** At the first use, since where storage is blocked, Firefox refuses the channel too. */
function connect() {
  tabs ??= new BroadcastChannel(fullName("chats"));
  tabs.onmessage = ({ data: id }) => listeners.forEach((listener) => listener(id, false));
  return openDB(fullName("chats"), VERSION, { upgrade, terminated: () => (database = null) });
}

async function transact(mode, work) {
  try {
    database ??= connect();
    const transaction = (await database).transaction(["chats", "messages"], mode);
    const stores = { chats: transaction.objectStore("chats"), messages: transaction.objectStore("messages") };
    return (await Promise.all([work(stores), transaction.done]))[0];
  } catch (error) {
    throw new Error(REASONS[error.name] ?? `The browser's storage failed: ${error.message}`);
  }
}

async function write(id, work) {
  await transact("readwrite", work);
  tabs.postMessage(id);
  for (const listener of listeners) listener(id, true);
}

/** Each chat's `id`, `title`, when it was `updated`, and its last shown message, the `leaf`. */
export const listChats = () => transact("readonly", ({ chats }) => chats.getAll());

/** With its `messages`. Undefined if there is none. */
export function readChat(id) {
  return transact("readonly", async ({ chats, messages }) => {
    const chat = await chats.get(id);
    return chat && { ...chat, messages: await messages.getAll(messagesOf(id)) };
  });
}

export async function readAllChats() {
  const chats = await Promise.all((await listChats()).map(({ id }) => readChat(id)));
  return chats.filter(Boolean);
}

/**
 * Writes the messages that the store lacks, and those with `changedIds`, of which any that the chat
 * no longer has are deleted. A stored title stays.
 */
export function writeChat({ messages: all, ...chat }, changedIds = []) {
  return write(chat.id, async ({ chats, messages }) => {
    await Promise.all(changedIds.map((id) => messages.delete([chat.id, id])));
    const kept = new Set((await messages.getAllKeys(messagesOf(chat.id))).map(([, id]) => id));
    const lacking = all.filter(({ id }) => !kept.has(id));
    await Promise.all(lacking.map((message) => messages.put({ ...message, chat: chat.id })));
    if (!kept.size && !lacking.length) return chats.delete(chat.id);
    const { title, updated } = (await chats.get(chat.id)) ?? chat;
    await chats.put({ ...chat, title, updated: Math.max(updated, chat.updated) });
  });
}

export function renameChat(id, title) {
  return write(id, async ({ chats }) => {
    const chat = await chats.get(id);
    if (chat) await chats.put({ ...chat, title });
  });
}

export const deleteChat = (id) =>
  write(id, ({ chats, messages }) => Promise.all([chats.delete(id), messages.delete(messagesOf(id))]));
