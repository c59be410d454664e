// Keyboard, mouse, touch sticks and gamepads, read as one intent.

import { belongsElsewhere, find } from "./dom.js";
import { clamp } from "./pose.js";
import { Stick } from "./stick.js";

/** @typedef {"forward" | "right" | "up" | "yaw" | "pitch"} Axis */

/**
 * Each axis runs from -1 to 1. `look` is yaw and pitch in degrees since the last reading.
 * @typedef {Record<Axis, number> & {run: boolean, look: [number, number]}} Intent
 */

/** @type {Intent} */
export const AT_REST = { forward: 0, right: 0, up: 0, yaw: 0, pitch: 0, run: false, look: [0, 0] };

/** @type {Record<string, [Axis, number]>} By physical position, whatever the layout. */
const KEYS = {
  KeyW: ["forward", 1],
  KeyS: ["forward", -1],
  KeyA: ["yaw", -1],
  KeyD: ["yaw", 1],
  KeyQ: ["right", -1],
  KeyE: ["right", 1],
  KeyR: ["up", 1],
  KeyF: ["up", -1],
  KeyI: ["pitch", 1],
  KeyK: ["pitch", -1],
  ArrowUp: ["forward", 1],
  ArrowDown: ["forward", -1],
  ArrowLeft: ["yaw", -1],
  ArrowRight: ["yaw", 1],
};

/** @type {typeof KEYS} While the mouse turns, A and D step sideways, as in games. */
const MOUSE_LOOK_KEYS = { ...KEYS, KeyA: KEYS.KeyQ, KeyD: KEYS.KeyE };

const DEGREES_PER_PIXEL = 0.08;
const DEAD_ZONE = 0.15;
const PAD = { sink: 4, rise: 5, trigger: 7, leftStick: 10 };

export class Input {
  /** @type {Set<string>} */
  #held = new Set();
  /** @type {Set<string>} Pressed since the last reading, so that the briefest tap counts. */
  #tapped = new Set();
  #run = false;
  /** @type {[number, number]} */
  #look = [0, 0];
  #picture;
  #moveStick;
  #lookStick;

  /**
   * @param {HTMLElement} picture Clicking it starts mouse look.
   * @param {AbortSignal} signal
   */
  constructor(picture, signal) {
    this.#picture = picture;
    this.#moveStick = new Stick(find("#move-stick", HTMLElement), signal);
    this.#lookStick = new Stick(find("#look-stick", HTMLElement), signal);
    const release = () => this.release();
    addEventListener("keydown", (event) => this.#press(event), { signal });
    addEventListener("keyup", (event) => this.#lift(event), { signal });
    addEventListener("mousemove", (event) => this.#aim(event), { signal });
    addEventListener("blur", release, { signal });
    document.addEventListener("visibilitychange", release, { signal });
    picture.addEventListener("pointerup", (event) => this.#capture(event), { signal });
    signal.addEventListener("abort", () => this.#mouseLook && document.exitPointerLock());
  }

  release() {
    this.#held.clear();
    this.#tapped.clear();
    this.#run = false;
    this.#look = [0, 0];
    this.#moveStick.release();
    this.#lookStick.release();
  }

  /** @returns {Intent} */
  read() {
    const [move, look] = [this.#moveStick, this.#lookStick];
    const axes = { forward: -move.y, right: move.x, up: 0, yaw: look.x, pitch: -look.y };
    let run = this.#run;
    for (const code of new Set([...this.#held, ...this.#tapped])) {
      const [axis, sign] = (this.#mouseLook ? MOUSE_LOOK_KEYS : KEYS)[code];
      axes[axis] += sign;
    }
    for (const pad of gamepads()) {
      const [right, back, yaw, down] = pad.axes.map(pastDeadZone);
      axes.forward -= back;
      axes.right += right;
      axes.up += pad.buttons[PAD.rise].value - pad.buttons[PAD.sink].value;
      axes.yaw += yaw;
      axes.pitch -= down;
      run ||= pad.buttons[PAD.trigger].pressed || pad.buttons[PAD.leftStick].pressed;
    }
    for (const axis of /** @type {Axis[]} */ (Object.keys(axes))) axes[axis] = clamp(axes[axis], 1);
    const intent = { ...axes, run, look: this.#look };
    this.#tapped.clear();
    this.#look = [0, 0];
    return intent;
  }

  get #mouseLook() {
    return document.pointerLockElement === this.#picture;
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    // macOS sends no keyup for a key that is let go while Command is down.
    if (belongsElsewhere(event)) return this.#held.clear();
    this.#run = event.shiftKey;
    if (!(event.code in KEYS)) return;
    event.preventDefault();
    if (event.repeat) return;
    this.#held.add(event.code);
    this.#tapped.add(event.code);
  }

  /** @param {KeyboardEvent} event */
  #lift(event) {
    this.#run = event.shiftKey;
    this.#held.delete(event.code);
  }

  /** @param {MouseEvent} event */
  #aim(event) {
    if (!this.#mouseLook) return;
    this.#look[0] += event.movementX * DEGREES_PER_PIXEL;
    this.#look[1] -= event.movementY * DEGREES_PER_PIXEL;
  }

  /** @param {PointerEvent} event */
  #capture(event) {
    if (event.pointerType !== "mouse" || event.button !== 0) return;
    // Browsers refuse for a moment after Escape; the next click works.
    this.#picture.requestPointerLock()?.catch(() => {});
  }
}

function gamepads() {
  const pads = document.hasFocus() ? (navigator.getGamepads?.() ?? []) : [];
  return pads.flatMap((pad) => (pad?.mapping === "standard" ? [pad] : []));
}

/** @param {number} value */
function pastDeadZone(value) {
  return (value - clamp(value, DEAD_ZONE)) / (1 - DEAD_ZONE);
}
