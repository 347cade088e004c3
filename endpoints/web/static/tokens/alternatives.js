// The list of what the model might have written in the selected token's place.

import { element } from "../dom.js";
import { percent } from "../format.js";
import { showProblem } from "../problems.js";
import { alternativesTo } from "./characters.js";

export const ALTERNATIVES = 8;
/** For a request that has the model finish a character which an alternative only begins. */
export const FINISHING = { temperature: 0, logprobs_mode: "raw" };

const visible = (text) => text.replace(/[ \n\t]/g, (blank) => ({ " ": "·", "\n": "↵", "\t": "⇥" })[blank]);

export class Alternatives {
  #list;
  #problem;
  #finishing = new AbortController();

  constructor(list, problem) {
    [this.#list, this.#problem] = [list, problem];
  }

  clear() {
    this.#finishing.abort();
    this.#list.replaceChildren();
    this.#list.ariaBusy = "false";
    this.#problem.textContent = "";
  }

  /**
   * An alternative is a `text` and a `logprob`. `finish` gives the likeliest that fits a pattern,
   * or null, and `onChoose` gets the one that is chosen.
   */
  async show(token, finish, onChoose) {
    this.clear();
    if (token.logprob === null) return;
    const { signal } = (this.#finishing = new AbortController());
    const shown = []; // in the list's order

    const add = (alternative) => {
      if (!alternative || shown.some(({ text }) => text === alternative.text)) return;
      const place = shown.filter(({ logprob }) => logprob >= alternative.logprob).length;
      shown.splice(place, 0, alternative);
      this.#list.insertBefore(row(alternative, alternative === token, onChoose), this.#list.children[place] ?? null);
    };

    const others = alternativesTo(token.parts).slice(0, ALTERNATIVES);
    [token, ...others.filter(({ text }) => text)].forEach(add);
    this.#list.ariaBusy = "true";
    try {
      for (const { pattern } of others.filter(({ pattern }) => pattern)) add(await finish(pattern, signal));
    } catch (error) {
      if (signal.aborted) return;
      showProblem(this.#problem, error);
    }
    this.#list.ariaBusy = "false";
  }
}

function row({ text, logprob }, isChosen, onChoose) {
  const button = element(
    "button",
    { className: "row", ariaCurrent: isChosen ? "true" : null, onclick: () => onChoose({ text, logprob }) },
    element("code", { dir: "auto" }, visible(text)),
    element("span", {}, percent(logprob)),
  );
  button.style.setProperty("--share", `${100 * Math.exp(logprob)}%`);
  return element("li", {}, button);
}
