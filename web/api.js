// The HTTP API, as docs/api.md describes it.

/** @typedef {{what: string, done: number, total: number}} Progress */

/**
 * @typedef {object} Model
 * @property {string} name
 * @property {string} summary
 * @property {string} licence
 * @property {"loading" | "ready" | "failed"} state
 * @property {Progress | null} progress
 * @property {string | null} error
 * @property {number} fps
 * @property {number[]} step_frames
 * @property {number} top_speed_mps
 * @property {number} top_turn_dps
 * @property {number | null} realtime
 * @property {boolean} uses_prompt
 * @property {boolean} memory
 */

/**
 * @typedef {object} Session
 * @property {string} id
 * @property {string} model
 * @property {number} step
 * @property {number} width
 * @property {number} height
 * @property {number} fps
 * @property {number[]} intrinsics
 * @property {string} prompt
 * @property {{collision: boolean}} settings
 * @property {string} depth_source
 * @property {string} created
 * @property {string | null} expires
 * @property {string} thumbnail_url
 */

/**
 * @typedef {object} Sample
 * @property {string} title
 * @property {string} credit
 * @property {string} image_url
 * @property {string | null} depth_url
 * @property {string | null} intrinsics
 */

/** A failure whose message is fit to show: it names the cause and the way out. */
export class Problem extends Error {
  /** @param {{status: number, code?: string, detail: string}} problem */
  constructor({ status, code, detail }) {
    super(detail);
    this.status = status;
    this.code = code;
  }
}

/**
 * @param {string} method
 * @param {string} path
 * @param {FormData | object} [body]
 * @param {Record<string, string>} [headers]
 */
export async function request(method, path, body, headers) {
  const init =
    body === undefined || body instanceof FormData
      ? { body, headers }
      : { body: JSON.stringify(body), headers: { ...headers, "Content-Type": "application/json" } };
  const response = await fetch(path, { method, ...init }).catch(() => {
    const detail = "The server does not answer. Check your connection, then try again.";
    throw new Problem({ status: 0, detail });
  });
  if (response.ok) return response;
  if (response.headers.get("Content-Type")?.includes("problem+json")) {
    throw new Problem(await response.json());
  }
  const { status } = response;
  throw new Problem({ status, detail: `The server answered ${status}. Try again in a moment.` });
}

/** @type {(...args: Parameters<typeof request>) => Promise<any>} */
export async function json(...args) {
  return (await request(...args)).json();
}

/** @param {string} path */
export async function blob(path) {
  return (await request("GET", path)).blob();
}
