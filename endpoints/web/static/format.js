// Figures and texts as people read them.

export const number = (value, digits = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });

export function bytes(count) {
  return count < 2 ** 30 ? `${number(count / 2 ** 20, 1)} MiB` : `${number(count / 2 ** 30, 1)} GiB`;
}

export function percent(logprob) {
  const share = 100 * Math.exp(logprob);
  return share < 0.01 ? "<0.01%" : `${number(share, share < 1 ? 2 : 1)}%`;
}

export const tokenCount = (count) => `${number(count)} ${count === 1 ? "token" : "tokens"}`;

export function usageLine({ completion_tokens: count, completion_tokens_per_sec: speed }) {
  return speed ? `${tokenCount(count)} at ${number(speed)} a second` : tokenCount(count);
}

const charactersOf = (text) => [...text.trim().replace(/\s+/g, " ")];

/** The start of a text, on one line. */
export function clipped(text, length) {
  const characters = charactersOf(text);
  return characters.length > length ? `${characters.slice(0, length).join("")}…` : characters.join("");
}

/** Both ends of a text, on one line. */
export function abridged(text, length) {
  const characters = charactersOf(text);
  if (characters.length > length) characters.splice(length / 2, characters.length - length, " … ");
  return characters.join("");
}
