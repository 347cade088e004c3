// A block of code, highlighted, with a button that copies it.

import { copyButton } from "../clipboard.js";
import { element } from "../dom.js";
import hljs from "../vendor/highlight.js/highlight.min.js";

const LONGEST_HIGHLIGHTED = 50_000; // characters

/** highlight.js's own result is a string of markup, so this reads the tree that it is made from. */
function spans({ children }) {
  const made = new DocumentFragment();
  for (const child of children) {
    if (typeof child === "string") made.append(child);
    else made.append(element("span", { className: `hl-${child.scope?.split(".")[0]}` }, spans(child)));
  }
  return made;
}

export function codeBlock(source, language) {
  const code = source.replace(/\n$/, "");
  const canHighlight = hljs.getLanguage(language) && code.length <= LONGEST_HIGHLIGHTED;
  const shown = canHighlight ? spans(hljs.highlight(code, { language })._emitter.root) : code;
  return element(
    "div",
    { className: "code", dir: "ltr" },
    element("div", { className: "row hint" }, element("span", {}, language), copyButton("Copy code", () => code)),
    element("pre", { tabIndex: 0 }, element("code", {}, shown)),
  );
}
