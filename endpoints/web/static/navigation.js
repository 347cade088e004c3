// The address's fragment names the view, so Back and bookmarks work.

import { byId } from "./dom.js";

const links = [...document.querySelectorAll("nav a")];
const narrow = matchMedia("(max-width: 52rem)"); // as in frame.css

function show() {
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  const name = current.hash.slice(1);
  document.body.dataset.view = name;
  for (const link of links) link.ariaCurrent = link === current ? "page" : null;
  // A wide window has the settings at its side, and a chat beside them.
  const shown = byId(`${name}-view`) ?? byId("chat-view");
  for (const view of document.querySelectorAll("main > section")) view.hidden = view !== shown;
  // A narrow one has them in the place of <main>.
  document.querySelector("aside").role = narrow.matches && name === "settings" ? "main" : null;
}

addEventListener("hashchange", show);
narrow.addEventListener("change", show);
show();
