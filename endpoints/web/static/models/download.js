// Fetching a model or an adapter from the Hub.

import { BROKEN_OFF, stream } from "../api.js";
import { byId } from "../dom.js";
import { bytes } from "../format.js";
import { refresh } from "../status.js";
import { filledFields, Task } from "../task.js";

const form = byId("download-form");
const task = new Task(form, download);

async function download() {
  let last;
  task.note.textContent = "Starting…";
  task.note.ariaBusy = "true"; // or a screen reader would read out every count
  const outcome = await task.run(async (signal) => {
    for await (const events of stream("v1/download", filledFields(form), signal)) {
      last = events.at(-1) ?? last;
      if (!last?.total_bytes) continue;
      task.bar.value = last.downloaded_bytes / last.total_bytes;
      task.note.textContent = `${bytes(last.downloaded_bytes)} of ${bytes(last.total_bytes)}`;
    }
    if (last?.status !== "finished") throw new Error(BROKEN_OFF);
  });
  task.note.ariaBusy = "false";
  task.note.textContent = {
    done: `Saved in ${last?.download_path}`,
    stopped: "Stopped. The same download goes on from here.",
    failed: "",
  }[outcome];
  refresh(true);
}

// The download ends with its connection.
addEventListener("beforeunload", (event) => task.isRunning && event.preventDefault());
