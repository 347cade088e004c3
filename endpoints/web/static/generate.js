// What chat and text share: who answers, with which samplers, and the reading of the stream.

import { BROKEN_OFF, request, stream } from "./api.js";
import { byId, setOptions } from "./dom.js";
import { samplerFields } from "./samplers.js";
import { onChange } from "./status.js";

const speaker = byId("speaker");

/** Gives `onChoices` each list of choices as it arrives, and returns the usage. */
export async function generate(path, fields, signal, onChoices) {
  const body = {
    ...samplerFields(),
    model: speaker.value || undefined,
    stream_options: { include_usage: true },
    ...fields,
  };
  let usage;
  for await (const events of stream(path, body, signal)) {
    onChoices(events.flatMap((event) => event.choices));
    usage ??= events.at(-1)?.usage;
  }
  if (!usage) throw new Error(BROKEN_OFF);
  return usage;
}

export const speakerName = () => speaker.selectedOptions[0]?.textContent ?? "";

onChange(async ({ model }) => {
  const adapters = (await request("v1/models")).data.filter((card) => card.parent);
  setOptions(speaker, [["", model?.id ?? "No model"], ...adapters.map(({ id }) => [id, id])]);
});
