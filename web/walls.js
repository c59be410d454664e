// Collision, foreseen. The server has the last word, but a view that ran into a wall and was then
// called back would lurch, so the walker turns a little sooner at what the newest depth shows.

import { RADIANS, toMatrix } from "./pose.js";

/** @import { Session } from "./api.js" */
/** @import { Pose } from "./pose.js" */
/** @import { Head } from "./stream.js" */

const CLEARANCE_M = 0.6;
const AHEAD_M = 0.15;
const DEFLECTIONS_DEG = [0, 15, -15, 30, -30, 45, -45, 60, -60];
const NEARBY_M = 4;
const SAMPLE_STRIDE = 3;

/**
 * The nearby surface, as points in the world.
 * @param {Session} camera
 * @param {Head} head
 */
export function wallsOf({ width, height, intrinsics: [fx, fy, cx, cy] }, { depth, pose }) {
  const toWorld = toMatrix(pose);
  const points = [];
  for (let row = 0; row < depth.height; row += SAMPLE_STRIDE) {
    for (let column = 0; column < depth.width; column += SAMPLE_STRIDE) {
      const z = 1 / depth.nearness[row * depth.width + column];
      const x = ((((column + 0.5) / depth.width) * width - cx) / fx) * z;
      const y = ((((row + 0.5) / depth.height) * height - cy) / fy) * z;
      if (z < NEARBY_M) points.push(toWorld.transformPoint({ x, y, z }));
    }
  }
  return points;
}

/**
 * What is left of a stride once it runs along the walls. Head-on, that is nothing.
 * @param {DOMPoint[]} walls
 * @param {Pose} from
 * @param {number[]} stride
 */
export function slide(walls, from, [x, y, z]) {
  const turned = DEFLECTIONS_DEG.map((degrees) => {
    const [sin, cos] = [Math.sin(degrees * RADIANS), Math.cos(degrees * RADIANS)];
    return [(x * cos + z * sin) * cos, y, (z * cos - x * sin) * cos];
  });
  return turned.find((stride) => !blocks(walls, from, stride)) ?? [0, 0, 0];
}

/**
 * @param {DOMPoint[]} walls
 * @param {Pose} from
 * @param {number[]} direction
 */
function blocks(walls, from, [dx, dy, dz]) {
  const ahead = AHEAD_M * Math.hypot(dx, dy, dz);
  return walls.some((wall) => {
    const [x, y, z] = [wall.x - from.x, wall.y - from.y, wall.z - from.z];
    return x * dx + y * dy + z * dz > ahead && Math.hypot(x, y, z) < CLEARANCE_M;
  });
}
