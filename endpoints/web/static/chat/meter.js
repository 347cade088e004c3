// How much of the answering model's context the chat fills.

import { byId, setText } from "../dom.js";
import { number } from "../format.js";
import { speakingModel } from "../panel/speaker.js";
import { onStatus } from "../status.js";

const meter = byId("context");
let used = 0;

/** `tokens` are those that the model held at the end of the last reply. */
export function showContext(tokens) {
  const length = speakingModel()?.max_seq_len;
  used = tokens;
  meter.hidden = !(used && length);
  if (meter.hidden) return;
  Object.assign(meter.querySelector("progress"), { max: length, value: used });
  setText(meter.querySelector("span"), `Context: ${number(Math.min(used, length))} of ${number(length)} tokens`);
}

onStatus(() => showContext(used));
