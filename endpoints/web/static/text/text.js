// Continues a text. The prompt is echoed, so that its tokens are scored too.
// What the model writes joins the text in the box, to be edited or continued.

import { request } from "../api.js";
import { byId, showEnd } from "../dom.js";
import { usageLine } from "../format.js";
import { generate } from "../generate.js";
import { speakerField } from "../panel/speaker.js";
import { forDevice, forTab } from "../stored.js";
import { Task } from "../task.js";
import { ALTERNATIVES, FINISHING } from "../tokens/alternatives.js";
import { TokenView } from "../tokens/tokens.js";
import { Tree } from "./tree.js";

const [form, input, note] = ["text-form", "prompt", "text-usage"].map(byId);
const task = new Task(form, () => task.inTurn(() => complete(input.value)), { escapeIn: document });
const view = new TokenView({ finish, onBranch });
const tree = new Tree((branch) => task.inTurn(() => restore(branch)));
let shown; // a run: the `text` and `branch` asked for, and the `parts` and `note` that came

function onBranch(earlier, chosen) {
  task.inTurn(() => complete(earlier.map(({ text }) => text).join(""), chosen.text));
}

async function finish(prompt, pattern, signal) {
  const body = { ...speakerField(), ...FINISHING, prompt, regex_pattern: pattern, logprobs: 0 };
  const [{ text, logprobs }] = (await request("v1/completions", body, { signal })).choices;
  return { text, logprob: logprobs.token_logprobs.reduce((sum, each) => sum + each, 0) };
}

function partsOf({ tokens, token_bytes: bytes, token_logprobs: logprobs, top_logprobs: tops, text_offset: offsets }) {
  return tokens.map((text, at) => ({ text, bytes: bytes[at], logprob: logprobs[at], top: tops[at], offset: offsets[at] }));
}

function showParts({ text }, parts) {
  const start = [...text].length; // the server counts code points
  view.add(parts, ({ offset }) => offset >= start);
}

/** Each tab has a text of its own, and a new tab starts with the one that was changed last. */
function storeText() {
  for (const store of [forTab, forDevice]) store.set("text", input.value);
}

/** What the user has typed over the box's last text becomes a branch, so it is not lost. */
function showText(text) {
  tree.keep(input.value);
  input.value = text;
  storeText();
  showEnd(input);
  tree.mark(text);
}

async function restore({ text, run }) {
  showText(text);
  if (!run) return complete(text, "", 0);
  shown = run;
  view.clear();
  showParts(run, run.parts);
  note.textContent = run.note;
}

async function complete(text, branch = "", count = byId("new-tokens").valueAsNumber || 0) {
  const run = { text, branch, parts: [], note: "" };
  const fields = {
    prompt: text + branch,
    max_tokens: count,
    echo: true,
    logprobs: ALTERNATIVES,
    logprobs_mode: "raw",
    return_token_bytes: true,
  };
  let written = 0; // the text's length, without the token that ends it

  function take(choices) {
    if (shown !== run) { // only now, so that a refusal leaves the last result in place
      shown = run;
      view.clear();
      note.textContent = "";
      byId("scored").hidden = false;
    }
    for (const choice of choices) written += choice.text.length;
    const parts = choices.flatMap(({ logprobs }) => (logprobs ? partsOf(logprobs) : []));
    run.parts = run.parts.concat(parts);
    showParts(run, parts);
  }

  input.readOnly = true;
  const outcome = await task.run(async (signal) => {
    run.note = usageLine(await generate("v1/completions", fields, signal, take));
  });
  input.readOnly = false;
  if (shown !== run) return;
  if (outcome === "stopped" || outcome === "replaced") run.note = "Stopped.";
  note.textContent = run.note;
  // The echo may have been cut short, so the prompt is not taken from it.
  const whole = fields.prompt + view.text().slice(fields.prompt.length, written);
  tree.add(whole, run);
  showText(whole);
}

byId("scored").prepend(view.element);
byId("retry").addEventListener("click", () => task.inTurn(() => complete(shown.text, shown.branch)));
input.value = forTab.get("text") ?? forDevice.get("text") ?? "";
tree.mark(input.value);
input.addEventListener("input", storeText);
input.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
