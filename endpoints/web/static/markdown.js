// The little Markdown that makes a reply hard to read when left raw: code, bold and headings.
// It gives text nodes in plain elements. There are no links or images, and HTML stays text.

import { element } from "./dom.js";

// A fence that is still open, as in a stream, runs to the end.
const FENCE = /\n*^ *(`{3,})[^`\n]*\n([^]*?)(?:\n? *\1 *$\n*|(?![^]))/gm;
const INLINE = /`([^`\n]+)`|(?<![\w*])\*\*(?=\S)([^*\n]+)\*\*(?!\w)|^#{1,6} +(.+)/gm;

function replace(text, pattern, onMatch, onRest) {
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(pattern)) {
    nodes.push(...onRest(text.slice(done, match.index)), onMatch(match));
    done = match.index + match[0].length;
  }
  return [...nodes, ...onRest(text.slice(done))];
}

function span([, code, bold, heading]) {
  return code ? element("code", {}, code) : element("strong", {}, ...inline(bold ?? heading));
}

const inline = (text) => replace(text, INLINE, span, (rest) => [rest]);

export const render = (text) => replace(text, FENCE, ([, , code]) => element("pre", {}, code), inline);
