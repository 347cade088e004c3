// A token can end inside a character. This makes whole characters of such tokens' alternatives.
// Bytes are held in strings, one in each code unit, so that patterns can match them.

const UNFINISHED = /(?:[\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})$/;
const ESCAPED_BYTE = /\\x([89a-f][\da-f])/g; // as the server spells a part of a character

const held = (bytes) => String.fromCharCode(...bytes);
const decode = (bytes) => new TextDecoder().decode(Uint8Array.from(bytes, (it) => it.charCodeAt(0)));
const spelt = (text) =>
  held(new TextEncoder().encode(text)).replace(ESCAPED_BYTE, (_, hex) => held([parseInt(hex, 16)]));

/** The pattern that matches just this text. */
export const literally = (text) => text.replace(/[\\.+*?()|[\]{}^$]/g, "\\$&");

/** Whether these tokens end inside a character. */
export const isUnfinished = (tokens) => UNFINISHED.test(held(tokens.flatMap(({ bytes }) => bytes)));

/**
 * What the model might have written in place of `tokens`, which spell whole characters, likeliest
 * first. One that ends inside a character has a `pattern` of its endings in place of a `text`.
 */
export function alternativesTo(tokens) {
  const found = [];
  let [before, sum] = ["", 0];
  for (const token of tokens) {
    for (const [spelling, logprob] of Object.entries(token.top)) {
      if (!spelling || (spelling === token.text && logprob === token.logprob)) continue;
      const reading = read(before + spelt(spelling));
      if (reading) found.push({ ...reading, logprob: sum + logprob });
    }
    before += held(token.bytes);
    sum += token.logprob;
  }
  return found.sort((a, b) => b.logprob - a.logprob);
}

/** Null if no text starts with these bytes. */
function read(bytes) {
  const text = decode(bytes.replace(UNFINISHED, ""));
  if (text.includes("\ufffd")) return null;
  const [start] = bytes.match(UNFINISHED) ?? [];
  if (!start) return { text };
  const range = charactersFrom(start);
  return range && { pattern: `${literally(text)}[${range}]` };
}

/** The characters whose UTF-8 begins with `start`, as "first-last", or null if there are none. */
function charactersFrom(start) {
  const length = start < "\xe0" ? 2 : start < "\xf0" ? 3 : 4;
  // After these four first bytes, UTF-8 allows only some second ones.
  const least = { "\xe0": "\xe0\xa0", "\xf0": "\xf0\x90" }[start] ?? start;
  const most = { "\xed": "\xed\x9f", "\xf4": "\xf4\x8f" }[start] ?? start;
  const range = decode(`${least.padEnd(length, "\x80")}-${most.padEnd(length, "\xbf")}`);
  return range.includes("\ufffd") ? null : range;
}
