// Plays steps through Media Source Extensions, and says which frame is on show.

/** @import { Pose } from "./pose.js" */
/** @import { Bytes, Footage } from "./stream.js" */

/** @typedef {{pose: Pose, control: number | null}} Frame */

const SKIP_BACKLOG_S = 0.75;
/** A step is sent up to a third of its length early, so that a late one leaves no gap. */
const CUSHION_STEPS = 0.5;
const KEEP_PLAYED_S = 4;

/** @type {typeof MediaSource} iPhones have only the managed kind. */
const Source = globalThis.MediaSource ?? Reflect.get(globalThis, "ManagedMediaSource");

export const CAN_PLAY =
  Source?.isTypeSupported('video/mp4; codecs="avc1.64001f"') &&
  "requestVideoFrameCallback" in HTMLVideoElement.prototype;

/** One unbroken run of steps. After an undo, close it and make another. */
export class Player {
  #video;
  #fps;
  #onFrame;
  #source = new Source();
  /** @type {SourceBuffer | undefined} */
  #buffer;
  /** @type {Footage[]} */
  #waiting = [];
  /** @type {Frame[]} Received and not yet shown. */
  #coming = [];
  #shown = 0;
  #appended = 0;
  #newestStepStart = 0;
  #callback = 0;
  #closing = new AbortController();

  /**
   * @param {HTMLVideoElement} video
   * @param {number} fps
   * @param {(frame: Frame) => void} onFrame
   */
  constructor(video, fps, onFrame) {
    this.#video = video;
    this.#fps = fps;
    this.#onFrame = onFrame;
    const { signal } = this.#closing;
    this.#source.addEventListener("sourceopen", () => this.#feed(), { signal });
    video.src = URL.createObjectURL(this.#source);
    this.#watch();
  }

  /** Seconds of video that are here and not yet shown. */
  get backlog() {
    return this.#coming.length / this.#fps;
  }

  /** @param {Footage} footage */
  add(footage) {
    this.#waiting.push(footage);
    this.#coming.push(...footage.poses.map((pose) => ({ pose, control: footage.control })));
    this.#feed();
  }

  close() {
    this.#closing.abort();
    this.#video.cancelVideoFrameCallback(this.#callback);
    URL.revokeObjectURL(this.#video.src);
    this.#video.removeAttribute("src");
    this.#video.load();
  }

  #feed() {
    if (this.#source.readyState !== "open" || this.#buffer?.updating) return;
    if (!this.#buffer) {
      if (this.#waiting.length) this.#open(this.#waiting[0].init);
      return;
    }
    const played = this.#video.currentTime;
    const { buffered } = this.#buffer;
    if (buffered.length && played - buffered.start(0) > 2 * KEEP_PLAYED_S) {
      return this.#buffer.remove(0, played - KEEP_PLAYED_S);
    }
    const footage = this.#waiting.shift();
    if (!footage) return this.#keepUp();
    this.#newestStepStart = this.#appended;
    this.#appended += footage.poses.length;
    this.#buffer.appendBuffer(footage.fragment);
  }

  /** @param {Bytes} init */
  #open(init) {
    this.#buffer = this.#source.addSourceBuffer(`video/mp4; codecs="${codecOf(init)}"`);
    this.#buffer.mode = "sequence";
    this.#buffer.addEventListener("updateend", () => this.#feed(), this.#closing);
    this.#buffer.appendBuffer(init);
  }

  /** Left alone, the video would trail for ever by the length of its longest hiccup. */
  #keepUp() {
    const video = this.#video;
    const start = this.#newestStepStart / this.#fps;
    const stepSeconds = this.#appended / this.#fps - start;
    const behind = start - video.currentTime - CUSHION_STEPS * stepSeconds;
    if (behind > SKIP_BACKLOG_S) video.currentTime = start;
    const hurry = behind > 0 && behind <= SKIP_BACKLOG_S;
    // That makes up half of the lag before the next step is due.
    video.playbackRate = hurry ? 1 + behind / (2 * stepSeconds) : 1;
    // Closing the player interrupts the request, which is no fault.
    if (video.paused) video.play().catch(() => {});
  }

  #watch() {
    this.#callback = this.#video.requestVideoFrameCallback((_, { mediaTime }) => {
      this.#watch();
      const passed = this.#coming.splice(0, Math.round(mediaTime * this.#fps) + 1 - this.#shown);
      this.#shown += passed.length;
      const frame = passed.at(-1);
      if (frame) this.#onFrame(frame);
    });
  }
}

/**
 * The profile, constraints and level follow the version byte of the avcC box.
 * @param {Bytes} init
 */
function codecOf(init) {
  const box = String.fromCharCode(...init).indexOf("avcC");
  const bytes = [...init.subarray(box + 5, box + 8)];
  return `avc1.${bytes.map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}
