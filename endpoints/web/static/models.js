// The loaded model, and loading and unloading.

import { BROKEN_OFF, request, stream } from "./api.js";
import { byId, element, setOptions, setText } from "./dom.js";
import { bytes, number } from "./format.js";
import { onChange, onStatus, refresh } from "./status.js";
import { filledFields, Task } from "./task.js";

const form = byId("load-form");
const task = new Task(form, load, { canStop: false }); // the server would go on regardless
let shownFacts;

async function load() {
  const body = filledFields(form);
  task.note.textContent = `Loading ${body.model_name}…`;
  const outcome = await task.run(async () => {
    let last;
    for await (const events of stream("v1/model/load", body)) {
      last = events.at(-1) ?? last;
      if (last) task.bar.value = last.module / last.modules;
    }
    if (last?.status !== "finished" || last.model_type !== "model") throw new Error(BROKEN_OFF);
  });
  task.note.textContent = outcome === "done" ? `Loaded ${body.model_name}.` : "";
  refresh(true);
}

byId("unload").addEventListener("click", async () => {
  if (task.isRunning) return;
  task.note.textContent = "";
  task.button.focus();
  await task.run(() => request("v1/model/unload", {}));
  refresh(true);
});

function facts(model) {
  return Object.entries({
    Architecture: model.architecture.replace("ForCausalLM", ""),
    Weights: bytes(model.weight_bytes),
    Context: `${number(model.max_seq_len)} tokens`,
    Cache: `${number(model.cache_size)} in ${model.cache_mode}`,
    Device: model.device,
  }).map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value)));
}

onStatus(({ permission, model, state }) => {
  if (!permission) return; // nothing is known, and a half-filled form should stay
  const isAdmin = permission === "admin";
  byId("admin-only").hidden = isAdmin;
  for (const each of document.querySelectorAll(".admin")) each.hidden = !isAdmin;
  byId("unload").hidden = !(isAdmin && model);
  setText(byId("loaded-name"), model?.id ?? (state === "loading" ? "Loading…" : "No model is loaded"));
  if (shownFacts !== JSON.stringify(model)) {
    shownFacts = JSON.stringify(model);
    byId("loaded-facts").replaceChildren(...(model ? facts(model) : []));
  }
});

async function listModels() {
  // A dummy name is no folder, and has no date.
  const names = (await request("v1/model/list")).data.filter((card) => card.created).map(({ id }) => id);
  const none = [["", "There is none yet. Download one below."]];
  setOptions(form.elements.model_name, names.length ? names.sort().map((name) => [name, name]) : none);
}

onChange(listModels);
addEventListener("hashchange", () => location.hash === "#models" && refresh(true));
