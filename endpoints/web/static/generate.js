// What chat and text share: who answers, with which samplers, and the reading of the stream.

import { BROKEN_OFF, request, stream } from "./api.js";
import { byId, setOptions } from "./dom.js";
import { samplerFields } from "./samplers.js";
import { onChange } from "./status.js";

const speaker = byId("speaker");

/** Gives `onChoices` those that have arrived, at most once a frame, and returns the usage. */
export async function generate(path, fields, signal, onChoices) {
  const body = {
    ...samplerFields(),
    model: speaker.value || undefined,
    stream_options: { include_usage: true },
    ...fields,
  };
  const unshown = [];
  const show = () => unshown.length && onChoices(unshown.splice(0));
  let usage;
  try {
    for await (const events of stream(path, body, signal)) {
      if (!unshown.length) requestAnimationFrame(show);
      for (const event of events) {
        unshown.push(...event.choices);
        usage ??= event.usage;
      }
    }
  } finally {
    show(); // a hidden tab has no frames
  }
  if (!usage) throw new Error(BROKEN_OFF);
  return usage;
}

export const speakerName = () => speaker.selectedOptions[0]?.textContent ?? "";

onChange(async ({ model }) => {
  const adapters = (await request("v1/models")).data.filter((card) => card.parent);
  setOptions(speaker, [["", model?.id ?? "No model"], ...adapters.map(({ id }) => [id, id])]);
});
