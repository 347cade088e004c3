// A card for each loaded model, with the button that unloads it.

import { request } from "../api.js";
import { byId, element } from "../dom.js";
import { bytes, number } from "../format.js";
import { clearProblems, showProblem } from "../problems.js";
import { onStatus, refresh } from "../status.js";

const list = byId("loaded");
const STATES = { idle: "asleep until its next request", failed: "failed" };
let shown;

/** It does not wait for a load: it ends the replies that hold one up. */
async function unload(name, button) {
  if (button.ariaDisabled) return;
  clearProblems(list);
  Object.assign(button, { textContent: "Unloading…", ariaDisabled: "true" });
  try {
    await request(`v1/model/unload?${new URLSearchParams({ model: name })}`, {});
  } catch (error) {
    showProblem(byId("unload-problem"), error);
  }
  Object.assign(button, { textContent: "Unload", ariaDisabled: null });
  refresh(true);
}

function facts(model) {
  return Object.entries({
    Architecture: model.architecture.replace(/For(CausalLM|ConditionalGeneration)$/, ""),
    Weights: bytes(model.weight_bytes),
    ...(model.offloaded_bytes && { "Weights in RAM": bytes(model.offloaded_bytes) }),
    Context: `${number(model.max_seq_len)} tokens`,
    Cache: `${number(model.cache_size)} in ${model.cache_mode}`,
    Device: model.device,
  }).map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value)));
}

function card({ model, state, isDefault }, isAdmin) {
  if (!model) return element("h3", { className: "card" }, state === "loading" ? "Loading…" : "No model is loaded");
  const button = element("button", { hidden: !isAdmin }, "Unload");
  button.addEventListener("click", () => {
    list.focus(); // this button is about to go
    unload(model.id, button);
  });
  const notes = [isDefault && "default", STATES[state]].filter(Boolean).join(" · ");
  return element(
    "section",
    { className: "card", ariaLabel: model.id },
    element("div", { className: "row" }, element("h3", {}, model.id), element("p", { className: "hint" }, notes), button),
    element("dl", {}, ...facts(model)),
  );
}

onStatus(({ permission, models }) => {
  if (!permission) return; // nothing is known
  const entries = models.map(({ model, state }, place) => ({ model, state, isDefault: !place && models.length > 1 }));
  const description = JSON.stringify([entries, permission]);
  if (description === shown) return;
  shown = description;
  list.replaceChildren(...(entries.length ? entries : [{}]).map((entry) => card(entry, permission === "admin")));
});
