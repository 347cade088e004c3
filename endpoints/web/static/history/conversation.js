// A chat is a tree of messages. Those with one parent are versions of each other, and the chosen
// version at each step makes the path that is shown and sent.
//
// A message has an `id`, its `parent`'s id or null, when it was `created` (always after its parent),
// a `role` and its `content`. The user's may have `files`. A reply has its `reasoning`, a `note`,
// the `context` that it filled, and may have `tokens`: JSON in a Blob, which is read only if asked for.

import { clipped } from "../format.js";
import { readChat, writeChat } from "./store.js";

const LONGEST_TITLE = 80;

// Not randomUUID, which a page lacks if it comes over plain HTTP from another machine.
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export class Conversation {
  isBusy = false; // a reply is being written into it
  #chosen = new Map(); // a message's id, by its parent's
  #unsaved = new Set(); // the ids of messages that were added, changed or removed
  #revision = 0;

  constructor({ id = newId(), title = "", updated = 0, leaf = null, messages = [] } = {}) {
    Object.assign(this, { id, title, updated, messages: sorted(messages) });
    this.choose(this.#find(leaf));
  }

  get isSaved() {
    return !this.#unsaved.size;
  }

  /** As the store and a file hold it. */
  get record() {
    const { id, title, updated, messages } = this;
    return { id, title, updated, leaf: this.path().at(-1)?.id ?? null, messages };
  }

  path() {
    const path = [];
    for (let parent = null, versions; (versions = this.#childrenOf(parent)).length; parent = path.at(-1).id) {
      path.push(versions.find(({ id }) => id === this.#chosen.get(parent)) ?? versions.at(-1));
    }
    return path;
  }

  /** The messages that lead to this one. */
  before(message) {
    const earlier = [];
    while ((message = this.#find(message.parent))) earlier.unshift(message);
    return earlier;
  }

  /** Oldest first, with the message itself. */
  versionsOf(message) {
    return this.#childrenOf(message.parent);
  }

  choose(message) {
    if (message) for (const { id, parent } of [...this.before(message), message]) this.#chosen.set(parent, id);
  }

  /** Adds a message under the one with the id `parent`, and chooses it. */
  add(parent, fields) {
    const created = Math.max(Date.now(), (this.messages.at(-1)?.created ?? 0) + 1);
    const message = { ...fields, id: newId(), parent, created };
    this.messages.push(message);
    this.title ||= clipped(message.content.trim() || (message.files?.[0]?.name ?? ""), LONGEST_TITLE);
    this.updated = created;
    this.#chosen.set(parent, message.id);
    this.markChanged(message);
    return message;
  }

  /** Adds a version with other `fields`, followed by copies of the messages that follow this one. */
  amend(message, fields) {
    const path = this.path();
    const later = path.slice(path.indexOf(message) + 1);
    later.reduce((parent, each) => this.add(parent.id, each), this.add(message.parent, fields));
  }

  /** What `remove` takes: a message alone, or one of several versions with all that follows it. */
  removedWith(message) {
    const removed = [message];
    if (this.versionsOf(message).length > 1) for (const { id } of removed) removed.push(...this.#childrenOf(id));
    return removed;
  }

  remove(message) {
    const removed = this.removedWith(message);
    this.messages = this.messages.filter((each) => !removed.includes(each));
    const orphans = this.#childrenOf(message.id);
    for (const orphan of orphans) orphan.parent = message.parent;
    this.#chosen.set(message.parent, this.#chosen.get(message.id));
    if (!this.messages.length) this.title = "";
    this.markChanged(...removed, ...orphans);
  }

  markChanged(...messages) {
    for (const { id } of messages) this.#unsaved.add(id);
    this.#revision++;
  }

  /** If this throws, the next save tries the same changes again. */
  async save() {
    const revision = this.#revision;
    await writeChat(this.record, [...this.#unsaved]);
    if (revision === this.#revision) this.#unsaved.clear();
  }

  /** Takes in what other tabs have done, unless that would drop a change of this one's. */
  async reload() {
    const revision = this.#revision;
    const { title = "", messages = [] } = (await readChat(this.id)) ?? {};
    if (this.isBusy || !this.isSaved || revision !== this.#revision) return;
    this.title = title;
    this.messages = sorted(messages).map((message) => Object.assign(this.#find(message.id) ?? {}, message));
  }

  #find(id) {
    return this.messages.find((message) => message.id === id);
  }

  #childrenOf(id) {
    return this.messages.filter(({ parent }) => parent === id);
  }
}

/** Oldest first. One whose parent another tab has just deleted stays reachable, as a first message. */
function sorted(messages) {
  const ids = new Set(messages.map(({ id }) => id));
  const rooted = messages.map((message) => (ids.has(message.parent) ? message : { ...message, parent: null }));
  return rooted.sort((a, b) => a.created - b.created);
}
