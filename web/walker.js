// The camera that the person moves. It answers input at once, on a leash from the committed pose.

import { clamp, coincide, distance, mix, ORIGIN, RADIANS, wrap } from "./pose.js";
import { slide } from "./walls.js";

/** @import { Intent } from "./input.js" */
/** @import { Pace } from "./pace.js" */
/** @import { Pose } from "./pose.js" */

const WALK_MPS = 1.6;
const TURN_DPS = 60;
const RUN_FACTOR = 2.5;
const MAX_PITCH_DEG = 85;
// However long a step is, a frame says too little about views further off than this.
const MAX_LEAD_M = 2.4;
const MAX_LEAD_DEG = 35;
const EASE_S = 0.08;
const BLOCKED_EASE_S = 0.25;

export class Walker {
  view = ORIGIN;
  committed = ORIGIN;
  /** @type {DOMPoint[]} Empty unless the world has collision on. */
  walls = [];
  /** Whether the server's last answer was cut short by a surface or the world's edge. */
  blocked = false;
  /** Metres a second, in world axes. */
  velocity = [0, 0, 0];
  /** Yaw and pitch, in degrees a second. */
  turn = [0, 0];
  /**
   * The view leads while the server has yet to reach it, settles on the committed pose once the
   * server can come no closer, and otherwise follows the video.
   * @type {"leading" | "settling" | "following"}
   */
  mode = "following";
  #pace;

  /** @param {Pace} pace */
  constructor(pace) {
    this.#pace = pace;
  }

  get moving() {
    return [...this.velocity, ...this.turn].some(Boolean);
  }

  /** @param {Pose} pose */
  reset(pose) {
    this.view = this.committed = pose;
    this.blocked = false;
    this.mode = "following";
  }

  /** Stop leading: the server will come no closer. */
  settle() {
    if (this.mode === "leading") this.mode = "settling";
  }

  /**
   * @param {Intent} intent
   * @param {number} seconds
   * @param {Pose} shown The pose of the frame on show.
   */
  advance(intent, seconds, shown) {
    this.#setMotion(intent);
    if (this.moving || intent.look.some(Boolean)) {
      this.mode = "leading";
      this.#move(intent.look, seconds);
    } else if (this.mode === "following") {
      this.view = shown;
    } else if (this.mode === "settling") {
      if (!coincide(this.view, this.committed)) {
        this.view = mix(this.view, this.committed, 1 - Math.exp(-seconds / EASE_S));
      } else if (shown === this.committed) this.reset(shown);
    }
  }

  /**
   * Where the picture is drawn from. Long live steps play seconds behind the view, which is further
   * than a frame can be re-projected.
   * @param {Pose} shown The pose of the frame on show.
   */
  eye(shown) {
    const { view } = this;
    if (!this.#pace.cruises || view === shown) return view;
    const eye = mix(view, shown, Math.max(0, 1 - MAX_LEAD_M / distance(view, shown)));
    eye.yaw = shown.yaw + clamp(wrap(view.yaw - shown.yaw), MAX_LEAD_DEG);
    eye.pitch = shown.pitch + clamp(view.pitch - shown.pitch, MAX_LEAD_DEG);
    return coincide(eye, view) ? view : eye;
  }

  /** @param {Intent} intent */
  #setMotion({ forward, right, up, yaw, pitch, run }) {
    const factor = run ? RUN_FACTOR : 1;
    const speed = Math.min(WALK_MPS * factor, this.#pace.speed);
    const scale = speed / Math.max(1, Math.hypot(forward, right, up));
    const [sin, cos] = [Math.sin(this.view.yaw * RADIANS), Math.cos(this.view.yaw * RADIANS)];
    const stride = [right * cos + forward * sin, -up, forward * cos - right * sin];
    this.velocity = slide(this.walls, this.view, stride).map((part) => part * scale);
    this.turn = [yaw, pitch].map((part) => part * Math.min(TURN_DPS * factor, this.#pace.turn));
  }

  /**
   * @param {number[]} look
   * @param {number} seconds
   */
  #move(look, seconds) {
    const { view, committed } = this;
    const { speed, turn, stepSeconds, cruises } = this.#pace;
    const [leadM, leadDeg] = cruises ? [Infinity, Infinity] : [MAX_LEAD_M, MAX_LEAD_DEG];
    const [x, y, z] = this.velocity.map((part) => part * seconds);
    const [yaw, pitch] = this.turn.map((part, axis) => part * seconds + look[axis]);

    // The leash only holds back: it never pulls, even when the committed pose has moved away.
    const free = { ...view, x: view.x + x, y: view.y + y, z: view.z + z };
    const reach = Math.max(Math.min(speed * stepSeconds, leadM), distance(view, committed));
    // A view that has run ahead of a blocked world is drawn back to it.
    const back = this.blocked ? 1 - Math.exp(-seconds / BLOCKED_EASE_S) : 0;
    const next = mix(free, committed, Math.max(back, 1 - reach / distance(free, committed)));
    const reachDeg = Math.min(turn * stepSeconds, leadDeg);
    const turned = (/** @type {"yaw" | "pitch"} */ angle, /** @type {number} */ by) => {
      const lead = wrap(view[angle] - committed[angle]);
      return committed[angle] + clamp(lead + by, Math.max(reachDeg, Math.abs(lead)));
    };
    next.yaw = turned("yaw", yaw);
    next.pitch = clamp(turned("pitch", pitch), Math.max(MAX_PITCH_DEG, Math.abs(view.pitch)));
    this.view = next;
  }
}
