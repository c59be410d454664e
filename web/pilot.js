// Tells the server where the walker is heading, as numbered controls.

import { coincide, ORIGIN, toRows } from "./pose.js";

/** @import { Pace } from "./pace.js" */
/** @import { Walker } from "./walker.js" */

const UPDATE_MS = 50;
const REPEAT_MS = 200;
const REST_MS = 200;
const HOLD_MS = 500;
const TAP_SHARE = 0.25;
const REMEMBERED_CONTROLS = 1024;

export class Pilot {
  #walker;
  #pace;
  #send;
  #number = 0;
  /** @type {object | null} Repeated until the server has nothing left to do for it. */
  #control = null;
  #told = { pose: ORIGIN, moving: false, guessed: false };
  #sentAt = 0;
  #issuedAt = new Float64Array(REMEMBERED_CONTROLS);
  #startedAt = 0;
  #rest = { pose: ORIGIN, since: 0 };

  /**
   * @param {Walker} walker
   * @param {Pace} pace
   * @param {(control: object) => void} send
   */
  constructor(walker, pace, send) {
    this.#walker = walker;
    this.#pace = pace;
    this.#send = send;
  }

  /**
   * @param {number} now
   * @param {boolean} reprojecting Without it, a step that overshoots would be seen to turn back.
   */
  tick(now, reprojecting) {
    const { view, moving, mode } = this.#walker;
    if (!moving) this.#startedAt = now;
    if (mode !== "leading") {
      this.#control = null;
      return;
    }
    if (!coincide(view, this.#rest.pose)) this.#rest = { pose: view, since: now };

    const fresh = !this.#control || moving !== this.#told.moving;
    const changed = fresh || moving || view !== this.#told.pose;
    // A long step is too dear to spend on a guess: wait until the view rests or meets its leash.
    // But a model that keeps up must never wait under a key that is being held.
    const { long, cruises } = this.#pace;
    const patient = long && !(cruises && now - this.#startedAt > HOLD_MS);
    const rested = now - this.#rest.since > REST_MS;
    const waiting = patient && !rested && !this.#told.guessed;
    const due = (fresh || now - this.#sentAt > UPDATE_MS) && !waiting;
    if (changed && due) this.#issue(now, reprojecting && !patient);
    else if (now - this.#sentAt < REPEAT_MS) return;
    if (this.#control) this.#send(this.#control);
    this.#sentAt = now;
  }

  /** @param {number} control The server can come no closer to this one. */
  settled(control) {
    const walker = this.#walker;
    const current = control === this.#number && walker.view === this.#told.pose;
    if (current && !walker.moving) walker.settle();
  }

  /**
   * Milliseconds since a control was issued.
   * @param {number} control
   */
  age(control) {
    return performance.now() - this.#issuedAt[control % REMEMBERED_CONTROLS];
  }

  /**
   * @param {number} now
   * @param {boolean} predict
   */
  #issue(now, predict) {
    const { view, velocity, turn, moving } = this.#walker;
    // The longer a key has been down, the likelier it is to stay down for another step.
    const steps = (now - this.#startedAt) / 1000 / this.#pace.stepSeconds;
    const likely = this.#pace.long ? 1 : Math.min(1, TAP_SHARE + steps);
    const share = predict ? likely : 0;
    this.#control = {
      number: ++this.#number,
      pose: toRows(view),
      velocity: velocity.map((part) => part * share),
      turn: turn.map((part) => part * share),
    };
    this.#told = { pose: view, moving, guessed: predict };
    this.#issuedAt[this.#number % REMEMBERED_CONTROLS] = now;
  }
}
