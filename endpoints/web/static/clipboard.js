// The button that copies a text.

import { iconButton } from "./dom.js";

const TICK_MS = 1500;

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that comes over plain HTTP from another machine has only the older way.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  document.execCommand("copy");
}

export function copyButton(label, getText) {
  const button = iconButton("copy", label, async () => {
    await copy(getText());
    button.dataset.icon = "check";
    setTimeout(() => (button.dataset.icon = "copy"), TICK_MS);
  });
  return button;
}
