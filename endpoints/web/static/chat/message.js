// One message on the page, with its buttons.

import { copyButton } from "../clipboard.js";
import { element, iconButton, setChildren, setText } from "../dom.js";
import { MarkdownView } from "../markdown/markdown.js";
import { fileItems } from "./attachments.js";
import { editor } from "./editor.js";
import { probabilitiesOf } from "./probabilities.js";

export class MessageView {
  #message;
  #conversation;
  #actions;
  #tokens = null; // a TokenView, while that is in the place of the words
  #editor = null;

  /** `actions` are what the buttons do. Each gets the message first. */
  constructor(conversation, { role, content, files = [] }, actions) {
    [this.#conversation, this.#actions] = [conversation, actions];
    const act = (name, ...more) => () => actions[name](this.#message, ...more);
    this.earlier = iconButton("chevron-left", "Earlier version", act("turn", -1));
    this.later = iconButton("chevron-right", "Later version", act("turn", 1));
    this.count = element("span");
    this.versions = element("span", { className: "versions" }, this.earlier, this.count, this.later);
    this.edit = iconButton("pencil", "Edit", () => this.#startEditing());
    this.note = element("p", { className: "hint note" });

    if (role === "user") {
      const words = element("div", { className: "words", dir: "auto", hidden: !content }, content);
      this.body = [element("ul", { className: "files" }, ...fileItems(files)), words];
      this.changers = [this.edit, iconButton("refresh-cw", "Answer again", act("answerAgain"))];
    } else {
      this.markdown = new MarkdownView();
      this.reasoning = element("details", {}, element("summary", {}, "Reasoning"), element("p", { dir: "auto" }));
      this.toggle = iconButton("chart-bar-decreasing", "Probabilities", () => this.#toggleTokens());
      this.changers = [this.edit, iconButton("refresh-cw", "Regenerate", act("regenerate")), iconButton("step-forward", "Continue", act("extend"))];
    }
    this.changers.push(iconButton("trash", "Delete", act("remove")));
    const copy = copyButton("Copy", () => this.#message.content);
    const tools = element("div", { className: "tools" }, copy, ...this.changers, this.toggle ?? "");
    tools.insertBefore(this.versions, role === "user" ? null : copy); // at the message's own edge
    this.footer = element("div", { className: "footer" }, tools, this.note);
    this.element = element("article", { className: role, ariaLabel: role === "user" ? "You" : "Reply" });
  }

  /** `isLocked` is for while another chat's reply is being written, and `isWriting` for such a reply itself. */
  show(message, { isLocked, isWriting }) {
    this.#message = message;
    const versions = this.#conversation.versionsOf(message);
    const place = versions.indexOf(message);
    this.versions.hidden = versions.length < 2;
    setText(this.count, `${place + 1}/${versions.length}`);
    // Not `disabled`, which would drop the keyboard's focus.
    this.earlier.ariaDisabled = place === 0 ? "true" : null;
    this.later.ariaDisabled = place === versions.length - 1 ? "true" : null;
    for (const button of this.changers) button.disabled = isLocked;
    setText(this.note, isWriting ? "" : (message.note ?? ""));
    this.element.ariaBusy = isWriting ? "true" : null;
    if (this.markdown) {
      Object.assign(this.toggle, { hidden: !message.tokens, disabled: isLocked });
      this.showWords();
    }
    this.#arrange();
  }

  /** All that changes as a reply grows. */
  showWords() {
    const { content, reasoning = "" } = this.#message;
    this.reasoning.hidden = !reasoning;
    setText(this.reasoning.lastChild, reasoning.trim());
    this.markdown.show(content);
  }

  #arrange() {
    const body = this.body ?? [this.reasoning, this.#tokens?.element ?? this.markdown.element];
    setChildren(this.element, this.#editor ? [this.#editor] : [...body, this.footer]);
    this.toggle?.setAttribute("aria-pressed", Boolean(this.#tokens));
  }

  #startEditing() {
    this.#editor = editor(this.#message, (edited, wantsAnswer) => {
      this.#editor = null;
      this.#arrange();
      this.edit.focus();
      if (edited) this.#actions.edit(this.#message, edited, wantsAnswer);
    });
    this.#arrange();
    this.#editor.querySelector("textarea").focus();
  }

  async #toggleTokens() {
    const onBranch = (tokens) => this.#actions.branch(this.#message, tokens);
    this.#tokens?.clear();
    this.#tokens = this.#tokens ? null : await probabilitiesOf(this.#message, this.#conversation.before(this.#message), onBranch);
    this.#arrange();
    this.#tokens?.focus();
    this.element.scrollIntoView({ block: "nearest" });
  }
}
