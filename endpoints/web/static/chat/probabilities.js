// A reply as its tokens, any of which can be changed for another.

import { request } from "../api.js";
import { speakerField } from "../panel/speaker.js";
import { FINISHING } from "../tokens/alternatives.js";
import { literally } from "../tokens/characters.js";
import { TokenView } from "../tokens/tokens.js";
import { promptFields } from "./prompt.js";
import { tokensOf } from "./reply.js";

/** `onBranch` gets the tokens up to and with an alternative that was chosen. */
export async function probabilitiesOf(reply, history, onBranch) {
  async function finish(content, pattern, signal) {
    if (!content && reply.reasoning) return null; // the model would go on reasoning
    // In a chat, a pattern covers the words that are continued too.
    const fields = { ...FINISHING, logprobs: true, reasoning_budget: 0, regex_pattern: literally(content) + pattern };
    const body = { ...speakerField(), ...promptFields(history, { ...reply, content }), ...fields };
    const [{ message, logprobs }] = (await request("v1/chat/completions", body, { signal })).choices;
    return { text: message.content, logprob: logprobs.content.reduce((sum, { logprob }) => sum + logprob, 0) };
  }

  const view = new TokenView({ finish, onBranch: (earlier, chosen) => onBranch([...earlier, chosen]) });
  view.add(await tokensOf(reply), ({ logprob }) => logprob !== null);
  return view;
}

/** Whether a text is a special token's name, which in a reply means that it ends there. */
export async function isSpecial(text) {
  const { tokens } = await request("v1/token/encode", { ...speakerField(), text, add_bos_token: false });
  const plain = await request("v1/token/decode", { ...speakerField(), tokens, decode_special_tokens: false });
  return Boolean(text.trim()) && !plain.text;
}
