// Who answers: the default model, another that is loaded, or an adapter.

import { request } from "../api.js";
import { byId, setOptions, setText } from "../dom.js";
import { loadedModels, onChange, onStatus, refresh } from "../status.js";
import { forDevice } from "../stored.js";

const [select, hint] = ["speaker", "speaker-hint"].map(byId);
let chosen = forDevice.get("speaker") ?? ""; // it outlasts its absence, as while a model loads
let isMissing = false;
let latest = {}; // status

/** A request's `model`. A missing one is not named, since that could load it. */
export const speakerField = () => (chosen && !isMissing ? { model: chosen } : {});

/** The `state`, `failure`, `engine` and `model` of the one that answers. */
export const speakerIn = (status) => status.models?.find(({ model }) => model?.id === chosen) ?? status;

/** The model that answers, if one is loaded. */
export const speakingModel = () => speakerIn(latest).model;

onStatus((status) => (latest = status));

select.addEventListener("change", () => {
  forDevice.set("speaker", (chosen = select.value));
  isMissing = false;
  hint.textContent = "";
  refresh();
});

onChange(async (status) => {
  const adapters = (await request("v1/models")).data.filter((card) => card.parent);
  const [first, ...others] = [...loadedModels(status), ...adapters].map(({ id }) => id);
  const isListed = !chosen || others.includes(chosen);
  isMissing = Boolean(status.model) && !isListed && chosen !== first;
  // An absent choice stays in the list, so that the user can choose away from it.
  const names = isListed || chosen === first ? others : [...others, chosen];
  setOptions(select, [["", first ?? "No model"], ...names.map((name) => [name, name])]);
  select.value = names.includes(chosen) ? chosen : "";
  setText(hint, isMissing ? `${chosen} is not available, so ${first} answers.` : "");
});
