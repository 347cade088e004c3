// The address's fragment names the view, so Back and bookmarks work.

import { byId } from "./dom.js";

const links = [...document.querySelectorAll("header nav a")];
const narrow = matchMedia("(max-width: 52rem)"); // these two as in frame.css
const roomy = matchMedia("(min-width: 70rem)");

function show() {
  // Where there is room, the history and the settings are at the chat's sides, and have no links.
  const current = links.find((link) => link.hash === location.hash && link.checkVisibility()) ?? links[0];
  const name = current.hash.slice(1);
  document.body.dataset.view = name;
  for (const link of links) link.ariaCurrent = link === current ? "page" : null;
  for (const view of document.querySelectorAll("main > section")) view.hidden = view.id !== `${name}-view`;
  if (name === "chat" && roomy.matches) byId("history-view").hidden = false;
  document.querySelector("aside").role = name === "settings" ? "main" : null; // in the place of <main>
}

/** Not on a phone, where it would bring up the keyboard. */
function focusMessageBox() {
  if (matchMedia("(pointer: fine)").matches) byId("message").focus();
}

/** Also the keyboard's way past the history and all the messages' buttons. */
export function goToChat() {
  location.hash = "#chat";
  show(); // at once, since what is hidden takes no focus
  focusMessageBox();
}

links[0].addEventListener("click", (event) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return; // for a new tab
  event.preventDefault();
  goToChat();
});
addEventListener("hashchange", show);
for (const width of [narrow, roomy]) width.addEventListener("change", show);
show();
focusMessageBox();
