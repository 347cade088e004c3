// Continues a text. The prompt is echoed, so that its tokens are scored too.

import { byId } from "./dom.js";
import { usageLine } from "./format.js";
import { generate } from "./generate.js";
import { Task } from "./task.js";
import { TokenView } from "./tokens.js";

const ALTERNATIVES = 8;

const [form, input, note] = ["text-form", "prompt", "text-usage"].map(byId);
const task = new Task(form, () => start(input.value));
const view = new TokenView(start);
let running;

async function start(text, branch = "") {
  task.stop();
  await running;
  running = complete(text, branch);
}

async function complete(text, branch) {
  const fields = {
    prompt: text + branch,
    max_tokens: byId("new-tokens").valueAsNumber || 0,
    echo: true,
    logprobs: ALTERNATIVES,
    logprobs_mode: "raw",
  };
  const offset = [...text].length; // the server counts code points
  let hasBegun = false;
  const outcome = await task.run(async (signal) => {
    const usage = await generate("v1/completions", fields, signal, (choices) => {
      if (!hasBegun) { // a refusal leaves the last result in place
        hasBegun = true;
        view.clear();
        note.textContent = "";
        byId("scored").hidden = false;
      }
      view.add(choices.flatMap((choice) => choice.logprobs ?? []), offset);
    });
    note.textContent = usageLine(usage);
  });
  if (outcome === "stopped" && hasBegun) note.textContent = "Stopped.";
}

input.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
