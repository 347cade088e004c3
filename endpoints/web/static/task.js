// A form's one piece of long work: its button, its progress bar and its error.

import { clearProblems, showProblem } from "./problems.js";
import { refresh } from "./status.js";

const REPLACED = Symbol("replaced");

export class Task {
  #controller = null;
  #turn;

  /** While the work runs, the form's button and Escape within `escapeIn` stop it, if `canStop`. */
  constructor(form, onSubmit, { canStop = true, escapeIn = form } = {}) {
    this.canStop = canStop;
    this.button = form.querySelector("[type=submit]");
    this.problem = form.querySelector(".problem");
    this.bar = form.querySelector(":scope > progress");
    this.note = form.querySelector("[role=status]");
    this.button.addEventListener("click", (event) => {
      if (!this.isRunning) return;
      event.preventDefault();
      // Neither a double click nor Enter in one of the fields means Stop.
      const isMeant = event.detail === 1 || (!event.detail && document.activeElement === this.button);
      if (canStop && isMeant) this.stop();
    });
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.isRunning) onSubmit();
    });
    escapeIn.addEventListener("keydown", ({ key, isComposing, defaultPrevented }) => {
      const closesSomething = isComposing || defaultPrevented || document.querySelector("dialog[open]");
      if (key === "Escape" && canStop && !closesSomething) this.stop();
    });
  }

  get isRunning() {
    return this.#controller !== null;
  }

  stop() {
    this.#controller?.abort();
  }

  /** Calls `next` once the running one has been stopped and has returned. If one run starts so, all must. */
  async inTurn(next) {
    while (this.isRunning) {
      this.#controller.abort(REPLACED);
      await this.#turn;
    }
    return (this.#turn = next());
  }

  /** `work` gets the signal that stops it. Returns "done", "stopped", "replaced" or "failed". */
  async run(work) {
    const { signal } = (this.#controller = new AbortController());
    const label = this.button.textContent;
    clearProblems(this.button);
    if (this.canStop) this.button.textContent = "Stop";
    else this.button.ariaDisabled = "true"; // `disabled` would drop the keyboard's focus
    this.bar?.removeAttribute("value");
    this.bar?.toggleAttribute("hidden", false);
    try {
      await work(signal);
      return "done";
    } catch (error) {
      if (signal.aborted) return signal.reason === REPLACED ? "replaced" : "stopped";
      showProblem(this.problem, error);
      if (error.status === 401) refresh(); // which asks for a key, if this one has gone
      return "failed";
    } finally {
      this.#controller = null;
      Object.assign(this.button, { textContent: label, ariaDisabled: null });
      this.bar?.toggleAttribute("hidden", true);
    }
  }
}

/** The form's filled fields. The server chooses for the empty ones. */
export function filledFields(form) {
  const fields = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
  return Object.fromEntries(fields.filter(([, value]) => value));
}
