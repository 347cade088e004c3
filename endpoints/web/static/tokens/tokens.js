// Tokens coloured by their probability. The selected one has its alternatives shown.
//
// The model's tokens are called parts here, since several may show as one character. Each has its
// `text`, its `bytes`, its `logprob` or null, and `top`: the logprobs of the likeliest, by their text.

import { byId, element, followingEnd } from "../dom.js";
import { percent } from "../format.js";
import { Alternatives } from "./alternatives.js";
import { isUnfinished } from "./characters.js";

const SHADES = [0.5, 0.2, 0.05, 0.01]; // the least probability of each, as in the legend
const STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };
const MIRRORED = { ArrowLeft: "ArrowRight", ArrowRight: "ArrowLeft" };

let spansMade = 0;

export class TokenView {
  element = document.importNode(byId("token-view").content.firstElementChild, true);
  #list = this.element.querySelector(".tokens");
  #alternatives = new Alternatives(this.element.querySelector(".alternatives"), this.element.querySelector(".problem"));
  #tokens = [];
  #unfinished = []; // the first parts of a character that takes several
  #selected = -1;

  /**
   * `finish` gets a text, a pattern and a signal, and gives the likeliest continuation that fits.
   * `onBranch` gets the parts before an alternative that was chosen, and that alternative as a part.
   */
  constructor({ finish, onBranch }) {
    Object.assign(this, { finish, onBranch });
    this.#list.addEventListener("click", ({ target }) => {
      if (!this.#select([...this.#list.children].indexOf(target))) return;
      this.element.querySelector(".alternatives").scrollIntoView({ block: "nearest" }); // on a phone they are below
    });
    this.#list.addEventListener("keydown", (event) => {
      if (!(event.key in STEPS) || event.altKey || event.metaKey) return;
      event.preventDefault();
      const key = (this.#list.matches(":dir(rtl)") && MIRRORED[event.key]) || event.key;
      const place = Math.min(Math.max(this.#selected + STEPS[key], 0), this.#tokens.length - 1);
      this.#select(place)?.scrollIntoView({ block: "nearest" });
    });
  }

  focus() {
    this.#list.focus();
  }

  clear() {
    [this.#tokens, this.#unfinished, this.#selected] = [[], [], -1];
    this.#list.replaceChildren();
    this.#list.removeAttribute("aria-activedescendant");
    this.#alternatives.clear();
  }

  /** The text of the tokens before `place`, or of all. */
  text(place) {
    return this.#tokens.slice(0, place).map((token) => token.text).join("");
  }

  /** Until there is a selection, the first part that `isWanted` is selected. */
  add(parts, isWanted) {
    followingEnd(this.#list, () => {
      for (const part of parts) {
        const isShown = this.#push(part);
        if (isShown && this.#selected < 0 && isWanted(part)) this.#select(this.#tokens.length - 1);
      }
    });
  }

  #select(place) {
    const [span, token] = [this.#list.children[place], this.#tokens[place]];
    if (!span) return null;
    this.#list.children[this.#selected]?.removeAttribute("aria-selected");
    this.#selected = place;
    span.ariaSelected = "true";
    this.#list.setAttribute("aria-activedescendant", span.id);
    const finish = (pattern, signal) => this.finish(this.text(place), pattern, signal);
    this.#alternatives.show(token, finish, (chosen) => {
      this.focus(); // the button is about to go
      const earlier = this.#tokens.slice(0, place).flatMap(({ parts }) => parts);
      const top = { ...token.parts[0].top, [token.text]: token.logprob };
      this.onBranch(earlier, { ...chosen, bytes: [...new TextEncoder().encode(chosen.text)], top });
    });
    return span;
  }

  /** The parts of one character show as one token, with their joint probability. Returns whether any did. */
  #push(part) {
    this.#unfinished.push(part);
    if (isUnfinished(this.#unfinished)) return false;
    const parts = this.#unfinished.splice(0);
    const text = parts.map((each) => each.text).join("");
    if (!text) return false;
    const isScored = parts[0].logprob !== null; // nothing predicts a text's first token
    const logprob = isScored ? parts.reduce((sum, each) => sum + each.logprob, 0) : null;
    const span = element("span", { id: `token-${spansMade++}`, role: "option" }, text);
    span.classList.toggle("break", text.startsWith("\n"));
    if (isScored) {
      span.dataset.surprise = SHADES.filter((least) => Math.exp(logprob) < least).length;
      span.title = percent(logprob);
    }
    this.#tokens.push({ text, logprob, parts });
    this.#list.append(span);
    return true;
  }
}
