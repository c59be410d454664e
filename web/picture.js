// What is on screen: the video re-projected to the view, or without WebGL the video itself.

import { find } from "./dom.js";
import { Player } from "./player.js";
import { ORIGIN } from "./pose.js";
import { Reprojection } from "./reprojection.js";

/** @import { Session } from "./api.js" */
/** @import { Frame } from "./player.js" */
/** @import { Pose } from "./pose.js" */
/** @import { Footage, Head } from "./stream.js" */

/** One for the page's life: browsers allow only a few WebGL contexts. */
export class Picture {
  element = find("#picture", HTMLElement);
  /** The pose of the frame on show. */
  shown = ORIGIN;
  #video = find("video", HTMLVideoElement, this.element);
  #canvas = find("canvas", HTMLCanvasElement, this.element);
  #reprojection = Reprojection.on(this.#canvas);
  /** @type {Player | null} */
  #player = null;
  #hasFrame = false;

  /** @param {() => void} startAfresh Called when the video has broken, or WebGL is back. */
  constructor(startAfresh) {
    this.#video.addEventListener("error", startAfresh);
    this.#canvas.addEventListener("webglcontextlost", (event) => {
      event.preventDefault();
      this.#use(null);
    });
    this.#canvas.addEventListener("webglcontextrestored", () => {
      this.#use(Reprojection.on(this.#canvas));
      startAfresh();
    });
    this.#use(this.#reprojection);
  }

  get reprojecting() {
    return this.#reprojection !== null;
  }

  /** Seconds of video that are here and not yet shown. */
  get backlog() {
    return this.#player?.backlog ?? 0;
  }

  /**
   * Drop all footage and show a still.
   * @param {Session} session
   * @param {Head} head
   * @param {Blob} still
   * @param {(frame: Frame) => void} onFrame
   */
  async reset(session, head, still, onFrame) {
    this.#stop();
    const player = new Player(this.#video, session.fps, (frame) => {
      this.#show(this.#video, frame.pose);
      onFrame(frame);
    });
    this.#player = player;
    this.shown = head.pose;
    this.element.style.setProperty("--aspect", String(session.width / session.height));
    this.#video.poster = URL.createObjectURL(still);
    this.#reprojection?.setCamera(session);
    this.#reprojection?.setDepth(head.depth, head.pose);
    const bitmap = await createImageBitmap(still);
    if (this.#player === player && !this.#hasFrame) this.#show(bitmap, head.pose);
    bitmap.close();
  }

  /**
   * @param {Head} head
   * @param {Footage} footage
   */
  add(head, footage) {
    this.#player?.add(footage);
    this.#reprojection?.setDepth(head.depth, head.pose);
  }

  /**
   * Says whether anything had to be drawn.
   * @param {Pose} view
   */
  draw(view) {
    if (!this.#hasFrame) return false;
    if (this.element.hidden) this.element.hidden = false;
    return this.#reprojection?.draw(view) ?? false;
  }

  clear() {
    this.#stop();
    this.element.hidden = true;
  }

  #stop() {
    this.#player?.close();
    this.#player = null;
    this.#hasFrame = false;
    URL.revokeObjectURL(this.#video.poster);
  }

  /**
   * @param {TexImageSource} source
   * @param {Pose} pose
   */
  #show(source, pose) {
    this.#reprojection?.setFrame(source, pose);
    this.shown = pose;
    this.#hasFrame = true;
  }

  /** @param {Reprojection | null} reprojection */
  #use(reprojection) {
    this.#reprojection = reprojection;
    this.element.classList.toggle("plain", !reprojection);
  }
}
