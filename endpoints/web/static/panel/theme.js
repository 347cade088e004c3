// Light, dark, or as the system has it.

import { byId } from "../dom.js";
import { forDevice } from "../stored.js";

const choice = byId("theme");

document.documentElement.dataset.theme = choice.value = forDevice.get("theme") ?? "";
choice.addEventListener("change", () => {
  document.documentElement.dataset.theme = choice.value;
  forDevice.set("theme", choice.value);
});
