// The server's speed and memory, and the queue and cache of the model that answers.

import { byId, element } from "../dom.js";
import { number } from "../format.js";
import { onStatus } from "../status.js";
import { speakerIn } from "./speaker.js";

const STALE_SECONDS = 5; // a longer gap is a hidden tab, whose average is not the speed now
const speeds = Array(60).fill(0); // one for each unit across the chart
let previous = {};

function showSpeed(status) {
  const seconds = status.clock - previous.clock;
  if (seconds >= 0 && seconds < 0.5) return; // too short to measure
  const tokens = status.generated_tokens - previous.generated_tokens;
  const speed = tokens > 0 && seconds > 0 && seconds < STALE_SECONDS ? tokens / seconds : 0;
  previous = status;
  speeds.shift();
  speeds.push(speed);
  const top = Math.max(1, ...speeds);
  const points = speeds.map((each, x) => `${x},${20 - (20 * each) / top}`);
  byId("speed-line").setAttribute("points", points.join(" "));
  byId("speed-now").textContent = number(speed);
}

function gauge(name, used, total, reading) {
  const caption = [element("span", {}, name), element("span", { className: "hint" }, reading)];
  return element(
    "div",
    { className: "gauge" },
    element("div", { className: "row" }, ...caption),
    element("progress", { max: total, value: used, ariaHidden: "true" }), // the caption says it
  );
}

function gpuGauge({ number: place, name, used_bytes: used, total_bytes: total }) {
  const reading = `${number(used / 2 ** 30, 1)} of ${number(total / 2 ** 30, 1)} GiB`;
  return gauge(`GPU ${place}: ${name.replace(/^NVIDIA (GeForce )?/, "")}`, used, total, reading);
}

function cacheGauge({ pages, free_pages: free }) {
  return gauge("Cache", pages - free, pages, `${number(100 * (1 - free / pages))}% in use`);
}

onStatus((status) => {
  const [{ gpus }, { engine }] = [status, speakerIn(status)];
  showSpeed(status);
  byId("queue").textContent = engine ? `${engine.running} running, ${engine.waiting} waiting` : "";
  const gauges = [...(engine ? [cacheGauge(engine)] : []), ...(gpus ?? []).map(gpuGauge)];
  byId("memory").replaceChildren(...gauges);
  byId("no-gpu").hidden = gpus?.length !== 0;
});
