// The form that takes a message's place while it is edited.

import { element } from "../dom.js";
import { fileItems } from "./attachments.js";
import { isSendKey } from "./composer.js";

/** `onEnd` gets the edited `content` and `files`, or null, and whether an answer to them is wanted. */
export function editor({ role, content, files: attached = [] }, onEnd) {
  let files = attached;
  const isUsers = role === "user";
  const box = element("textarea", { value: content, dir: "auto", ariaLabel: "Edited message", rows: 4 });
  const list = element("ul", { className: "files" });
  const button = (label, className, onclick) => element("button", { type: "button", className, onclick }, label);

  function end(wantsAnswer) {
    const isSame = box.value === content && files.length === attached.length;
    if (isSame && !wantsAnswer) onEnd(null);
    else if (box.value.trim() || files.length) onEnd({ content: box.value, files }, wantsAnswer);
  }

  function showFiles(removed) {
    files = files.filter((file) => file !== removed);
    list.replaceChildren(...fileItems(files, showFiles));
    box.focus();
  }

  function onkeydown(event) {
    const isCancel = event.key === "Escape" && !event.isComposing;
    if (!isCancel && !(event.target === box && isSendKey(event))) return;
    event.preventDefault();
    if (isCancel) onEnd(null);
    else end(isUsers);
  }

  showFiles();
  const buttons = [
    button("Cancel", "quiet", () => onEnd(null)),
    button("Save", isUsers ? "" : "primary", () => end(false)),
    ...(isUsers ? [button("Save and send", "primary", () => end(true))] : []),
  ];
  return element("div", { className: "composer", onkeydown }, list, box, element("div", { className: "actions" }, ...buttons));
}
