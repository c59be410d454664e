// How fast a world's model lets the walker move, and whether it keeps up with its own video.

/** @import { Model } from "./api.js" */
/** @import { Footage } from "./stream.js" */

const LONG_STEP_S = 1;
/** Stands in while no worker offers the world's model. */
const ANY_MODEL = { top_speed_mps: 1.6, top_turn_dps: 20, step_frames: [12], fps: 16, realtime: 0 };

export class Pace {
  #fps;
  #live;

  /** @param {Model | null} model */
  constructor(model) {
    const { top_speed_mps, top_turn_dps, step_frames, fps, realtime } = model ?? ANY_MODEL;
    this.speed = top_speed_mps;
    this.turn = top_turn_dps;
    this.stepSeconds = Math.max(...step_frames) / fps;
    this.long = this.stepSeconds > LONG_STEP_S;
    this.#fps = fps;
    this.#live = (realtime ?? 0) > 1;
  }

  /** Whether steps are long, and yet made faster than they play. */
  get cruises() {
    return this.long && this.#live;
  }

  /**
   * The world's own steps say more than the server's average, since its settings may differ.
   * @param {Footage} footage
   */
  measure({ poses, seconds }) {
    this.#live = seconds < poses.length / this.#fps;
  }
}
