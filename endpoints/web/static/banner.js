// Says what is being served, and why nothing is.

import { byId, setText } from "./dom.js";
import { onStatus } from "./status.js";

function describe({ state, model, failure }) {
  switch (state) {
    case "ready":
      return [model.id];
    case "idle":
      return [`${model.id} (idle)`];
    case "loading":
      return ["Loading…"];
    case "empty":
      return ["No model", "No model is loaded."];
    case "failed":
      return ["Model failed", failure];
    case "locked":
      return ["No key", "This server needs a key."];
    default:
      return ["Offline", failure];
  }
}

onStatus((status) => {
  const [title, notice = ""] = describe(status);
  setText(byId("serving"), title);
  byId("serving").dataset.state = status.state;
  byId("notice").hidden = !notice;
  setText(byId("notice-text"), notice);
  byId("notice-models").hidden = status.state !== "empty";
  byId("notice-key").hidden = status.state !== "locked";
});
