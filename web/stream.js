// A session's WebSocket, as docs/stream.md describes it. It reconnects until it is refused.

import { Problem } from "./api.js";
import { fromRows } from "./pose.js";

/** @import { Model, Progress, Session } from "./api.js" */
/** @import { Pose } from "./pose.js" */

/** @typedef {Uint8Array<ArrayBuffer>} Bytes */
/** @typedef {{width: number, height: number, nearness: Float32Array}} DepthMap In 1 / metres. */
/** @typedef {{points: Float32Array, colours: Bytes}} Cloud */
/** @typedef {{role: "owner" | "spectator", session: Session, model: Model | null}} Hello */
/**
 * @typedef {object} Status
 * @property {string} state
 * @property {number | null} [place]
 * @property {Progress | null} [progress]
 * @property {string | null} [detail]
 */
/** @typedef {{id: string, step: number, prompt: string, pose: Pose, depth: DepthMap}} Head */

/**
 * @typedef {object} Footage
 * @property {Pose[]} poses
 * @property {Bytes} init
 * @property {Bytes} fragment
 * @property {boolean} blocked
 * @property {number} seconds How long the model took to make it.
 * @property {number | null} control Null unless the step answers a control from this page.
 */

/**
 * @typedef {object} Listener
 * @property {(hello: Hello) => void} hello
 * @property {(head: Head, picture: Blob) => void} reset
 * @property {(head: Head, footage: Footage) => void} step
 * @property {(control: number, blocked: boolean) => void} settled
 * @property {(cloud: Cloud, path?: Float32Array) => void} map
 * @property {(guide: Blob, history: Blob[]) => void} inspect
 * @property {(status: Status) => void} status
 * @property {(problem: Problem) => void} problem
 * @property {(problem: Problem) => void} refused The stream is over.
 */

const SILENCE_MS = 6000; // three missed signs of life
const RETRY_MS = [100, 300, 1000, 2000];
const DEPTH_UNIT = 6553.5;

export class Stream {
  #url;
  #protocols;
  #listener;
  /** @type {WebSocket | undefined} */
  #socket;
  #timer = 0;
  #failures = 0;
  #viewer = "";
  #epoch = 0;
  /** @type {Problem | undefined} */
  #lastProblem;

  /**
   * @param {string} session
   * @param {string | null} shareToken
   * @param {Listener} listener
   * @param {AbortSignal} signal
   */
  constructor(session, shareToken, listener, signal) {
    this.#url = `${location.origin.replace("http", "ws")}/sessions/${session}/stream`;
    this.#protocols = shareToken ? ["worldengine", `share.${shareToken}`] : [];
    this.#listener = listener;
    this.#connect();
    signal.addEventListener("abort", () => this.#hangUp());
  }

  /** @param {object} control */
  sendControl(control) {
    this.#send({ type: "control", epoch: this.#epoch, control });
  }

  /** @param {boolean} on */
  inspect(on) {
    this.#send({ type: "inspect", on });
  }

  /** @param {object} message */
  #send(message) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(message));
  }

  #connect() {
    const socket = new WebSocket(this.#url, this.#protocols);
    socket.binaryType = "arraybuffer";
    socket.onmessage = ({ data }) => {
      this.#after(SILENCE_MS, () => this.#retry());
      if (typeof data === "string") this.#onText(JSON.parse(data));
      else this.#onBinary(data);
    };
    socket.onclose = ({ code }) => {
      const refused = code >= 4400 && code < 4500;
      if (!refused || !this.#lastProblem) return this.#retry();
      this.#hangUp();
      this.#listener.refused(this.#lastProblem);
    };
    this.#socket = socket;
    this.#after(SILENCE_MS, () => this.#retry());
  }

  #retry() {
    this.#hangUp();
    this.#listener.status({ state: "offline" });
    this.#after(RETRY_MS[Math.min(this.#failures++, RETRY_MS.length - 1)], () => this.#connect());
  }

  #hangUp() {
    clearTimeout(this.#timer);
    if (this.#socket) Object.assign(this.#socket, { onmessage: null, onclose: null }).close();
  }

  /**
   * @param {number} milliseconds
   * @param {() => void} action
   */
  #after(milliseconds, action) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(action, milliseconds);
  }

  /** @param {any} message */
  #onText(message) {
    switch (message.type) {
      case "hello":
        this.#viewer = message.viewer;
        return this.#listener.hello(message);
      case "status":
        this.#failures = 0;
        return this.#listener.status(message);
      case "settled":
        if (message.viewer !== this.#viewer) return;
        return this.#listener.settled(message.control, message.blocked);
      case "error":
        this.#lastProblem = new Problem(message);
        return this.#listener.problem(this.#lastProblem);
    }
  }

  /** @param {ArrayBuffer} buffer */
  #onBinary(buffer) {
    const { header, parts } = unpack(buffer);
    if (header.type === "reset") {
      this.#epoch = header.epoch;
      this.#listener.reset(headOf(header, parts, fromRows(header.pose)), jpeg(parts.picture));
    } else if (header.type === "step") {
      const poses = header.poses.map(fromRows);
      const control = header.viewer === this.#viewer ? header.control : null;
      const { init, fragment } = parts;
      const footage = {
        poses,
        init,
        fragment,
        blocked: header.blocked,
        seconds: header.timings.model,
        control,
      };
      this.#listener.step(headOf(header, parts, poses.at(-1)), footage);
    } else if (header.type === "inspect") {
      const history = Object.keys(parts).filter((name) => name.startsWith("history"));
      const pictures = history.sort().map((name) => jpeg(parts[name]));
      this.#listener.inspect(jpeg(parts.guide), pictures);
    }
    if (parts.points) {
      const cloud = { points: floats(parts.points), colours: parts.colours };
      this.#listener.map(cloud, parts.path && floats(parts.path));
    }
  }
}

/** @param {ArrayBuffer} buffer */
function unpack(buffer) {
  const length = new DataView(buffer).getUint32(0, true);
  const header = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 4, length)));
  /** @type {Record<string, Bytes>} */
  const parts = {};
  for (const [name, [offset, size]] of Object.entries(header.parts)) {
    parts[name] = new Uint8Array(buffer, 4 + length + offset, size);
  }
  return { header, parts };
}

/**
 * @param {{id: string, step: number, prompt: string, depth_size: [number, number]}} header
 * @param {Record<string, Bytes>} parts
 * @param {Pose} pose
 * @returns {Head}
 */
function headOf({ id, step, prompt, depth_size: [width, height] }, { depth }, pose) {
  const values = new Uint16Array(depth.buffer, depth.byteOffset, width * height);
  const nearness = new Float32Array(values).map((value) => value / DEPTH_UNIT);
  return { id, step, prompt, pose, depth: { width, height, nearness } };
}

/** @param {Bytes} bytes */
function floats(bytes) {
  return new Float32Array(bytes.buffer, bytes.byteOffset, bytes.length / 4);
}

/** @param {Bytes} bytes */
function jpeg(bytes) {
  return new Blob([bytes], { type: "image/jpeg" });
}
