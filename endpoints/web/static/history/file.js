// The file that chats are exported in. docs/start/web.md describes it.

const FORMAT = "tortie-chats";
const VERSION = 1;

const isText = (value) => typeof value === "string";
const optional = (check) => (value) => value === undefined || check(value);
const isImage = (value) => /^data:image\/(png|jpeg|webp|gif);base64,/.test(value); // so nothing is fetched
const isFile = (file) => isText(file?.name) && ("image" in file ? isImage(file.image) : isText(file.text));

const CHAT = {
  id: isText,
  title: isText,
  updated: Number.isSafeInteger,
  leaf: (value) => value === null || isText(value),
  messages: Array.isArray,
};
const MESSAGE = {
  id: isText,
  parent: (value) => value === null || isText(value),
  created: Number.isSafeInteger,
  role: (value) => value === "user" || value === "assistant",
  content: isText,
  files: optional((value) => Array.isArray(value) && value.every(isFile)),
  reasoning: optional(isText),
  note: optional(isText),
  context: optional(Number.isFinite),
};

const fieldsOf = (record, shape) => Object.fromEntries(Object.keys(shape).map((name) => [name, record[name]]));

function checked(record, shape, place) {
  const wrong = Object.keys(shape).find((name) => !shape[name](record?.[name]));
  if (wrong) throw new Error(`${place} has no valid "${wrong}".`);
  return fieldsOf(record, shape);
}

function readChat(record, place) {
  const chat = checked(record, CHAT, `Chat ${place + 1}`);
  const createdOf = new Map([[null, -Infinity]]);
  const messages = chat.messages.map((each, at) => {
    const name = `Message ${at + 1} of chat ${place + 1}`;
    const message = checked(each, MESSAGE, name);
    if (createdOf.has(message.id)) throw new Error(`${name} has the id of an earlier one.`);
    if (!(createdOf.get(message.parent) < message.created)) throw new Error(`${name} does not follow its parent.`);
    createdOf.set(message.id, message.created);
    return message;
  });
  return { ...chat, messages };
}

/** Tokens' probabilities are left out. */
export function toFile(records) {
  const chats = records.map((chat) => ({
    ...fieldsOf(chat, CHAT),
    messages: chat.messages.map((message) => fieldsOf(message, MESSAGE)),
  }));
  return JSON.stringify({ format: FORMAT, version: VERSION, chats }, null, 1);
}

/** Throws an error that names the first fault. */
export function fromFile(text) {
  const file = JSON.parse(text);
  if (file?.format !== FORMAT) throw new Error("It is not a file that this page exported.");
  if (file.version > VERSION) throw new Error(`It is of version ${file.version}, which needs a newer Tortie.`);
  return checked(file, { version: (value) => value === VERSION, chats: Array.isArray }, "It").chats.map(readChat);
}
