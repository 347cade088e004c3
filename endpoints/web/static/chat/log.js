// The open conversation's messages. One that stays keeps its elements.

import { byId, followingEnd, setChildren, showEnd } from "../dom.js";
import { MessageView } from "./message.js";

const [log, scroller] = ["messages", "chat-scroll"].map(byId);

export class Log {
  #actions;
  #conversation = null;
  #views = new Map(); // by a message's id

  constructor(actions) {
    this.#actions = actions;
    // The box grows, a phone's keyboard opens, or the view comes back.
    new ResizeObserver(() => followingEnd(scroller, () => {})).observe(scroller);
  }

  /** `writing` is the reply that is being written, in any conversation, or null. */
  show(conversation, writing) {
    const isOther = conversation !== this.#conversation;
    if (isOther) this.#views.clear();
    this.#conversation = conversation;
    const views = conversation.path().map((message) => {
      const view = this.#views.get(message.id) ?? new MessageView(conversation, message, this.#actions);
      return [message, view];
    });
    this.#views = new Map(views.map(([{ id }, view]) => [id, view]));
    const isLocked = Boolean(writing) && !conversation.isBusy;
    followingEnd(scroller, () => {
      for (const [message, view] of views) view.show(message, { isLocked, isWriting: message === writing });
      setChildren(log, views.map(([, view]) => view.element));
    });
    if (isOther) this.showEnd();
  }

  showEnd() {
    showEnd(scroller);
  }

  grow(reply) {
    followingEnd(scroller, () => this.#views.get(reply.id)?.showWords());
  }

  /** Gives the focus to one of a message's buttons, and brings it into view. */
  focus(message, button) {
    this.#views.get(message.id)?.[button].focus();
  }
}
