// The choice of model on the start screen, kept current while models load.

import { json } from "./api.js";
import { find, pause, stamp, write } from "./dom.js";
import { describeProgress } from "./hud.js";

/** @import { Model } from "./api.js" */

const POLL_MS = 1000;

export class Catalogue {
  #list = find("#models", HTMLElement);
  /** @type {Model[]} */
  #models = [];
  /** @type {string | undefined} Set once the person has picked one. */
  #picked;
  /** @type {string | undefined} */
  #described;

  constructor() {
    this.#list.addEventListener("change", ({ target }) => {
      this.#picked = /** @type {HTMLInputElement} */ (target).value;
      this.#render();
    });
  }

  /** @returns {Model | undefined} */
  get chosen() {
    const usable = this.#models.filter(({ state }) => state !== "failed");
    const picked = usable.find(({ name }) => name === this.#picked);
    return picked ?? usable.find(({ state }) => state === "ready") ?? usable[0];
  }

  /**
   * Refresh the list until no model is loading.
   * @param {AbortSignal} signal
   */
  async watch(signal) {
    while (!signal.aborted) {
      await this.#refresh();
      if (this.#models.length && this.#models.every(({ state }) => state !== "loading")) return;
      await pause(POLL_MS, signal);
    }
  }

  /**
   * Wait until the chosen model has loaded, or failed to.
   * @param {(words: string) => void} onProgress
   * @param {AbortSignal} signal
   */
  async loaded(onProgress, signal) {
    for (;;) {
      await this.#refresh();
      const model = this.#models.find(({ name }) => name === this.#picked) ?? this.chosen;
      if (signal.aborted || (this.#models.length && model?.state !== "loading")) return model;
      onProgress(describeProgress(model?.progress));
      await pause(POLL_MS, signal);
    }
  }

  async #refresh() {
    /** @type {{models: Model[], note: string}} */
    const { models, note } = await json("GET", "/models");
    this.#models = models.sort(bestToWalkFirst);
    write("#models-note", models.length ? note : "Waiting for a worker to start…");
    this.#render();
  }

  #render() {
    const { chosen } = this;
    const names = this.#models.map(({ name }) => name).join();
    // Rows outlive a refresh, so that the keyboard's focus stays where it is.
    if (this.#list.dataset.names !== names) {
      this.#list.dataset.names = names;
      this.#list.replaceChildren(...this.#models.map(() => stamp("#model-row")));
    }
    this.#models.forEach((model, i) => fillRow(this.#list.children[i], model, model === chosen));
    if (!chosen || chosen.name === this.#described) return;
    this.#described = chosen.name;
    find("#memory", HTMLInputElement).checked = chosen.memory;
    find("#prompt-field", HTMLElement).hidden = !chosen.uses_prompt;
  }
}

/**
 * Models that imagine come first, and among those the ones that answer soonest.
 * @param {Model} a
 * @param {Model} b
 */
function bestToWalkFirst(a, b) {
  const stepSeconds = (/** @type {Model} */ model) => Math.max(...model.step_frames) / model.fps;
  return Number(b.uses_prompt) - Number(a.uses_prompt) || stepSeconds(a) - stepSeconds(b);
}

/**
 * @param {Element} row
 * @param {Model} model
 * @param {boolean} checked
 */
function fillRow(row, { name, summary, licence, state, progress, error }, checked) {
  const radio = find("input", HTMLInputElement, row);
  Object.assign(radio, { value: name, checked, disabled: state === "failed" });
  write(".name", name, row);
  write(".summary", summary, row);
  write(".licence", licence, row);
  write(".loading", state === "loading" ? describeProgress(progress) : "", row);
  write(".failure", error ?? "", row);
  const bar = find("progress", HTMLProgressElement, row);
  bar.hidden = state !== "loading";
  if (progress?.total) bar.value = progress.done / progress.total;
}
