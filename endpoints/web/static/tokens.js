// Tokens coloured by their probability, and the alternatives to the selected one.

import { byId, element, followingEnd } from "./dom.js";
import { percent } from "./format.js";

const SHADES = [0.5, 0.2, 0.05, 0.01]; // the least probability of each, as in the legend
const STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };
const PART_OF_CHARACTER = /^$|\\x[89a-f][\da-f]/; // as the server spells one

const visible = (text) => text.replace(/[ \n\t]/g, (blank) => ({ " ": "·", "\n": "↵", "\t": "⇥" })[blank]);

export class TokenView {
  #list = byId("tokens");
  #tokens = [];
  #unfinished = null; // the first tokens of a character that takes several
  #selected = -1;

  /** `onBranch` gets the text up to an alternative that was chosen, and that alternative. */
  constructor(onBranch) {
    this.onBranch = onBranch;
    this.#list.addEventListener("click", ({ target }) => {
      if (!this.select([...this.#list.children].indexOf(target))) return;
      byId("alternatives").scrollIntoView({ block: "nearest" }); // on a phone they are below
    });
    this.#list.addEventListener("keydown", (event) => {
      if (!(event.key in STEPS) || event.altKey || event.metaKey) return;
      event.preventDefault();
      const place = Math.min(Math.max(this.#selected + STEPS[event.key], 0), this.#tokens.length - 1);
      this.select(place)?.scrollIntoView({ block: "nearest" });
    });
  }

  clear() {
    [this.#tokens, this.#unfinished, this.#selected] = [[], null, -1];
    this.#list.replaceChildren();
    this.#list.removeAttribute("aria-activedescendant");
    byId("alternatives").replaceChildren();
  }

  /** Takes the `logprobs` of several choices. The first token past `offset` is selected. */
  add(lists, offset) {
    followingEnd(this.#list, () => {
      for (const { tokens, token_logprobs: logprobs, top_logprobs: tops, text_offset: offsets } of lists) {
        tokens.forEach((text, at) => {
          this.#push(text, logprobs[at], tops[at]);
          if (this.#selected < 0 && text && offsets[at] >= offset) this.select(this.#tokens.length - 1);
        });
      }
    });
  }

  select(place) {
    const span = this.#list.children[place];
    if (!span) return null;
    this.#list.children[this.#selected]?.removeAttribute("aria-selected");
    this.#selected = place;
    span.ariaSelected = "true";
    this.#list.setAttribute("aria-activedescendant", span.id);
    const { text, top } = this.#tokens[place];
    const before = this.#tokens.slice(0, place).map((token) => token.text).join("");
    const rows = Object.entries(top ?? {}).sort(([, a], [, b]) => b - a);
    byId("alternatives").replaceChildren(
      ...rows.map(([option, logprob]) => this.#alternative(before, option, logprob, option === text)),
    );
    return span;
  }

  /** The tokens of one character show as one, with their joint probability. */
  #push(text, logprob, top) {
    const head = this.#unfinished;
    const token = head ? { text, logprob: head.logprob + logprob, top: head.top } : { text, logprob, top };
    this.#unfinished = !text && logprob !== null ? token : null;
    if (!text) return;
    const span = element("span", { id: `token-${this.#tokens.length}`, role: "option" }, text);
    span.classList.toggle("break", text.startsWith("\n"));
    if (token.logprob !== null) { // nothing predicts a text's first token
      span.dataset.surprise = SHADES.filter((least) => Math.exp(token.logprob) < least).length;
      span.title = percent(token.logprob);
    }
    this.#tokens.push(token);
    this.#list.append(span);
  }

  #alternative(before, text, logprob, isChosen) {
    const button = element(
      "button",
      { className: "row", disabled: PART_OF_CHARACTER.test(text), ariaCurrent: isChosen ? "true" : null },
      element("code", {}, visible(text) || "(part)"),
      element("span", {}, percent(logprob)),
    );
    button.style.setProperty("--share", `${100 * Math.exp(logprob)}%`);
    button.addEventListener("click", () => {
      this.#list.focus(); // this button is about to go
      this.onBranch(before, text);
    });
    return element("li", {}, button);
  }
}
