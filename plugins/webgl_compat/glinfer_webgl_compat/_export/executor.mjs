// Replays fragment Programs. A subclass for each version of WebGL moves tensors in and out.

import { Context, FORMATS } from "./context.mjs";

// Texel fetches between flushes. A system resets a GPU that is kept on one batch for long.
const FETCHES_IN_A_BATCH = 2 ** 28;

/** A byte for each number of four bits. */
function widened(pairs, least) {
  const bytes = new Uint8Array(2 * pairs.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = least + ((pairs[i >> 1] >> (4 * (i & 1))) & 15);
  return bytes;
}

export class Executor extends Context {
  framebuffers = new Map();

  constructor({ name, variants, shaders, canvas }) {
    super(name, canvas);
    try {
      this.limits = this.findLimits();
      const lacking = ({ needs }) => Object.keys(needs).filter((limit) => needs[limit] > this.limits[limit]);
      Object.assign(this, { shaders, variant: variants.find((variant) => !lacking(variant).length) });
      if (!this.variant) {
        const options = lacking(variants.at(-1)).map((limit) => `--limit ${limit}=${this.limits[limit]}`);
        throw new Error(`this device is too small for the export: export again with ${options.join(" ")}`);
      }
    } catch (error) {
      this.close();
      throw error;
    }
  }

  async prepare(weights) {
    const { gl, variant } = this;
    this.textures = variant.textures.map(({ format, width, rows, span, least }) => {
      const texture = this.makeTexture(format);
      const { Channels } = FORMATS[format];
      const view = (bytes) => new Channels(bytes.buffer, bytes.byteOffset, bytes.length / Channels.BYTES_PER_ELEMENT);
      const texels = (bytes) => (least === undefined ? view(bytes) : widened(bytes, least));
      if (span) weights.want(span, (bytes) => this.resize(texture, width, rows, texels(bytes)));
      return texture;
    });
    const linked = new Map();
    for (const { vertex, draws } of variant.programs) {
      for (const { shader } of draws) {
        if (!linked.has(shader)) linked.set(shader, this.makeProgram(this.shaders[vertex], this.shaders[shader]));
      }
    }
    gl.bindBuffer(gl.ARRAY_BUFFER, this.create("Buffer"));
    gl.bufferData(gl.ARRAY_BUFFER, new Float32Array([-1, -1, 1, -1, -1, 1, 1, 1]), gl.STATIC_DRAW);
    gl.enableVertexAttribArray(0);
    gl.vertexAttribPointer(0, 2, gl.FLOAT, false, 0, 0);
    gl.enable(gl.SCISSOR_TEST);
    gl.disable(gl.DITHER);
    const done = gl.getExtension("KHR_parallel_shader_compile")?.COMPLETION_STATUS_KHR;
    await this.until(() => !done || [...linked.values()].every((program) => gl.getProgramParameter(program, done)));
    this.programs = variant.programs.map((program) => {
      return { ...program, draws: program.draws.map((draw) => this.resolve(draw, linked.get(draw.shader))) };
    });
  }

  /** A draw with its objects, and with the uniforms that differ between the draws of one program. */
  resolve(draw, program) {
    const { gl } = this;
    const locate = this.uniformsOf(program, draw.label);
    gl.useProgram(program);
    gl.uniform4f(locate("opaque"), 0, 1, Infinity, NaN);
    draw.samplers.forEach((_, n) => gl.uniform1i(locate(`texture${n}`), n));
    return {
      ...draw,
      program,
      samplers: draw.samplers.map((sampler, n) => [this.textures[sampler], locate(`scale${n}`)]),
      sizes: draw.sizes.map((size, n) => [locate(`size${n}`), size]).filter(([location]) => location),
    };
  }

  /** Binds the framebuffer of some textures, which must have their memory by now. */
  drawTo(targets) {
    const key = `${targets}`;
    if (!this.framebuffers.has(key)) {
      this.framebuffers.set(key, this.makeFramebuffer(targets.map((target) => this.textures[target])));
    }
    this.gl.bindFramebuffer(this.gl.FRAMEBUFFER, this.framebuffers.get(key));
  }

  run(number, at, inputs) {
    const { gl } = this;
    const program = this.programs[number];
    const side = this.variant.needs.max_texture_size;
    this.checkAlive();
    for (const scratch of program.scratch) {
      const { width, rows } = this.variant.textures[scratch];
      const texture = this.textures[scratch];
      const height = Math.max(at(rows), 1);
      // One that is outgrown gets room to grow again.
      const roomy = texture.height ? (height * 5) >> 2 : height;
      if (height > texture.height) this.resize(texture, width, Math.min(roomy, side));
    }
    const sized = (transfer) => {
      return { ...transfer, dims: transfer.dims.map(at), parts: transfer.parts.map(([n, rows]) => [n, at(rows)]) };
    };
    program.inputs.forEach((transfer, n) => this.upload(sized(transfer), inputs[n]));
    const flags = program.overflowFlags.map(([texture, width, rows]) => [texture, width, at(rows)]);
    for (const [texture, width, rows] of flags) {
      this.drawTo([texture]);
      gl.scissor(0, 0, width, rows);
      gl.clear(gl.COLOR_BUFFER_BIT);
    }
    gl.viewport(0, 0, side, side);
    this.fetches = 0;
    for (const draw of program.draws) this.draw(draw, at);
    for (const flag of flags) this.checkOverflow(flag, program.draws);
    return program.outputs.map((transfer) => this.download(sized(transfer)));
  }

  draw({ program, targets, samplers, sizes, box, cost }, at) {
    const { gl } = this;
    const [width, rows] = box.map(at);
    this.drawTo(targets);
    gl.useProgram(program);
    samplers.forEach(([texture, scale], n) => {
      gl.activeTexture(gl.TEXTURE0 + n);
      gl.bindTexture(gl.TEXTURE_2D, texture.object);
      if (scale) gl.uniform2f(scale, 1 / texture.width, 1 / texture.height);
    });
    for (const [location, size] of sizes) gl.uniform1i(location, at(size));
    const rowCost = width * Math.max(at(cost), 1);
    const band = 4 * Math.ceil(FETCHES_IN_A_BATCH / (4 * rowCost));
    for (let row = 0; row < rows; row += band) {
      const height = Math.min(band, rows - row);
      gl.scissor(0, row, width, height);
      gl.drawArrays(gl.TRIANGLE_STRIP, 0, 4);
      this.fetches += height * rowCost;
      if (this.fetches >= FETCHES_IN_A_BATCH) {
        gl.flush();
        this.fetches = 0;
      }
    }
  }

  trim() {}
}
