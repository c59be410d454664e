/** An on-screen thumb stick. `x` and `y` run from -1 to 1; right and down are positive. */
export class Stick {
  x = 0;
  y = 0;
  #pad;
  /** @type {number | null} */
  #pointer = null;

  /**
   * @param {HTMLElement} pad
   * @param {AbortSignal} signal
   */
  constructor(pad, signal) {
    this.#pad = pad;
    pad.addEventListener("pointerdown", (event) => this.#grab(event), { signal });
    pad.addEventListener("pointermove", (event) => this.#drag(event), { signal });
    pad.addEventListener("lostpointercapture", () => this.release(), { signal });
  }

  release() {
    this.#pointer = null;
    this.#tilt(0, 0);
  }

  /** @param {PointerEvent} event */
  #grab(event) {
    this.#pointer = event.pointerId;
    this.#pad.setPointerCapture(event.pointerId);
    this.#drag(event);
  }

  /** @param {PointerEvent} event */
  #drag(event) {
    if (event.pointerId !== this.#pointer) return;
    const { left, top, width } = this.#pad.getBoundingClientRect();
    const x = event.clientX - left - width / 2;
    const y = event.clientY - top - width / 2;
    const radius = Math.max(width / 3, Math.hypot(x, y));
    this.#tilt(x / radius, y / radius);
  }

  /**
   * @param {number} x
   * @param {number} y
   */
  #tilt(x, y) {
    this.x = x;
    this.y = y;
    this.#pad.style.setProperty("--x", String(x));
    this.#pad.style.setProperty("--y", String(y));
  }
}
