// Poses are camera-to-world, in metres, with OpenCV's axes: x right, y down, z forward.

/** @typedef {number[][]} Rows A 4×4 matrix as the server writes it. */

/**
 * A pose in the terms that a walker changes. Angles are degrees; right and up are positive.
 * @typedef {{x: number, y: number, z: number, yaw: number, pitch: number, roll: number}} Pose
 */

export const RADIANS = Math.PI / 180;

/** @type {Pose} */
export const ORIGIN = { x: 0, y: 0, z: 0, yaw: 0, pitch: 0, roll: 0 };

/**
 * @param {Rows} rows
 * @returns {Pose}
 */
export function fromRows([x, y, z]) {
  return {
    x: x[3],
    y: y[3],
    z: z[3],
    yaw: Math.atan2(x[2], z[2]) / RADIANS,
    pitch: Math.atan2(-y[2], Math.hypot(x[2], z[2])) / RADIANS,
    roll: Math.atan2(y[0], y[1]) / RADIANS,
  };
}

/** @param {Pose} pose */
export function toMatrix({ x, y, z, yaw, pitch, roll }) {
  return new DOMMatrix().translate(x, y, z).rotate(0, yaw).rotate(pitch, 0).rotate(0, 0, roll);
}

/**
 * @param {Pose} pose
 * @returns {Rows}
 */
export function toRows(pose) {
  const columns = toMatrix(pose).toFloat64Array();
  return [0, 1, 2, 3].map((row) => [0, 4, 8, 12].map((column) => columns[column + row]));
}

/**
 * The matrix that takes points from the camera at `from` to the camera at `to`.
 * @param {Pose} to
 * @param {Pose} from
 */
export function between(to, from) {
  return toMatrix(to).inverse().multiply(toMatrix(from));
}

/**
 * @param {Pose} a
 * @param {Pose} b
 */
export function distance(a, b) {
  return Math.hypot(a.x - b.x, a.y - b.y, a.z - b.z);
}

/**
 * The same angle, from -180 to 180.
 * @param {number} degrees
 */
export function wrap(degrees) {
  return degrees - 360 * Math.round(degrees / 360);
}

/**
 * The pose `share` of the way from `a` to `b`.
 * @param {Pose} a
 * @param {Pose} b
 * @param {number} share
 * @returns {Pose}
 */
export function mix(a, b, share) {
  return {
    x: a.x + (b.x - a.x) * share,
    y: a.y + (b.y - a.y) * share,
    z: a.z + (b.z - a.z) * share,
    yaw: a.yaw + wrap(b.yaw - a.yaw) * share,
    pitch: a.pitch + (b.pitch - a.pitch) * share,
    roll: a.roll + wrap(b.roll - a.roll) * share,
  };
}

/**
 * Whether no eye could tell the two apart.
 * @param {Pose} a
 * @param {Pose} b
 */
export function coincide(a, b) {
  return distance(a, b) < 1e-3 && Math.hypot(wrap(a.yaw - b.yaw), a.pitch - b.pitch) < 0.02;
}

/**
 * @param {number} value
 * @param {number} limit
 */
export function clamp(value, limit) {
  return Math.max(-limit, Math.min(limit, value));
}
