// Which of a repository's branches fit this machine, before one is downloaded.

import { request } from "../api.js";
import { byId, element } from "../dom.js";
import { bytes, number } from "../format.js";
import { clearProblems, showProblem } from "../problems.js";
import { filledFields } from "../task.js";

const CACHE_MODES = ["FP16", "Q8", "Q6", "Q4"]; // as the table's columns

const [form, button, table] = ["download-form", "check-fit", "branches"].map(byId);
const { repo_id: repository, revision: branchField, repo_type: kind } = form.elements;
let asking = new AbortController();

function row({ revision, size_bytes: size, contexts, problem }, best) {
  const choose = element("button", { type: "button", onclick: () => (branchField.value = revision) }, revision);
  const verdict = element("span", { className: "hint" }, revision === best ? " best" : "");
  const lengths = CACHE_MODES.map((mode) => contexts[mode]);
  const cells = lengths.some(Boolean)
    ? lengths.map((tokens) => element("td", {}, tokens ? number(tokens) : "–"))
    : [element("td", { colSpan: CACHE_MODES.length, className: "hint" }, problem ?? "It does not fit.")];
  return element("tr", {}, element("th", { scope: "row" }, choose, verdict), element("td", {}, bytes(size)), ...cells);
}

async function check() {
  if (button.ariaDisabled || !repository.reportValidity()) return;
  const { signal } = (asking = new AbortController());
  const { repo_id, token } = filledFields(form);
  const label = button.textContent;
  clearProblems(form);
  Object.assign(button, { textContent: "Checking…", ariaDisabled: "true" });
  try {
    const { branches, best } = await request("v1/fit", { repo_id, token }, { signal });
    table.querySelector("tbody").replaceChildren(...branches.map((branch) => row(branch, best)));
    table.hidden = false;
    branchField.value ||= best ?? "";
  } catch (error) {
    if (!signal.aborted) showProblem(form.querySelector(".problem"), error);
  }
  Object.assign(button, { textContent: label, ariaDisabled: null });
}

function forget() {
  asking.abort();
  table.hidden = true;
  button.hidden = kind.value !== "model";
}

button.addEventListener("click", check);
for (const field of [repository, kind]) field.addEventListener("input", forget);
