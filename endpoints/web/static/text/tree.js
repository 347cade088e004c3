// The texts that have been tried, as a tree that forks at the word where they differ.

import { byId, element } from "../dom.js";
import { abridged } from "../format.js";
import { forTab } from "../stored.js";

const LONGEST_LABEL = 90;

const [card, root] = ["tree-card", "tree"].map(byId);
const segmenter = new Intl.Segmenter(undefined, { granularity: "word" });

const branchOf = (text, run) => ({ text, run, words: Array.from(segmenter.segment(text), ({ segment }) => segment) });

export class Tree {
  // Oldest first. Only the texts outlast a reload: the runs that scored them would fill the storage.
  #branches = (forTab.get("branches") ?? []).map((text) => branchOf(text));
  #shown;

  /** `onChoose` gets the newest `text` that passes through the chosen node, and its `run` if it has one. */
  constructor(onChoose) {
    this.onChoose = onChoose;
    byId("clear-tree").addEventListener("click", () => {
      this.#branches = this.#branches.filter(({ text }) => text === this.#shown);
      this.mark(this.#shown);
      byId("text-form").querySelector("[type=submit]").focus(); // this button is about to go
    });
  }

  /** It replaces the texts that it only goes on from. One that is here already keeps its place. */
  add(text, run) {
    const same = this.#branches.find((other) => other.text === text);
    if (same) same.run = run;
    else this.#branches = [...this.#branches.filter((other) => !text.startsWith(other.text)), branchOf(text, run)];
  }

  /** Adds a text that no run has scored, unless a branch holds all of it. */
  keep(text) {
    if (text && !this.#branches.some((other) => other.text.startsWith(text))) this.#branches.push(branchOf(text));
  }

  /** Shows and stores the tree, with this text as the current one. */
  mark(text) {
    this.#shown = text;
    forTab.set("branches", this.#branches.map((branch) => branch.text));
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
      const isOnPath = group.some(({ text }) => text === this.#shown);
      const onclick = () => this.onChoose(group.at(-1));
      const button = element("button", { dir: "auto", ariaCurrent: isOnPath ? "true" : null, onclick }, label || "(ends here)");
      return element("li", {}, button, group.length > 1 ? element("ul", {}, ...this.#nodes(group, end)) : "");
    });
  }
}
