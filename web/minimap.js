// The cloud and the path from above, with the walker in the middle and the photo's view up.

import { context2d, find, write } from "./dom.js";
import { ORIGIN, RADIANS } from "./pose.js";

/** @import { Pose } from "./pose.js" */
/** @import { Cloud } from "./stream.js" */

const REDRAW_MS = 80;
const MAX_PATH_POINTS = 2000;
const RANGE_M = { least: 4, most: 32 };
const OVERHEAD_M = 3;
const DOT_PX = 3;
const ACCENT = "255 196 92";

export class Minimap {
  #canvas = find("#minimap canvas", HTMLCanvasElement);
  #pen = context2d(this.#canvas);
  #dots = this.#pen.createImageData(this.#canvas.width, this.#canvas.height);
  /** @type {Cloud} */
  #cloud = { points: new Float32Array(), colours: new Uint8Array() };
  /** @type {{x: number, z: number}[]} */
  #path = [];
  #rangeM = RANGE_M.least;
  /** @type {Pose | null} */
  #drawn = null;
  #drawnAt = 0;

  constructor() {
    this.#pen.reset();
  }

  /**
   * @param {Cloud} cloud
   * @param {Float32Array} [path] Positions so far, after a reset.
   */
  update(cloud, path) {
    this.#cloud = cloud;
    if (path) {
      const length = path.length / 3;
      this.#path = Array.from({ length }, (_, i) => ({ x: path[3 * i], z: path[3 * i + 2] }));
    }
    this.#rangeM = rangeOf(cloud.points, this.#path.at(-1) ?? ORIGIN, this.#rangeM);
    write("#minimap figcaption", `${2 * this.#rangeM} m across`);
    this.#drawn = null;
  }

  /** @param {Pose} pose */
  extend(pose) {
    if (this.#path.length >= MAX_PATH_POINTS) this.#path = this.#path.filter((_, i) => i % 2 === 0);
    this.#path.push(pose);
    this.#drawn = null;
  }

  /**
   * @param {Pose} view
   * @param {number} now
   */
  draw(view, now) {
    if (view === this.#drawn || now - this.#drawnAt < REDRAW_MS) return;
    this.#drawn = view;
    this.#drawnAt = now;
    const middle = this.#canvas.width / 2;
    const scale = middle / this.#rangeM;
    this.#plotCloud(view, scale);

    const pen = this.#pen;
    pen.resetTransform();
    pen.translate(middle, middle);
    pen.beginPath();
    for (const { x, z } of this.#path) pen.lineTo((x - view.x) * scale, (view.z - z) * scale);
    Object.assign(pen, { strokeStyle: `rgb(${ACCENT})`, lineWidth: 3, lineJoin: "round" });
    pen.stroke();

    pen.rotate(view.yaw * RADIANS);
    pen.fillStyle = `rgb(${ACCENT} / 0.18)`;
    pen.fill(new Path2D("M0 0L-45-54A70 70 0 0 1 45-54Z"));
    pen.fillStyle = "white";
    pen.fill(new Path2D("M0-13L9 10L0 5L-9 10Z"));
  }

  /**
   * @param {Pose} view
   * @param {number} scale Pixels to the metre.
   */
  #plotCloud(view, scale) {
    const { points, colours } = this.#cloud;
    const side = this.#dots.width;
    const pixels = new Uint32Array(this.#dots.data.buffer).fill(0);
    for (let i = 0; i < points.length; i += 3) {
      const left = Math.round(side / 2 + (points[i] - view.x) * scale);
      const top = Math.round(side / 2 - (points[i + 2] - view.z) * scale);
      const outside = Math.min(left, top) < 0 || Math.max(left, top) > side - DOT_PX;
      if (outside || view.y - points[i + 1] > OVERHEAD_M) continue;
      const [red, green, blue] = [0, 1, 2].map((channel) => 40 + colours[i + channel] * 0.55);
      const colour = 0xff000000 | (blue << 16) | (green << 8) | red;
      for (let row = top; row < top + DOT_PX; row++) {
        pixels.fill(colour, row * side + left, row * side + left + DOT_PX);
      }
    }
    this.#pen.putImageData(this.#dots, 0, 0);
  }
}

/**
 * Enough to hold the nearer half of the cloud. A range that nearly does so is kept.
 * @param {Float32Array} points
 * @param {{x: number, z: number}} centre
 * @param {number} rangeM
 */
function rangeOf(points, { x, z }, rangeM) {
  const distances = new Float32Array(points.length / 3)
    .map((_, i) => Math.hypot(points[3 * i] - x, points[3 * i + 2] - z))
    .sort();
  const median = distances[distances.length >> 1] ?? 0;
  if (median > rangeM / 3 && median < rangeM) return rangeM;
  return Math.min(RANGE_M.most, Math.max(RANGE_M.least, 2 ** Math.ceil(Math.log2(median))));
}
