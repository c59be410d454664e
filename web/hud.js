// The words over the picture: what the world is waiting for, and how fast it runs.

import { find, write } from "./dom.js";

/** @import { Progress } from "./api.js" */
/** @import { Status } from "./stream.js" */

const SLOW_STEP_MS = 1500;
const WINDOW_MS = 1000;

/** @type {Record<string, (status: Status) => string>} */
const WORDS = {
  connecting: () => "Opening the world…",
  offline: () => "Connection lost. Reconnecting…",
  reconnecting: () => "The worker was lost. Reconnecting… Your world is safe.",
  rebuilding: () => "Getting the world ready…",
  unavailable: () => "This world waits for a worker that can run it.",
  queued: ({ place }) => describePlace(place),
  loading: ({ progress }) => describeProgress(progress),
};

/** @param {Status["place"]} place */
export function describePlace(place) {
  return `Every worker is busy. You are number ${place} in the queue.`;
}

/** @param {Progress | null | undefined} progress */
export function describeProgress(progress) {
  if (!progress?.total) return "Loading the model…";
  return `${progress.what}: ${Math.floor((100 * progress.done) / progress.total)}%`;
}

export class Hud {
  /** @type {Status} */
  status = { state: "connecting" };
  #walk = find("#walk", HTMLElement);
  #counts = { draws: 0, frames: 0 };
  #countedSince = performance.now();
  #waitingSince = 0;

  constructor() {
    for (const meter of ["#view-fps", "#video-fps", "#latency"]) write(meter, "–");
  }

  /** @param {"draws" | "frames"} what */
  count(what) {
    this.#counts[what]++;
  }

  /** @param {number} milliseconds From a control to the first generated frame that answers it. */
  showLatency(milliseconds) {
    write("#latency", milliseconds.toFixed(0));
  }

  /**
   * @param {number} now
   * @param {boolean} waiting Whether the view is ahead and no footage is left to show.
   */
  tick(now, waiting) {
    if (!waiting) this.#waitingSince = now;
    const { state } = this.status;
    const slow = now - this.#waitingSince > SLOW_STEP_MS;
    write("#status", WORDS[state]?.(this.status) ?? (slow ? "Generating…" : ""));
    if (this.#walk.dataset.state !== state) this.#walk.dataset.state = state;

    const seconds = (now - this.#countedSince) / 1000;
    if (now - this.#countedSince < WINDOW_MS) return;
    const { draws, frames } = this.#counts;
    write("#view-fps", draws ? (draws / seconds).toFixed(0) : "–");
    write("#video-fps", frames ? (frames / seconds).toFixed(0) : "–");
    this.#counts = { draws: 0, frames: 0 };
    this.#countedSince = now;
  }
}
