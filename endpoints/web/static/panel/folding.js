// The button that puts the side panel away.

import { byId } from "../dom.js";
import { forDevice } from "../stored.js";

const button = byId("fold-panel");

button.ariaExpanded = String(!forDevice.get("folded"));
button.addEventListener("click", () => {
  const isFolded = button.ariaExpanded === "true";
  button.ariaExpanded = String(!isFolded);
  forDevice.set("folded", isFolded);
});
