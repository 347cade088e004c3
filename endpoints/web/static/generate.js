// What chat and text share: the fields of a request, and the reading of the stream.

import { BROKEN_OFF, stream } from "./api.js";
import { samplerFields } from "./panel/samplers.js";
import { speakerField } from "./panel/speaker.js";

const LEAST_PAUSE_MS = 30;
const PAUSE_RATIO = 3; // to the time that showing took, so a fast model leaves the page time to respond

/**
 * Gives `onChoices` the choices in batches, each with its `model` and the time that it `arrived`.
 * Returns the usage.
 */
export async function generate(path, fields, signal, onChoices) {
  const body = {
    ...samplerFields(),
    ...speakerField(),
    stream_options: { include_usage: true },
    ...fields,
  };
  const unshown = [];
  let [timer, due, usage] = [null, 0, null];

  function show() {
    clearTimeout(timer);
    timer = null;
    const start = performance.now();
    if (unshown.length) onChoices(unshown.splice(0));
    const end = performance.now();
    due = end + Math.max(LEAST_PAUSE_MS, PAUSE_RATIO * (end - start));
  }

  try {
    for await (const events of stream(path, body, signal)) {
      const arrived = performance.now();
      for (const event of events) {
        unshown.push(...event.choices.map((choice) => ({ ...choice, model: event.model, arrived })));
        usage ??= event.usage;
      }
      timer ??= setTimeout(show, due - arrived);
    }
  } finally {
    show();
  }
  if (!usage) throw new Error(BROKEN_OFF);
  return usage;
}
