// What models often write and CommonMark lacks, as a plugin for markdown-it.

const CJK = /[\p{Script=Han}\p{Script=Hiragana}\p{Script=Katakana}\p{Script=Hangul}\u3000-\u303f\uff00-\uffef]/u;

/** The one tag that counts, since a table's cell has no other way to break a line. */
function lineBreak(state, isSilent) {
  const [tag] = state.src.slice(state.pos, state.posMax).match(/^<br ?\/?>/) ?? [];
  if (!tag) return false;
  if (!isSilent) state.push("hardbreak", "br", 0);
  state.pos += tag.length;
  return true;
}

/** A list's item that starts with [ ] or [x] gets a box. */
function taskBoxes({ tokens }) {
  for (const [place, token] of tokens.entries()) {
    if (token.type !== "inline" || tokens[place - 2]?.type !== "list_item_open") continue;
    token.content = token.content.replace(/^\[ \] /, "☐ ").replace(/^\[x\] /i, "☑ ");
  }
}

/** In **注意：**这是, CommonMark wants a space after the stars, which these scripts never write. */
const withUnspacedEmphasis = (State) =>
  class extends State {
    scanDelims(start, canSplitWord) {
      const run = super.scanDelims(start, canSplitWord);
      const [before = " ", after = " "] = [this.src[start - 1], this.src[start + run.length]];
      if (!canSplitWord || !CJK.test(before + after)) return run;
      return { ...run, can_open: /\S/.test(after), can_close: /\S/.test(before) };
    }
  };

export function modelsHabits(parser) {
  parser.inline.ruler.push("br", lineBreak);
  parser.core.ruler.before("inline", "tasks", taskBoxes);
  parser.inline.State = withUnspacedEmphasis(parser.inline.State);
}
