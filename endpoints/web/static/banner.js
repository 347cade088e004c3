// Says which model answers, or why none does.

import { byId, setText } from "./dom.js";
import { speakerIn } from "./panel/speaker.js";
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
  const speaker = speakerIn(status);
  const [title, notice = ""] = describe(speaker);
  setText(byId("serving"), title);
  byId("serving").dataset.state = speaker.state;
  byId("notice").hidden = !notice;
  setText(byId("notice-text"), notice);
  byId("notice-models").hidden = status.state !== "empty";
  byId("notice-key").hidden = status.state !== "locked";
});
