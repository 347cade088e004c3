// TeX between $…$, \(…\), $$…$$ or \[…\], or in an environment such as align, as MathML.
// index.html loads Temml, which is no module.

import { element } from "../dom.js";

// The first group of each pattern is the TeX.
const DISPLAYED = [
  /\$\$([^]{1,5000}?)\$\$/y,
  /\\\[(?!\w+\\\])([^]{1,5000}?)\\\]/y, // a\[0\] has escaped brackets
  /(\\begin\{((?:align|equation|gather)\*?)\}[^]{1,5000}?\\end\{\2\})/y,
];
// Prices and shell variables are not formulas: no word follows the last dollar, and a space is
// inside neither of them, or inside both with no amount beside them.
const INLINE = [
  /\\\(([^]{1,1000}?)\\\)/y,
  /\$(?!\s)((?:\\.|[^$\\`\n]){1,1000})(?<!\s)\$(?!\w)/y,
  /(?<!\d ?)\$ ((?:\\.|[^$\\`\n]){1,1000}) \$(?!\w| \d)/y,
];
const LARGEST_SIZE = [20, 200]; // of a rule or a space, in em and in points

function matchAt(patterns, text, place) {
  for (const pattern of patterns) {
    pattern.lastIndex = place;
    const match = pattern.exec(text);
    if (match) return { tex: match[1], end: pattern.lastIndex, isDisplayed: patterns === DISPLAYED };
  }
  return null;
}

function push(state, { tex, isDisplayed }, map = null) {
  Object.assign(state.push("formula", "", 0), { content: tex, meta: { isDisplayed }, map });
}

function inlineRule(state, isSilent) {
  const found = matchAt(DISPLAYED, state.src, state.pos) ?? matchAt(INLINE, state.src, state.pos);
  if (!found || found.end > state.posMax) return false;
  if (!isSilent) push(state, found);
  state.pos = found.end;
  return true;
}

/** A formula on lines of its own, of which some may look like a list's or a heading's. */
function blockRule(state, first, limit, isSilent) {
  const found = matchAt(DISPLAYED, state.src, state.bMarks[first] + state.tShift[first]);
  if (!found || /\n\s*\n/.test(found.tex)) return false;
  const end = first + found.tex.split("\n").length;
  if (end > limit || state.src.slice(found.end, state.eMarks[end - 1]).trim()) return false;
  if (isSilent) return true;
  // From the lines, which lack the marks of a quotation around them.
  const lines = state.getLines(first, end, state.blkIndent, false).trim();
  push(state, matchAt(DISPLAYED, lines, 0) ?? found, [first, end]);
  state.line = end;
  return true;
}

/** A plugin for markdown-it. */
export function formulaSyntax(parser) {
  parser.inline.ruler.before("escape", "formula", inlineRule);
  parser.block.ruler.after("fence", "formula", blockRule, { alt: ["paragraph", "blockquote", "list"] });
}

/** One that cannot be read is shown as it was written. */
export function formula(tex, isDisplayed) {
  const made = element("span", isDisplayed ? { className: "formula", tabIndex: 0 } : {});
  try {
    temml.render(tex, made, { displayMode: isDisplayed, throwOnError: true, maxSize: LARGEST_SIZE });
  } catch {
    return element("code", {}, tex);
  }
  // \label and \ref would otherwise name the page's own elements and views.
  for (const name of ["id", "href"]) {
    for (const node of made.querySelectorAll(`[${name}]`)) node.removeAttribute(name);
  }
  return made;
}
