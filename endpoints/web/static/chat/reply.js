// Streams one reply into its message, and notes what it cost.

import { byId } from "../dom.js";
import { number, tokenCount, usageLine } from "../format.js";
import { generate } from "../generate.js";
import { samplerFields } from "../panel/samplers.js";
import { speakingModel } from "../panel/speaker.js";
import { forDevice } from "../stored.js";
import { ALTERNATIVES } from "../tokens/alternatives.js";
import { promptFields } from "./prompt.js";

const SCORING = { logprobs: true, top_logprobs: ALTERNATIVES, logprobs_mode: "raw" };

const keepsTokens = byId("keep-tokens");

function tokenOf({ token: text, bytes, logprob, top_logprobs: top }) {
  return { text, bytes, logprob, top: Object.fromEntries(top.map(({ token, logprob }) => [token, logprob])) };
}

function usageNotes(usage, waitMs) {
  const cached = usage.prompt_tokens_details.cached_tokens;
  return [usageLine(usage), waitMs && `waited ${number(waitMs / 1000, 2)}\u00a0s`, cached && `${tokenCount(cached)} cached`];
}

/** The server counts what it `dropped` before the reply began, but not what went once that `hasRolled`. */
function cutNote(history, dropped, hasRolled) {
  const lost = `${history.length > 1 ? "old turns" : "the chat's start"} left out to fit the context`;
  return hasRolled ? lost : dropped && `${lost} (${tokenCount(dropped)})`;
}

/** A message's tokens. Words without any, as after an edit, are one token with no probability. */
export async function tokensOf({ tokens, content }) {
  return tokens ? JSON.parse(await tokens.text()) : [{ text: content, bytes: [], logprob: null, top: {} }];
}

/**
 * Adds the model's words to `reply`, whose words so far are `tokens`, and calls `onGrowth` as they
 * come. However this ends, the reply has its note.
 */
export async function writeReply(history, reply, tokens, signal, onGrowth) {
  const length = speakingModel()?.max_seq_len;
  // Without a limit, a full context would end the reply. With one, old turns make room for it.
  const limit = { max_tokens: samplerFields().max_tokens ?? length };
  const fields = { ...promptFields(history, reply), ...limit, ...(keepsTokens.checked && SCORING) };
  const [sentAt, notes] = [performance.now(), []];
  let speaker, waitMs;

  function take(choices) {
    for (const { message, delta = message, logprobs, finish_reason: reason, model, arrived } of choices) {
      speaker = model;
      reply.reasoning += delta.reasoning_content ?? "";
      reply.content += delta.content ?? "";
      for (const entry of logprobs?.content ?? []) tokens.push(tokenOf(entry));
      if (delta.content || delta.reasoning_content) waitMs ??= arrived - sentAt;
      if (reason === "length") notes.push("cut at the length limit");
    }
    onGrowth();
  }

  try {
    const usage = await generate("v1/chat/completions", fields, signal, take);
    const dropped = usage.prompt_tokens_details.dropped_tokens;
    reply.context = usage.total_tokens - dropped;
    notes.push(...usageNotes(usage, waitMs), cutNote(history, dropped, reply.context > length));
  } catch (error) {
    notes.push(signal.aborted ? "stopped" : "failed");
    throw error;
  } finally {
    reply.note = [speaker, ...notes].filter(Boolean).join(" · ");
    if (fields.logprobs && reply.content) reply.tokens = new Blob([JSON.stringify(tokens)]);
  }
}

keepsTokens.checked = forDevice.get("probabilities") ?? true;
keepsTokens.addEventListener("change", () => forDevice.set("probabilities", keepsTokens.checked));
