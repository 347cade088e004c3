// The form that loads a model. It shows the default one and its settings, until the user edits it.

import { BROKEN_OFF, request, stream } from "../api.js";
import { byId, setOptions } from "../dom.js";
import { loadedModels, onChange, onStatus, refresh } from "../status.js";
import { filledFields, Task } from "../task.js";

const SETTINGS = ["max_seq_len", "cache_mode"];

const form = byId("load-form");
const folder = form.elements.model_name;
const task = new Task(form, load, { canStop: false }); // the server would go on regardless
let loaded = [];
let isEdited = false;

const chosenModel = () => loaded.find(({ id }) => id === folder.value);

function showSettings() {
  for (const name of SETTINGS) form.elements[name].value = chosenModel()?.[name] ?? "";
}

function loadBody() {
  const fields = filledFields(form);
  const model = chosenModel();
  // With its name alone, a loaded model also keeps the settings that this form lacks.
  if (model && SETTINGS.every((name) => fields[name] === String(model[name]))) return { model_name: model.id };
  return { ...fields, reset_settings: true };
}

async function load() {
  const body = loadBody();
  isEdited = true; // or the form would follow the old model's going
  task.note.textContent = `Loading ${body.model_name}, once any running replies have ended…`;
  const outcome = await task.run(async () => {
    let last;
    for await (const events of stream("v1/model/load", body)) {
      last = events.at(-1) ?? last;
      if (!last) continue;
      task.bar.value = last.module / last.modules;
      task.note.textContent = `Loading ${body.model_name}…`;
    }
    if (last?.status !== "finished" || last.model_type !== "model") throw new Error(BROKEN_OFF);
  });
  isEdited = outcome !== "done";
  task.note.textContent = "";
  refresh(true);
}

form.addEventListener("input", () => (isEdited = true));
folder.addEventListener("change", showSettings);

onStatus(({ permission }) => {
  if (!permission) return; // nothing is known, and a half-filled form should stay
  const isAdmin = permission === "admin";
  byId("admin-only").hidden = isAdmin;
  for (const each of document.querySelectorAll(".admin")) each.hidden = !isAdmin;
});

onChange(async (status) => {
  loaded = loadedModels(status);
  // A dummy name is no folder, and has no date.
  const names = (await request("v1/model/list")).data.filter((card) => card.created).map(({ id }) => id);
  const none = [["", "There is none yet. Download one below."]];
  setOptions(folder, names.length ? names.sort().map((name) => [name, name]) : none);
  if (isEdited) return;
  if (loaded.length) folder.value = loaded[0].id;
  showSettings();
});
addEventListener("hashchange", () => location.hash === "#models" && refresh(true));
