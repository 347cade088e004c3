// Messages as a request has them.

import { byId } from "../dom.js";
import { forDevice } from "../stored.js";

const REPLY_ROOM = 512; // tokens: the server leaves out old turns to keep as many free

const system = byId("system");

function part({ name, text, image }) {
  if (image) return { type: "image_url", image_url: { url: image } };
  // As a document, in which a special token's name stays text.
  const data = `<file name=${JSON.stringify(name)}>\n${text.trimEnd()}\n</file>`;
  return { type: "document", source: { type: "text", data } };
}

function sent({ role, content, files = [] }) {
  const words = content ? [{ type: "text", text: content }] : [];
  return { role, content: files.length ? [...files.map(part), ...words] : content };
}

/** The fields that ask for a reply to `history`, which goes on from any words that it has. */
export function promptFields(history, { content, reasoning }) {
  const messages = history.map(sent);
  const isBegun = Boolean(content || reasoning);
  if (system.value.trim()) messages.unshift({ role: "system", content: system.value });
  if (isBegun) messages.push({ role: "assistant", content, reasoning_content: reasoning || undefined });
  return { messages, continue_final_message: isBegun, generate_window: REPLY_ROOM };
}

system.value = forDevice.get("system") ?? "";
system.addEventListener("input", () => forDevice.set("system", system.value));
