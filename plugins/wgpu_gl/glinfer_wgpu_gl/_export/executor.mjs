// Replays compute Programs on WebGPU.

import { Value } from "glinfer/values.mjs";
import { Pictures } from "./pictures.mjs";
import { Pool, spansOf } from "./pool.mjs";

const UNIFORM_ALIGNMENT = 256;
// A shader's uniforms begin with a zero, and the number of the dispatch's first workgroup.
const COMMON_UNIFORMS = 2;
const MOST_GROUPS = 65535;
const POLLING_MS = 8;
// It shadows the built-in function, which on Direct3D always rounds towards zero.
const NATIVE_HALVES = "enable f16; fn pack2x16float(x: vec2f) -> u32 { return bitcast<u32>(vec2h(x)); } ";

class Executor {
  errors = [];

  constructor(device, variant, shaders) {
    Object.assign(this, { device, variant, shaders, pieceBytes: variant.needs.pieceBytes });
    const { STORAGE, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
    this.storage = new Pool(device, STORAGE | COPY_SRC | COPY_DST, this.pieceBytes);
    this.staging = new Pool(device, MAP_READ | COPY_DST, this.pieceBytes);
    device.lost.then(({ message }) => (this.failure = `the WebGPU device was lost (${message})`));
  }

  checkAlive() {
    if (this.failure) throw new Error(`${this.failure}: load the model again`);
  }

  /** WebGPU skips a command that fails, and goes on. So its errors are collected, and end the model at a `read`. */
  watched(work) {
    const filters = ["validation", "out-of-memory", "internal"];
    filters.forEach((filter) => this.device.pushErrorScope(filter));
    try {
      return work();
    } finally {
      this.errors.push(...filters.map(() => this.device.popErrorScope().catch((error) => error)));
    }
  }

  async prepare(weights) {
    const placed = new Map();
    const place = (span) => {
      if (!placed.has(`${span}`)) {
        const { usage } = this.storage;
        const pieces = spansOf(span[1], this.pieceBytes).map(([, size]) => this.device.createBuffer({ size, usage }));
        weights.want(span, (bytes, offset) => this.watched(() => this.write(pieces, bytes, offset)));
        placed.set(`${span}`, { pieces });
      }
      return placed.get(`${span}`);
    };
    const pipelines = new Map();
    const compile = ({ code, writable }, label) => {
      if (!pipelines.has(code)) pipelines.set(code, this.compile(this.shaders[code], writable, label));
      return pipelines.get(code);
    };
    const load = async (program) => {
      const homes = program.tensors.map((home) => (typeof home === "number" ? home : place(home)));
      const written = new Set();
      const dispatches = program.dispatches.map(async (dispatch) => {
        const shader = program.shaders[dispatch.shader];
        dispatch.bindings.forEach(([tensor], n) => shader.writable[n] && written.add(tensor));
        return { ...dispatch, ...(await compile(shader, dispatch.label)), buffers: [] };
      });
      const words = program.dispatches.reduce((most, { uniforms }) => Math.max(most, uniforms.length), 0);
      const blockBytes = Math.ceil((4 * (COMMON_UNIFORMS + words)) / UNIFORM_ALIGNMENT) * UNIFORM_ALIGNMENT;
      return { ...program, homes, written, blockBytes, dispatches: await Promise.all(dispatches) };
    };
    this.programs = await Promise.all(this.watched(() => this.variant.programs.map(load)));
  }

  async compile(code, writable, label) {
    const { device } = this;
    const storage = writable.map((isWritten) => ({ type: isWritten ? "storage" : "read-only-storage" }));
    const entries = [{ type: "uniform", hasDynamicOffset: true }, ...storage].map((buffer, binding) => {
      return { binding, visibility: GPUShaderStage.COMPUTE, buffer };
    });
    const groupLayout = device.createBindGroupLayout({ entries });
    const layout = device.createPipelineLayout({ bindGroupLayouts: [groupLayout] });
    const isNative = device.features.has("shader-f16") && code.includes("(pack2x16float(");
    const module = device.createShaderModule({ code: isNative ? NATIVE_HALVES + code : code });
    try {
      return { groupLayout, pipeline: await device.createComputePipelineAsync({ layout, compute: { module } }) };
    } catch (cause) {
      const fault = (await module.getCompilationInfo()).messages.find(({ type }) => type === "error") ?? cause;
      throw new Error(`the shader of ${label} does not compile: ${fault.message}`, { cause });
    }
  }

  write(pieces, bytes, offset) {
    for (let done = 0; done < bytes.length; ) {
      const start = (offset + done) % this.pieceBytes;
      const length = Math.min(bytes.length - done, this.pieceBytes - start);
      this.device.queue.writeBuffer(pieces[Math.floor((offset + done) / this.pieceBytes)], start, bytes, done, length);
      done += length;
    }
  }

  memoryOf(value) {
    return (value.memory ??= this.uploaded(value.toWords()));
  }

  uploaded({ buffer, byteOffset, byteLength }) {
    const memory = this.storage.memory(byteLength);
    this.write(memory.pieces, new Uint8Array(buffer, byteOffset, byteLength), 0);
    return memory;
  }

  captureArray(array) {
    return this.watched(() => this.uploaded(array));
  }

  run(number, at, inputs) {
    return this.watched(() => this.replay(this.programs[number], at, inputs));
  }

  /** Inputs and outputs are bound where they lie. The other tensors borrow scratch memory for this call. */
  replay(program, at, inputs) {
    const { device } = this;
    if (program.key !== at.key) this.layOut(program, at);
    const placed = new Map(program.inputs.map((tensor, n) => [tensor, this.memoryOf(inputs[n])]));
    const outputs = program.outputs.map(({ tensor, type, dims }) => {
      const value = new Value(type, dims.map(at));
      value.memory = this.storage.memory(value.deviceBytes);
      if (program.written.has(tensor) && !placed.has(tensor)) placed.set(tensor, value.memory);
      return value;
    });
    const scratch = [];
    const memoryAt = (tensor) => {
      const home = placed.get(tensor) ?? program.homes[tensor];
      return typeof home === "number" ? (scratch[home] ??= this.storage.memory(at(program.scratch[home]))) : home;
    };
    // A tensor that is small in this run lacks its later pieces, which are bound but not touched.
    const bufferAt = ([tensor, piece]) => (memoryAt(tensor).pieces[piece] ??= this.storage.take(0));
    for (const parts of program.submissions) {
      const encoder = device.createCommandEncoder();
      const pass = encoder.beginComputePass();
      for (const { dispatch, offset, x, y } of parts) {
        pass.setPipeline(dispatch.pipeline);
        pass.setBindGroup(0, this.bind(program, dispatch, dispatch.bindings.map(bufferAt)), [offset]);
        pass.dispatchWorkgroups(x, y);
      }
      pass.end();
      device.queue.submit([encoder.finish()]);
    }
    const copies = outputs.map((value, n) => [memoryAt(program.outputs[n].tensor), value.memory, value.deviceBytes]);
    this.copy(copies.filter(([from, to]) => from !== to));
    scratch.forEach((memory) => memory.free());
    return outputs;
  }

  /** Splits the dispatches to fit a grid and a watchdog's patience, and writes each part's uniforms. */
  layOut(program, at) {
    const budget = this.variant.needs.submissionFlops;
    const submissions = [[]];
    const blocks = [];
    let pending = 0;
    for (const dispatch of program.dispatches) {
      const [groups, flops] = [at(dispatch.groups), at(dispatch.flops)];
      const span = Math.ceil(groups / (Math.floor(flops / budget) + 1));
      for (let first = 0; first < groups; first += span) {
        const [share, count] = [(flops * span) / groups, Math.min(span, groups - first)];
        if (pending && pending + share > budget) {
          submissions.push([]);
          pending = 0;
        }
        pending += share;
        const y = Math.ceil(count / MOST_GROUPS);
        submissions.at(-1).push({ dispatch, offset: blocks.length * program.blockBytes, x: Math.ceil(count / y), y });
        blocks.push([0, first, ...dispatch.uniforms.map(at)]);
      }
    }
    const table = new Int32Array((blocks.length * program.blockBytes) / 4);
    blocks.forEach((block, n) => table.set(block, (n * program.blockBytes) / 4));
    if (!(program.uniforms?.size >= table.byteLength)) {
      const usage = GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST;
      program.uniforms?.destroy();
      program.uniforms = this.device.createBuffer({ size: table.byteLength, usage });
    }
    this.device.queue.writeBuffer(program.uniforms, 0, table);
    Object.assign(program, { submissions, key: at.key });
  }

  /** A dispatch keeps its bind group for as long as it gets the same buffers. */
  bind({ uniforms, blockBytes }, dispatch, storage) {
    const buffers = [uniforms, ...storage];
    if (buffers.some((buffer, n) => buffer !== dispatch.buffers[n])) {
      const entries = buffers.map((buffer, binding) => ({ binding, resource: { buffer } }));
      entries[0].resource.size = blockBytes;
      dispatch.group = this.device.createBindGroup({ layout: dispatch.groupLayout, entries });
      dispatch.buffers = buffers;
    }
    return dispatch.group;
  }

  copy(copies) {
    if (!copies.length) return;
    const encoder = this.device.createCommandEncoder();
    for (const [from, to, bytes] of copies) {
      spansOf(bytes, this.pieceBytes).forEach(([, length], n) => {
        encoder.copyBufferToBuffer(from.pieces[n], 0, to.pieces[n], 0, length);
      });
    }
    this.device.queue.submit([encoder.finish()]);
  }

  async read(values) {
    const staged = this.watched(() => {
      const copies = values.map(({ memory, deviceBytes }) => [memory, this.staging.memory(deviceBytes), deviceBytes]);
      this.copy(copies);
      return copies.map(([, memory]) => memory);
    });
    const buffers = staged.flatMap((memory) => memory.pieces);
    const waits = buffers.map((buffer) => buffer.mapAsync(GPUMapMode.READ));
    if (!waits.length) waits.push(this.device.queue.onSubmittedWorkDone());
    const failures = waits.map((wait) => wait.then(() => null, (error) => error));
    const outcomes = Promise.all([...this.errors.splice(0), ...failures]);
    await this.poll();
    // Touching new pages takes longer than filling them, so that is done while the device works.
    const arrays = values.map((value) => new Uint8Array(value.deviceBytes).fill(0));
    await this.pollUntil(outcomes);
    const errors = (await outcomes).filter(Boolean);
    if (errors.length) {
      await new Promise((resume) => setTimeout(resume)); // the news of a loss may come just after its effects
      const isFull = errors.some((error) => error instanceof GPUOutOfMemoryError);
      this.failure ??= isFull ? "the GPU is out of memory" : `WebGPU failed (${errors[0].message})`;
    }
    this.checkAlive();
    values.forEach((value, n) => {
      const bytes = arrays[n];
      spansOf(bytes.length, this.pieceBytes).forEach(([start, length], piece) => {
        bytes.set(new Uint8Array(staged[n].pieces[piece].getMappedRange(0, length)), start);
        staged[n].pieces[piece].unmap();
      });
      staged[n].free();
      value.fromWords(bytes.buffer);
    });
  }

  /** Chromium looks for finished work when a command comes, and otherwise only on a timer of milliseconds. */
  poll() {
    this.device.pushErrorScope("validation");
    return this.device.popErrorScope().catch(() => {});
  }

  async pollUntil(promise) {
    let end = performance.now() + POLLING_MS;
    promise.then(() => (end = 0));
    while (performance.now() < end) await Promise.race([promise, this.poll()]);
  }

  capture(picture) {
    const { width, height, channels } = picture.layout;
    return this.watched(() => {
      const memory = this.storage.memory(4 * width * height * channels);
      try {
        (this.pictures ??= new Pictures(this.device)).sample(picture, memory);
      } catch (error) {
        memory.free();
        throw error;
      }
      return memory;
    });
  }

  render(value, layout) {
    return this.watched(() => (this.pictures ??= new Pictures(this.device)).render(this.memoryOf(value), layout));
  }

  trim() {
    this.storage.trim();
    this.staging.trim();
  }

  close() {
    this.device.destroy();
  }
}

export default async function open({ variants, shaders }) {
  const adapter = await globalThis.navigator?.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) {
    throw new Error(`this browser gives no WebGPU adapter${globalThis.isSecureContext ? "" : " without HTTPS"}`);
  }
  const lacking = ({ needs }) => Object.entries(needs.limits).filter(([name, least]) => adapter.limits[name] < least);
  const fitting = variants.filter((variant) => !lacking(variant).length);
  const variant = fitting.find(({ needs }) => !needs.slowOn.includes(adapter.info?.vendor)) ?? fitting[0];
  if (!variant) {
    const listed = lacking(variants.at(-1)).map(([name, least]) => `${name} of ${least}`);
    throw new Error(`this WebGPU adapter is too small for the model, which needs ${listed.join(" and ")}`);
  }
  const requiredFeatures = ["shader-f16"].filter((name) => adapter.features.has(name));
  const device = await adapter.requestDevice({ requiredLimits: variant.needs.limits, requiredFeatures });
  return new Executor(device, variant, shaders);
}
