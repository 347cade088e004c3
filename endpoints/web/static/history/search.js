// Finds chats by the words in their titles, their messages and their files' names.

import { listChats, onStored, readChat } from "./store.js";

const texts = new Map(); // by a chat's id, so that only the first letter typed has to read the store

/** Without case or accents. */
const folded = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();

async function textOf(id) {
  const { title = "", messages = [] } = (await readChat(id)) ?? {};
  const said = messages.flatMap(({ content, files = [] }) => [content, ...files.map(({ name }) => name)]);
  return folded([title, ...said].join("\n"));
}

/** Those that have every word of the query, in any version of any message. */
export async function chatsWith(query) {
  const words = folded(query).split(/\s+/);
  const found = [];
  for (const chat of await listChats()) {
    if (!texts.has(chat.id)) texts.set(chat.id, textOf(chat.id));
    const text = await texts.get(chat.id);
    if (words.every((word) => text.includes(word))) found.push(chat);
  }
  return found;
}

onStored((id) => texts.delete(id));
