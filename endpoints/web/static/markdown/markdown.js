// Markdown as elements. The parser's tokens become nodes one by one, and no string is ever read as
// markup. So HTML stays text, an image becomes a link, and a link can only lead to the web or mail.

import { element, setChildren } from "../dom.js";
import MarkdownIt from "../vendor/markdown-it/markdown-it.esm.min.mjs";
import { codeBlock } from "./code.js";
import { formula, formulaSyntax } from "./formulas.js";
import { modelsHabits } from "./habits.js";

const parser = new MarkdownIt({ html: false, linkify: true, breaks: true }).use(formulaSyntax).use(modelsHabits);
parser.validateLink = (address) => /^(https?:\/\/|mailto:)/i.test(address);

const link = (href, ...children) => element("a", { href, target: "_blank", rel: "noreferrer" }, ...children);

const LEAVES = {
  inline: ({ children }) => build(children),
  softbreak: () => element("br"),
  hardbreak: () => element("br"),
  hr: () => element("hr"),
  code_inline: ({ content }) => element("code", {}, content),
  code_block: ({ content }) => codeBlock(content, ""),
  fence: ({ content, info }) => codeBlock(content, info.trim().split(/\s/)[0]),
  formula: ({ content, meta }) => formula(content, meta.isDisplayed),
  image: (token) => link(token.attrGet("src"), `Image: ${token.content || token.attrGet("src")}`),
};

function wrap(token, children) {
  switch (token.type) {
    case "link_open":
      return link(token.attrGet("href"), children);
    case "heading_open": // the page's name is its only <h1>
      return element(`h${Math.min(Number(token.tag[1]) + 1, 6)}`, { dir: "auto" }, children);
    case "ordered_list_open":
      return element("ol", { dir: "auto", start: token.attrGet("start") ?? 1 }, children);
    case "table_open":
      return element("div", { className: "table", dir: "auto", tabIndex: 0 }, element("table", {}, children));
    case "th_open":
    case "td_open":
      return element(token.tag, { className: token.attrGet("style")?.replace("text-align:", "") ?? "" }, children);
    default:
      // A block takes its direction from its own words, which must then not have one of their own.
      return token.hidden ? children : element(token.tag, token.block && !token.level ? { dir: "auto" } : {}, children);
  }
}

function build(tokens) {
  const open = [{ children: new DocumentFragment() }];
  for (const token of tokens) {
    if (token.nesting > 0) {
      open.push({ token, children: new DocumentFragment() });
    } else {
      const closed = token.nesting < 0 && open.pop();
      const node = closed ? wrap(closed.token, closed.children) : (LEAVES[token.type]?.(token) ?? token.content);
      open.at(-1).children.append(node);
    }
  }
  return open[0].children;
}

/** The outermost blocks: the tokens of each, and a `key` that changes whenever they do. */
function blocksOf(text) {
  const found = {};
  const tokens = parser.parse(text, found);
  const [lines, references] = [text.split(/\r\n?|\n/), JSON.stringify(found.references)];
  const blocks = [];
  for (const token of tokens) {
    const isStart = token.level === 0 && token.nesting >= 0;
    if (isStart) blocks.push({ key: [references, ...lines.slice(...token.map)].join("\n"), tokens: [] });
    blocks.at(-1).tokens.push(token);
  }
  return blocks;
}

export class MarkdownView {
  element = element("div", { className: "words markdown" });
  #text = "";
  #blocks = [];

  /** Keeps the blocks that are as they were, so a growing reply is cheap and can be selected. */
  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    this.#blocks = blocksOf(text).map(({ key, tokens }, place) => {
      const old = this.#blocks[place];
      return old?.key === key ? old : { key, node: build(tokens).firstChild };
    });
    setChildren(this.element, this.#blocks.map(({ node }) => node));
  }
}
