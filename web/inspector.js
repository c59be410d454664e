// What the model works from: its geometry guide, the depth and the retrieved history frames.

import { context2d, find } from "./dom.js";

/** @import { DepthMap } from "./stream.js" */

const NEAR_M = 0.7;
const FAR_M = 60;
const RAMP = [
  [255, 240, 190],
  [245, 140, 80],
  [160, 55, 120],
  [50, 30, 100],
  [10, 10, 30],
];

export class Inspector {
  #panel = find("#inspector", HTMLElement);
  #guide = find("#guide", HTMLElement);
  #history = find("#history", HTMLElement);
  #depth = find("#depth", HTMLCanvasElement);
  /** @type {DepthMap | undefined} */
  #newestDepth;

  get open() {
    return !this.#panel.hidden;
  }

  set open(open) {
    this.#panel.hidden = !open;
    if (this.#newestDepth) this.showDepth(this.#newestDepth);
  }

  /** @param {DepthMap} depth */
  showDepth(depth) {
    this.#newestDepth = depth;
    if (!this.open) return;
    const { width, height, nearness } = depth;
    const image = new ImageData(width, height);
    nearness.forEach((value, i) => image.data.set(colourOf(1 / value), 4 * i));
    context2d(Object.assign(this.#depth, { width, height })).putImageData(image, 0, 0);
  }

  /**
   * @param {Blob} guide
   * @param {Blob[]} history
   */
  showSources(guide, history) {
    fill(this.#guide, [guide], "The geometry guide");
    fill(this.#history, history, "A retrieved frame");
  }

  clear() {
    for (const holder of [this.#guide, this.#history]) fill(holder, [], "");
    context2d(this.#depth).reset();
  }
}

/**
 * Images are reused, so each keeps its old picture until the new one is ready.
 * @param {HTMLElement} holder
 * @param {Blob[]} pictures
 * @param {string} alt
 */
function fill(holder, pictures, alt) {
  const images = [...holder.querySelectorAll("img")];
  for (const image of images) URL.revokeObjectURL(image.src);
  holder.replaceChildren(
    ...pictures.map((picture, i) =>
      Object.assign(images[i] ?? new Image(), { alt, src: URL.createObjectURL(picture) }),
    ),
  );
}

/** @param {number} metres */
function colourOf(metres) {
  const share = Math.log(metres / NEAR_M) / Math.log(FAR_M / NEAR_M);
  const at = Math.min(Math.max(share, 0), 0.999) * (RAMP.length - 1);
  const [near, far] = RAMP.slice(Math.floor(at));
  return [...near.map((value, channel) => value + (far[channel] - value) * (at % 1)), 255];
}
