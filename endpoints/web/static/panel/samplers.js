// The sampler controls. What they show is what a request sends.

import { request } from "../api.js";
import { byId, element } from "../dom.js";
import { onStatus } from "../status.js";
import { forDevice } from "../stored.js";

// `most` ends the slider. The box beside it takes any value, for the server to judge.
const MAIN = [
  { field: "temperature", label: "Temperature", usual: 0.7, most: 2, step: 0.05 },
  { field: "min_p", label: "Min P", usual: 0.05, most: 1, step: 0.01 },
  { field: "top_p", label: "Top P", usual: 1, most: 1, step: 0.01 },
];
const MORE = [
  { field: "top_k", label: "Top K", usual: 0, most: 200, step: 1 },
  { field: "repetition_penalty", label: "Repetition penalty", usual: 1, least: 1, most: 2, step: 0.01 },
  { field: "presence_penalty", label: "Presence penalty", usual: 0, most: 2, step: 0.05 },
  { field: "frequency_penalty", label: "Frequency penalty", usual: 0, most: 2, step: 0.05 },
  { field: "dry_multiplier", label: "DRY multiplier", usual: 0, most: 2, step: 0.05 },
  { field: "xtc_probability", label: "XTC probability", usual: 0, most: 1, step: 0.05 },
  { field: "max_tokens", label: "Longest chat reply", unset: "No limit" },
  { field: "seed", label: "Seed", unset: "Random" },
];

let chosen = forDevice.get("samplers") ?? {};
let preset = {}; // the server's overrides, which replace our usual values

function valueOf({ field, usual }) {
  const { override, force } = preset[field] ?? {};
  return force ? override : (chosen[field] ?? override ?? usual);
}

export const samplerFields = () =>
  Object.fromEntries([...MAIN, ...MORE].map((sampler) => [sampler.field, valueOf(sampler)]));

function control(sampler) {
  const { field, label, least = 0, most, step, unset } = sampler;
  const disabled = Boolean(preset[field]?.force);
  const box = element("input", { id: field, type: "number", step: "any", disabled });
  const slider = element("input", { type: "range", min: least, max: most, step, disabled });
  slider.ariaLabel = `${label} slider`;
  box.placeholder = unset ?? "";

  function show(...inputs) {
    for (const input of inputs) input.value = valueOf(sampler) ?? "";
    slider.style.setProperty("--share", `${(100 * (slider.value - least)) / (most - least)}%`);
  }
  for (const [input, other] of [[box, slider], [slider, box]]) {
    input.addEventListener("input", () => {
      chosen[field] = input.value === "" ? null : input.valueAsNumber;
      forDevice.set("samplers", { ...forDevice.get("samplers"), [field]: chosen[field] }); // another tab's stay
      show(other);
    });
  }
  box.addEventListener("blur", () => show(box));
  show(box, slider);
  const caption = element("label", { htmlFor: field }, disabled ? `${label} (forced)` : label);
  return element("div", { className: "sampler" }, caption, box, ...(unset ? [] : [slider]));
}

function render() {
  byId("samplers").replaceChildren(...MAIN.map(control));
  byId("more-samplers").replaceChildren(...MORE.map(control));
}

byId("reset-samplers").addEventListener("click", () => {
  forDevice.set("samplers", (chosen = {}));
  render();
});
// Any client may switch the preset, and the status does not show it.
onStatus(async ({ permission }) => {
  if (!permission) return;
  const { overrides } = await request("v1/sampling/overrides").catch(() => ({ overrides: preset }));
  if (JSON.stringify(overrides) === JSON.stringify(preset)) return;
  preset = overrides;
  render();
});
render();
