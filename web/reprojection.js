// Draws the newest frame as it would look from the walker's own pose, as VR headsets do.
//
// A coarse grid covers the screen. Each of its corners follows its ray to the surface in the depth
// map and looks that point up in the frame. So the screen is always covered, each pixel is drawn
// once, and a view at the frame's own pose is that frame exactly.

import { between, ORIGIN } from "./pose.js";

/** @import { Pose } from "./pose.js" */
/** @import { DepthMap } from "./stream.js" */

const COLUMNS = 52; // without a GPU, triangles cost more than pixels

// Points are (ray, nearness): nearness is 1 / depth, in which planes are linear and the sky is 0.
const VERTEX = `#version 300 es
uniform vec4 lens;
uniform mat4 depthFromView, frameFromView;
uniform highp sampler2D nearnessMap;
in vec2 corner;
out vec3 inFrame;

const int STRIDES = 10, HALVINGS = 5;
const float NEAREST = 2.5;

vec3 project(vec3 point) {
  return vec3(point.xy * lens.xy + point.z * lens.zw, point.z);
}

bool behindSurface(vec3 ray, float nearness) {
  vec3 seen = project((depthFromView * vec4(ray, nearness)).xyz);
  return seen.z * textureLod(nearnessMap, seen.xy / max(seen.z, 1e-3), 0.0).r > nearness;
}

void main() {
  vec3 ray = vec3((corner - lens.zw) / lens.xy, 1.0);
  float front = NEAREST, back = 0.0;
  for (int stride = STRIDES - 1; stride > 0; stride--) {
    float nearness = NEAREST * float(stride * stride) / float(STRIDES * STRIDES);
    if (behindSurface(ray, nearness)) {
      back = nearness;
      break;
    }
    front = nearness;
  }
  for (int halving = 0; halving < HALVINGS; halving++) {
    float middle = (front + back) / 2.0;
    if (behindSurface(ray, middle)) back = middle;
    else front = middle;
  }
  inFrame = project((frameFromView * vec4(ray, (front + back) / 2.0)).xyz);
  gl_Position = vec4(corner.x * 2.0 - 1.0, 1.0 - corner.y * 2.0, 0.0, 1.0);
}`;

// Past the frame's edge its mirror image stands in, dimmed so that it is not taken for the world.
const FRAGMENT = `#version 300 es
precision highp float;
uniform sampler2D frame;
in vec3 inFrame;
out vec4 colour;

void main() {
  vec2 at = inFrame.xy / max(inFrame.z, 1e-3);
  vec2 past = abs(at - 0.5) - 0.5;
  float light = clamp(1.0 - 2.0 * max(past.x, past.y), 0.5, 1.0);
  colour = vec4(textureLod(frame, at, 0.0).rgb * light, 1.0);
}`;

const FRAME_UNIT = 0;
const DEPTH_UNIT = 1;

export class Reprojection {
  #gl;
  #program;
  #indexCount = 0;
  #framePose = ORIGIN;
  #depthPose = ORIGIN;
  /** @type {Pose | null} */
  #drawn = null;

  /**
   * Null where there is no WebGL.
   * @param {HTMLCanvasElement} canvas
   */
  static on(canvas) {
    const gl = canvas.getContext("webgl2", { alpha: false, antialias: false, depth: false });
    return gl && new Reprojection(gl);
  }

  /** @param {WebGL2RenderingContext} gl */
  constructor(gl) {
    this.#gl = gl;
    this.#program = link(gl);
    gl.useProgram(this.#program);
    gl.uniform1i(this.#uniform("nearnessMap"), DEPTH_UNIT);
    bindTexture(gl, FRAME_UNIT, gl.MIRRORED_REPEAT);
    bindTexture(gl, DEPTH_UNIT, gl.CLAMP_TO_EDGE);
    gl.bindBuffer(gl.ARRAY_BUFFER, gl.createBuffer());
    gl.bindBuffer(gl.ELEMENT_ARRAY_BUFFER, gl.createBuffer());
    gl.enableVertexAttribArray(0);
    gl.vertexAttribPointer(0, 2, gl.FLOAT, false, 0, 0);
  }

  /** @param {{width: number, height: number, intrinsics: number[]}} camera */
  setCamera({ width, height, intrinsics: [fx, fy, cx, cy] }) {
    const gl = this.#gl;
    // Setting a size blanks the canvas, even when it is the same.
    if (gl.canvas.width !== width || gl.canvas.height !== height) {
      Object.assign(gl.canvas, { width, height });
    }
    gl.viewport(0, 0, width, height);
    gl.uniform4f(this.#uniform("lens"), fx / width, fy / height, cx / width, cy / height);
    const { corners, indices } = grid(COLUMNS, Math.ceil((COLUMNS * height) / width));
    gl.bufferData(gl.ARRAY_BUFFER, corners, gl.STATIC_DRAW);
    gl.bufferData(gl.ELEMENT_ARRAY_BUFFER, indices, gl.STATIC_DRAW);
    this.#indexCount = indices.length;
  }

  /**
   * @param {TexImageSource} picture
   * @param {Pose} pose
   */
  setFrame(picture, pose) {
    const gl = this.#gl;
    gl.activeTexture(gl.TEXTURE0 + FRAME_UNIT);
    gl.texImage2D(gl.TEXTURE_2D, 0, gl.RGBA, gl.RGBA, gl.UNSIGNED_BYTE, picture);
    this.#framePose = pose;
    this.#drawn = null;
  }

  /**
   * @param {DepthMap} depth
   * @param {Pose} pose
   */
  setDepth({ width, height, nearness }, pose) {
    const gl = this.#gl;
    gl.activeTexture(gl.TEXTURE0 + DEPTH_UNIT);
    gl.texImage2D(gl.TEXTURE_2D, 0, gl.R16F, width, height, 0, gl.RED, gl.FLOAT, nearness);
    this.#depthPose = pose;
  }

  /**
   * Draw from `view`, unless that is on screen already. Says whether it drew.
   * @param {Pose} view
   */
  draw(view) {
    if (view === this.#drawn) return false;
    const gl = this.#gl;
    const poses = { frameFromView: this.#framePose, depthFromView: this.#depthPose };
    for (const [name, pose] of Object.entries(poses)) {
      gl.uniformMatrix4fv(this.#uniform(name), false, between(pose, view).toFloat32Array());
    }
    gl.drawElements(gl.TRIANGLES, this.#indexCount, gl.UNSIGNED_SHORT, 0);
    this.#drawn = view;
    return true;
  }

  /** @param {string} name */
  #uniform(name) {
    return this.#gl.getUniformLocation(this.#program, name);
  }
}

/** @param {WebGL2RenderingContext} gl */
function link(gl) {
  const program = gl.createProgram();
  for (const [kind, source] of /** @type {const} */ ([
    [gl.VERTEX_SHADER, VERTEX],
    [gl.FRAGMENT_SHADER, FRAGMENT],
  ])) {
    const shader = /** @type {WebGLShader} */ (gl.createShader(kind));
    gl.shaderSource(shader, source);
    gl.compileShader(shader);
    gl.attachShader(program, shader);
  }
  gl.bindAttribLocation(program, 0, "corner");
  gl.linkProgram(program);
  return program;
}

/**
 * @param {WebGL2RenderingContext} gl
 * @param {number} unit
 * @param {number} wrap
 */
function bindTexture(gl, unit, wrap) {
  gl.activeTexture(gl.TEXTURE0 + unit);
  gl.bindTexture(gl.TEXTURE_2D, gl.createTexture());
  gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MIN_FILTER, gl.LINEAR);
  gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_WRAP_S, wrap);
  gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_WRAP_T, wrap);
}

/**
 * Triangles over the unit square.
 * @param {number} columns
 * @param {number} rows
 */
function grid(columns, rows) {
  const corners = [];
  const indices = [];
  for (let row = 0; row <= rows; row++) {
    for (let column = 0; column <= columns; column++) {
      corners.push(column / columns, row / rows);
      const here = row * (columns + 1) + column;
      const below = here + columns + 1;
      if (row < rows && column < columns) {
        indices.push(here, here + 1, below, below, here + 1, below + 1);
      }
    }
  }
  return { corners: new Float32Array(corners), indices: new Uint16Array(indices) };
}
