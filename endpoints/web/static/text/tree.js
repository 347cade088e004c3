// The texts that have been tried, as a tree that forks at the word where they differ.

import { byId, element } from "../dom.js";
import { abridged } from "../format.js";

const LONGEST_LABEL = 90;

const [card, root] = ["tree-card", "tree"].map(byId);
const segmenter = new Intl.Segmenter(undefined, { granularity: "word" });

export class Tree {
  #branches = []; // oldest first: a run, and its `words`
  #shown = null;

  /** `onChoose` gets the newest run that passes through the chosen node. */
  constructor(onChoose) {
    this.onChoose = onChoose;
    byId("clear-tree").addEventListener("click", () => {
      this.#branches = this.#branches.filter(({ run }) => run === this.#shown);
      this.#draw();
      byId("retry").focus(); // this button is about to go
    });
  }

  /** A run has its `whole` text. It replaces those that it only goes on from. */
  add(run) {
    const words = Array.from(segmenter.segment(run.whole), ({ segment }) => segment);
    this.#branches = [...this.#branches.filter((other) => !run.whole.startsWith(other.run.whole)), { run, words }];
    this.mark(run);
  }

  mark(run) {
    this.#shown = run;
    this.#draw();
  }

  #draw() {
    const hadFocus = [...root.querySelectorAll("button")].indexOf(document.activeElement);
    card.hidden = this.#branches.length < 2;
    root.replaceChildren(...this.#nodes(this.#branches, 0));
    root.querySelectorAll("button")[hadFocus]?.focus();
  }

  /** The nodes for branches that agree on their first `start` words. */
  #nodes(branches, start) {
    return Array.from(Map.groupBy(branches, ({ words }) => words[start]).values(), (group) => {
      const [{ words }] = group;
      let end = start;
      while (end < words.length && group.every((other) => other.words[end] === words[end])) end++;
      const label = abridged(words.slice(start, end).join("").replaceAll("\n", " ↵ "), LONGEST_LABEL);
      const isOnPath = group.some(({ run }) => run === this.#shown);
      const onclick = () => this.onChoose(group.at(-1).run);
      const button = element("button", { dir: "auto", ariaCurrent: isOnPath ? "true" : null, onclick }, label || "(ends here)");
      return element("li", {}, button, group.length > 1 ? element("ul", {}, ...this.#nodes(group, end)) : "");
    });
  }
}
