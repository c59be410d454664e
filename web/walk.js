// One open world: joins the stream, the walker and everything that is drawn.

import { find, write } from "./dom.js";
import { Hud } from "./hud.js";
import { AT_REST, Input } from "./input.js";
import { Inspector } from "./inspector.js";
import { Minimap } from "./minimap.js";
import { report, tell } from "./notices.js";
import { Pace } from "./pace.js";
import { Pilot } from "./pilot.js";
import { Stream } from "./stream.js";
import { Toolbar } from "./toolbar.js";
import { Walker } from "./walker.js";
import { wallsOf } from "./walls.js";

/** @import { Problem, Session } from "./api.js" */
/** @import { Picture } from "./picture.js" */
/** @import { Frame } from "./player.js" */
/** @import { Cloud, Footage, Head, Hello, Listener, Status } from "./stream.js" */

const LONGEST_TICK_S = 0.1;
const GUESSED_DEPTH =
  "This server has no depth network, so depth is a guess (relief) and things may look flat.";
const DISCONNECTED = ["connecting", "offline", "unavailable"];

/** @implements {Listener} */
export class Walk {
  #hud = new Hud();
  #minimap = new Minimap();
  #inspector = new Inspector();
  #picture;
  #input;
  #stream;
  #toolbar;
  #onRefused;
  /** @type {{session: Session, pace: Pace, walker: Walker, pilot: Pilot, driving: boolean} | undefined} */
  #world;
  /** @type {number | null} */
  #answered = null;
  #tickedAt = performance.now();
  #request = 0;

  /**
   * @param {{id: string, shareToken: string | null}} address
   * @param {Picture} picture
   * @param {(problem: Problem) => void} onRefused
   * @param {AbortSignal} signal Closes the world.
   */
  constructor({ id, shareToken }, picture, onRefused, signal) {
    this.#picture = picture;
    this.#onRefused = onRefused;
    this.#input = new Input(picture.element, signal);
    this.#stream = new Stream(id, shareToken, this, signal);
    this.#toolbar = new Toolbar(id, () => this.#toggleInspector(), signal);
    find("#walk", HTMLElement).dataset.role = shareToken ? "spectator" : "owner";
    signal.addEventListener("abort", () => {
      cancelAnimationFrame(this.#request);
      picture.clear();
      this.#inspector.clear();
    });
    this.#tick();
  }

  /** @param {Hello} hello */
  hello({ role, session, model }) {
    if (!this.#world && session.depth_source === "relief") tell(GUESSED_DEPTH);
    const pace = new Pace(model);
    const walker = new Walker(pace);
    const pilot = new Pilot(walker, pace, (control) => this.#stream.sendControl(control));
    this.#world = { session, pace, walker, pilot, driving: role === "owner" };
    this.#toolbar.describe(session, model);
    write("#depth-source", session.depth_source);
    if (this.#inspector.open && role === "owner") this.#stream.inspect(true);
  }

  /**
   * @param {Head} head
   * @param {Blob} still
   */
  reset(head, still) {
    if (!this.#world) return;
    this.#world.walker.reset(head.pose);
    this.#inspector.clear();
    this.#picture.reset(this.#world.session, head, still, (frame) => this.#onFrame(frame));
    this.#onHead(head);
  }

  /**
   * @param {Head} head
   * @param {Footage} footage
   */
  step(head, footage) {
    if (!this.#world) return;
    this.#world.walker.committed = head.pose;
    this.#world.walker.blocked = footage.blocked;
    this.#world.pace.measure(footage);
    this.#picture.add(head, footage);
    this.#minimap.extend(head.pose);
    this.#onHead(head);
  }

  /**
   * @param {number} control
   * @param {boolean} blocked
   */
  settled(control, blocked) {
    if (!this.#world) return;
    this.#world.walker.blocked = blocked;
    this.#world.pilot.settled(control);
  }

  /**
   * @param {Cloud} cloud
   * @param {Float32Array} [path]
   */
  map(cloud, path) {
    this.#minimap.update(cloud, path);
  }

  /**
   * @param {Blob} guide
   * @param {Blob[]} history
   */
  inspect(guide, history) {
    this.#inspector.showSources(guide, history);
  }

  /** @param {Status} status */
  status(status) {
    const lost = ["offline", "reconnecting"].includes(status.state);
    if (lost && status.state !== this.#hud.status.state) this.#input.release();
    const detail = status.detail ?? null;
    if (this.#world?.driving && detail !== (this.#hud.status.detail ?? null)) {
      this.#toolbar.offerToContinue(detail);
    }
    this.#hud.status = status;
  }

  /** @param {Problem} problem */
  problem(problem) {
    this.#input.release();
    this.#world?.walker.settle();
    report(problem);
  }

  /** @param {Problem} problem */
  refused(problem) {
    this.#onRefused(problem);
  }

  #tick() {
    this.#request = requestAnimationFrame(() => this.#tick());
    const now = performance.now();
    const seconds = Math.min((now - this.#tickedAt) / 1000, LONGEST_TICK_S);
    this.#tickedAt = now;
    const intent = this.#input.read();
    const picture = this.#picture;
    this.#hud.tick(now, this.#world?.walker.mode === "leading" && !picture.backlog);
    if (!this.#world) return;

    const { walker, pilot, driving } = this.#world;
    const heeded = driving && !DISCONNECTED.includes(this.#hud.status.state);
    walker.advance(heeded ? intent : AT_REST, seconds, picture.shown);
    pilot.tick(now, picture.reprojecting);
    if (picture.draw(walker.eye(picture.shown))) this.#hud.count("draws");
    this.#minimap.draw(walker.view, now);
  }

  /** @param {Frame} frame */
  #onFrame({ control }) {
    this.#hud.count("frames");
    if (this.#world && control !== null && control !== this.#answered) {
      this.#hud.showLatency(this.#world.pilot.age(control));
    }
    this.#answered = control;
  }

  /** @param {Head} head */
  #onHead(head) {
    const world = this.#world;
    if (world?.session.settings.collision) world.walker.walls = wallsOf(world.session, head);
    this.#inspector.showDepth(head.depth);
    this.#toolbar.showHead(head);
  }

  #toggleInspector() {
    this.#inspector.open = !this.#inspector.open;
    this.#stream.inspect(this.#inspector.open);
    return this.#inspector.open;
  }
}
