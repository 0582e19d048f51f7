// An ONNX model for WebGL, written by `glinfer export`. The runtime comes first, and the model's PLAN last.

const ARRAYS = {
  bool: Uint8Array, int8: Int8Array, uint8: Uint8Array, int16: Int16Array, uint16: Uint16Array, int32: Int32Array,
  uint32: Uint32Array, int64: BigInt64Array, uint64: BigUint64Array, float32: Float32Array, float64: Float64Array,
};
// For each format: its name and its layout in GL, the type of a channel, and the 32-bit words of a texel as it is
// written and as it is read back.
const FORMATS = {
  r32f: { sized: "R32F", layout: "RED", type: "FLOAT", Channels: Float32Array, written: 1, read: 4 },
  rgba32f: { sized: "RGBA32F", layout: "RGBA", type: "FLOAT", Channels: Float32Array, written: 4, read: 4 },
  rgba8: { sized: "RGBA8", layout: "RGBA", type: "UNSIGNED_BYTE", Channels: Uint8Array, written: 1, read: 1 },
  r32ui: { sized: "R32UI", layout: "RED_INTEGER", type: "UNSIGNED_INT", Channels: Uint32Array, written: 1, read: 4 },
  rg32ui: { sized: "RG32UI", layout: "RG_INTEGER", type: "UNSIGNED_INT", Channels: Uint32Array, written: 2, read: 4 },
};
const EXACT_IN_FLOAT = 2 ** 24;
// Texel fetches between flushes. A system resets a GPU that is kept on one batch for long.
const FETCHES_IN_A_BATCH = 2 ** 28;
const LOST = "the WebGL context was lost: load the model again";

/** Fetches the weights and compiles the shaders. */
export async function load({ weights = new URL("weights.bin", import.meta.url), canvas } = {}) {
  const buffer = await readWeights(weights);
  const gl = openContext(canvas);
  let device;
  const dispose = () => {
    device?.free();
    device = undefined;
    // A page may hold only a few contexts, and this is the one way to give one back.
    if (!canvas && !gl.isContextLost()) gl.getExtension("WEBGL_lose_context")?.loseContext();
  };
  try {
    device = new Device(gl);
    device.guard(() => device.prepare(buffer));
  } catch (error) {
    dispose();
    throw error;
  }
  return {
    format: PLAN.format,
    inputs: structuredClone(PLAN.inputs),
    outputs: structuredClone(PLAN.outputs),
    async run(feeds) {
      if (!device) throw new Error("the model was disposed");
      const values = readFeeds(feeds);
      return device.guard(() => device.run(values));
    },
    dispose,
  };
}

async function readWeights(source) {
  let buffer = source;
  if (ArrayBuffer.isView(source)) {
    buffer = source.buffer.slice(source.byteOffset, source.byteOffset + source.byteLength);
  } else if (!(source instanceof ArrayBuffer)) {
    const response = await fetch(source);
    if (!response.ok) throw new Error(`cannot fetch the weights from ${source}: status ${response.status}`);
    buffer = await response.arrayBuffer();
  }
  const bytes = new Uint8Array(buffer);
  if (bytes.length !== PLAN.weights.bytes || PLAN.weights.fingerprint.some((byte, i) => bytes[i] !== byte)) {
    throw new Error("the weights are cut short or are another export's: is an old weights.bin in a cache?");
  }
  return buffer;
}

function openContext(canvas) {
  canvas ??= globalThis.document ? document.createElement("canvas") : new OffscreenCanvas(1, 1);
  const attributes = { antialias: false, depth: false, powerPreference: "high-performance" };
  const gl = canvas.getContext(PLAN.target === "webgl1" ? "webgl" : "webgl2", attributes);
  if (!gl) throw new Error(`this browser gives no ${PLAN.target} context`);
  return gl;
}

const sizeOf = (dims) => dims.reduce((a, b) => a * b, 1);
const isBig = (type) => type.endsWith("int64");
const isFloat = (type) => type.startsWith("float");

function readFeeds(feeds) {
  const names = PLAN.inputs.map((input) => input.name);
  const given = Object.keys(feeds ?? {});
  const unknown = given.find((name) => !names.includes(name));
  const missing = names.find((name) => !given.includes(name));
  if (unknown !== undefined) throw new TypeError(`the model has no input "${unknown}", only ${JSON.stringify(names)}`);
  if (missing !== undefined) throw new TypeError(`the input "${missing}" is missing`);
  return PLAN.inputs.map((input) => readFeed(feeds[input.name], input));
}

function readFeed(feed, { name, type, dims }) {
  const data = feed?.data ?? feed;
  const Typed = ARRAYS[type];
  if (!Array.isArray(data) && !ArrayBuffer.isView(data)) {
    throw new TypeError(`the input "${name}" must be a ${Typed.name}`);
  }
  if (data.length !== sizeOf(dims) || (feed.dims && `${feed.dims}` !== `${dims}`)) {
    const found = feed.dims ? `${data.length} in [${feed.dims}]` : data.length;
    throw new RangeError(`the input "${name}" takes ${sizeOf(dims)} elements in the shape [${dims}], not ${found}`);
  }
  if (data instanceof Typed && type !== "bool") return data;
  // Such an array more likely holds raw pixels or the bits of half floats than the numbers that are meant.
  if (isFloat(type) && !Array.isArray(data) && !data.constructor.name.startsWith("Float")) {
    throw new TypeError(`the input "${name}" must be a ${Typed.name}, not a ${data.constructor.name}`);
  }
  const converted = new Typed(data.length);
  for (let i = 0; i < data.length; i++) {
    const x = data[i];
    let fits = ["number", "bigint", "boolean"].includes(typeof x) && (isFloat(type) || Number.isInteger(Number(x)));
    if (fits) converted[i] = isBig(type) ? BigInt(x) : Number(x);
    fits &&= isFloat(type) || (converted[i] == x && (type !== "bool" || x <= 1));
    if (!fits) throw new RangeError(`element ${i} of the input "${name}" is not a value of ${type}`);
  }
  return converted;
}

function checkRange(data, { label, low, high }) {
  const index = data.find((x) => x < low || x > high);
  if (index !== undefined) {
    throw new RangeError(`${label}: the index ${index} is out of range: it must lie in ${low}..${high}`);
  }
}

/** The view of a transfer's texels in which a number is an element, and the size of a texel in it. */
function elementsOf(buffer, { format, type }, words) {
  if (format === "rg32ui") return [new ARRAYS[type](buffer), words / 2];
  return [new (format === "r32ui" ? (type === "uint32" ? Uint32Array : Int32Array) : Float32Array)(buffer), words];
}

function encode(data, transfer, buffer) {
  const { name, type, format, lanes } = transfer;
  const [elements, stride] = elementsOf(buffer, transfer, FORMATS[format].written);
  if (!isFloat(type) && elements instanceof Float32Array) {
    const large = data.find((x) => x > EXACT_IN_FLOAT || x < -EXACT_IN_FLOAT);
    if (large !== undefined) throw new RangeError(`"${name}" holds ${large}, and WebGL 1 is exact only up to 2^24`);
    data = Float32Array.from(data, Number);
  }
  if (lanes === stride) elements.set(data);
  else for (let i = 0; i < data.length; i++) elements[Math.floor(i / lanes) * stride + (i % lanes)] = data[i];
}

function decode(buffer, transfer) {
  const { type, format, lanes, dims } = transfer;
  const [elements, stride] = elementsOf(buffer, transfer, FORMATS[format].read);
  const data = new ARRAYS[type](sizeOf(dims));
  if (lanes === stride && !isBig(type)) {
    data.set(elements.subarray(0, data.length));
    return data;
  }
  const convert = isBig(type) ? BigInt : Number;
  for (let i = 0; i < data.length; i++) data[i] = convert(elements[Math.floor(i / lanes) * stride + (i % lanes)]);
  return data;
}

/** Everything that lives in the context. */
class Device {
  constructor(gl) {
    this.gl = gl;
    this.modern = PLAN.target === "webgl2";
    this.owned = [];
    this.framebuffers = new Map();
    this.shaders = new Map();
    this.programs = new Map();
    // Remembered, since a context that the page restores no longer has the model's objects.
    this.onLoss = () => (this.lost = true);
    gl.canvas.addEventListener("webglcontextlost", this.onLoss);
  }

  create(kind, ...parameters) {
    const object = this.gl[`create${kind}`](...parameters);
    this.owned.push([kind, object]);
    return object;
  }

  free() {
    this.gl.canvas.removeEventListener("webglcontextlost", this.onLoss);
    if (!this.lost) for (const [kind, object] of this.owned) this.gl[`delete${kind}`](object);
  }

  /** A lost or failing context ignores calls and reads back zeros, which must never pass for a result. */
  guard(work) {
    const { gl } = this;
    const isLost = () => (this.lost ||= gl.isContextLost());
    if (isLost()) throw new Error(LOST);
    try {
      const result = work();
      const code = gl.getError();
      if (code === gl.OUT_OF_MEMORY) throw new Error("the GPU is out of memory");
      if (code !== gl.NO_ERROR || isLost()) throw new Error(`WebGL failed with the error 0x${code.toString(16)}`);
      return result;
    } catch (error) {
      throw isLost() ? new Error(LOST) : error;
    }
  }

  prepare(weights) {
    const { gl } = this;
    this.variant = this.chooseVariant();
    const { textures, plans, constants } = this.variant;
    this.textures = textures.map((texture) => this.makeTexture(texture, weights));
    this.constants = constants.map(({ type, data }) => new ARRAYS[type](weights, ...data).slice());
    // All are linked before any is asked about, so that the browser can compile them side by side.
    for (const plan of plans) for (const draw of plan.draws) this.link(plan.vertex, draw.shader);
    this.plans = plans.map((plan) => ({
      inputs: plan.inputs.map((transfer) => this.staged(transfer, "written")),
      draws: plan.draws.map((draw) => this.resolve(draw)),
      outputs: plan.outputs.map((transfer) => this.staged(transfer, "read")),
      flags: plan.flags,
    }));
    gl.bindBuffer(gl.ARRAY_BUFFER, this.create("Buffer"));
    gl.bufferData(gl.ARRAY_BUFFER, new Float32Array([-1, -1, 1, -1, -1, 1, 1, 1]), gl.STATIC_DRAW);
    gl.enableVertexAttribArray(0);
    gl.vertexAttribPointer(0, 2, gl.FLOAT, false, 0, 0);
    const side = textures.reduce((most, { width, height }) => Math.max(most, width, height), 1);
    gl.viewport(0, 0, side, side);
    gl.enable(gl.SCISSOR_TEST);
    gl.disable(gl.DITHER);
  }

  /** The first variant that the context can run, which is the fastest. */
  chooseVariant() {
    const { gl, modern } = this;
    if (gl.getShaderPrecisionFormat(gl.FRAGMENT_SHADER, gl.HIGH_FLOAT).precision < 23) {
      throw new Error("this device's fragment shaders cannot compute in float32");
    }
    const hasFloats = modern || gl.getExtension("OES_texture_float");
    gl.getExtension(modern ? "EXT_color_buffer_float" : "WEBGL_color_buffer_float");
    const several = modern ? null : gl.getExtension("WEBGL_draw_buffers");
    this.drawBuffers = modern ? (list) => gl.drawBuffers(list) : (list) => several?.drawBuffersWEBGL(list);
    const reported = modern || several ? gl.getParameter(gl.MAX_DRAW_BUFFERS ?? several.MAX_DRAW_BUFFERS_WEBGL) : 1;
    const floatTargets = hasFloats ? this.countFloatTargets(reported) : 0;
    const limits = {
      float_textures: hasFloats ? 1 : 0,
      float_targets: floatTargets,
      max_texture_size: gl.getParameter(gl.MAX_TEXTURE_SIZE),
      samplers: gl.getParameter(gl.MAX_TEXTURE_IMAGE_UNITS),
      render_targets: floatTargets || 1,
    };
    let lacking;
    for (const variant of PLAN.variants) {
      const draws = variant.plans.flatMap((plan) => plan.draws);
      const most = (items, count) => items.reduce((found, item) => Math.max(found, count(item)), 0);
      const needs = {
        float_textures: most(variant.textures, ({ format }) => format.endsWith("f")),
        float_targets: most(draws, (draw) => variant.textures[draw.targets[0]].format.endsWith("f")),
        max_texture_size: most(variant.textures, ({ width, height }) => Math.max(width, height)),
        samplers: most(draws, (draw) => draw.samplers.length),
        render_targets: most(draws, (draw) => draw.targets.length),
      };
      lacking = Object.keys(limits).filter((name) => needs[name] > limits[name]);
      if (!lacking.length) return variant;
    }
    const options = lacking.map((name) => `--limit ${name}=${limits[name]}`).join(" ");
    throw new Error(`this device is too small for the export: export again with ${options}`);
  }

  /** Found by trying: an iPhone reports 8 draw buffers, but limits the bits of a pixel. */
  countFloatTargets(reported) {
    const texel = { format: "rgba32f", width: 1, height: 1 };
    const textures = Array.from({ length: reported }, () => this.makeTexture(texel));
    while (textures.length && !this.makeFramebuffer(textures)) textures.pop();
    return textures.length;
  }

  makeTexture({ format, width, height, data }, weights) {
    const { gl } = this;
    const { sized, layout, type, Channels } = FORMATS[format];
    const texture = this.create("Texture");
    gl.bindTexture(gl.TEXTURE_2D, texture);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MIN_FILTER, gl.NEAREST);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MAG_FILTER, gl.NEAREST);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_WRAP_S, gl.CLAMP_TO_EDGE);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_WRAP_T, gl.CLAMP_TO_EDGE);
    const texels = data ? new Channels(weights, ...data) : null;
    gl.texImage2D(gl.TEXTURE_2D, 0, gl[this.modern ? sized : layout], width, height, 0, gl[layout], gl[type], texels);
    return texture;
  }

  /** Null if the device refuses it. */
  makeFramebuffer(textures) {
    const { gl } = this;
    const framebuffer = this.create("Framebuffer");
    const points = textures.map((_, n) => gl.COLOR_ATTACHMENT0 + n);
    gl.bindFramebuffer(gl.FRAMEBUFFER, framebuffer);
    textures.forEach((texture, n) => gl.framebufferTexture2D(gl.FRAMEBUFFER, points[n], gl.TEXTURE_2D, texture, 0));
    this.drawBuffers(points);
    return gl.checkFramebufferStatus(gl.FRAMEBUFFER) === gl.FRAMEBUFFER_COMPLETE ? framebuffer : null;
  }

  framebuffer(targets) {
    const key = `${targets}`;
    if (!this.framebuffers.has(key)) {
      const framebuffer = this.makeFramebuffer(targets.map((target) => this.textures[target]));
      if (!framebuffer) throw new Error("this device cannot draw to the model's textures");
      this.framebuffers.set(key, framebuffer);
    }
    return this.framebuffers.get(key);
  }

  compile(kind, number) {
    if (!this.shaders.has(number)) {
      const shader = this.create("Shader", kind);
      this.gl.shaderSource(shader, PLAN.shaders[number]);
      this.gl.compileShader(shader);
      this.shaders.set(number, shader);
    }
    return this.shaders.get(number);
  }

  link(vertex, fragment) {
    const { gl } = this;
    if (this.programs.has(fragment)) return;
    const program = this.create("Program");
    gl.attachShader(program, this.compile(gl.VERTEX_SHADER, vertex));
    gl.attachShader(program, this.compile(gl.FRAGMENT_SHADER, fragment));
    gl.bindAttribLocation(program, 0, "corner");
    gl.linkProgram(program);
    this.programs.set(fragment, program);
  }

  /** A draw with its objects, and with the uniforms that differ between the draws of one program. */
  resolve(draw) {
    const { gl } = this;
    const program = this.programs.get(draw.shader);
    if (!gl.getProgramParameter(program, gl.LINK_STATUS)) {
      const log = gl.getShaderInfoLog(this.shaders.get(draw.shader)) || gl.getProgramInfoLog(program);
      throw new Error(`the shader of ${draw.label} does not compile: ${log}`);
    }
    const locate = (name) => gl.getUniformLocation(program, name);
    gl.useProgram(program);
    gl.uniform4f(locate("opaque"), 0, 1, Infinity, NaN);
    draw.samplers.forEach((_, n) => gl.uniform1i(locate(`texture${n}`), n));
    const scales = draw.samplers.map((sampler, n) => {
      const { width, height } = this.variant.textures[sampler];
      return [locate(`scale${n}`), 1 / width, 1 / height];
    });
    const sizes = draw.sizes.map((size, n) => [locate(`size${n}`), size]);
    const used = ([location]) => location;
    const framebuffer = this.framebuffer(draw.targets);
    return { ...draw, program, framebuffer, scales: scales.filter(used), sizes: sizes.filter(used) };
  }

  /** A transfer with a buffer for all its texels, and a view of that for each of its textures. */
  staged(transfer, direction) {
    const format = FORMATS[transfer.format];
    const rowBytes = 4 * format[direction] * transfer.width;
    const buffer = new ArrayBuffer(transfer.parts.reduce((bytes, [, rows]) => bytes + rows * rowBytes, 0));
    let offset = 0;
    const parts = transfer.parts.map(([texture, rows]) => {
      const view = new format.Channels(buffer, offset, (rows * rowBytes) / format.Channels.BYTES_PER_ELEMENT);
      offset += view.byteLength;
      return { texture, rows, view };
    });
    return { ...transfer, buffer, parts };
  }

  run(values) {
    const value = (number) => (number < 0 ? this.constants[-1 - number] : values[number]);
    for (const action of this.variant.actions) {
      if ("check" in action) {
        checkRange(value(action.check), action);
      } else {
        const results = this.replay(this.plans[action.plan], action.inputs.map(value));
        action.outputs.forEach((number, n) => (values[number] = results[n]));
      }
    }
    const outputs = PLAN.outputs.map(({ name, type, dims }, n) => {
      return [name, { type, dims: [...dims], data: value(this.variant.outputs[n]).slice() }];
    });
    return Object.fromEntries(outputs);
  }

  replay({ inputs, draws, flags, outputs }, values) {
    const { gl } = this;
    inputs.forEach((transfer, n) => this.upload(transfer, values[n]));
    for (const [texture, width, rows] of flags) {
      gl.bindFramebuffer(gl.FRAMEBUFFER, this.framebuffer([texture]));
      gl.scissor(0, 0, width, rows);
      gl.clear(gl.COLOR_BUFFER_BIT);
    }
    this.fetches = 0;
    for (const draw of draws) this.draw(draw);
    for (const flag of flags) this.checkOverflow(flag, draws);
    return outputs.map((transfer) => this.download(transfer));
  }

  upload(transfer, data) {
    const { gl } = this;
    const { layout, type } = FORMATS[transfer.format];
    encode(data, transfer, transfer.buffer);
    for (const { texture, rows, view } of transfer.parts) {
      gl.bindTexture(gl.TEXTURE_2D, this.textures[texture]);
      gl.texSubImage2D(gl.TEXTURE_2D, 0, 0, 0, transfer.width, rows, gl[layout], gl[type], view);
    }
  }

  draw({ program, framebuffer, samplers, scales, sizes, box: [width, rows], cost }) {
    const { gl } = this;
    gl.bindFramebuffer(gl.FRAMEBUFFER, framebuffer);
    gl.useProgram(program);
    samplers.forEach((sampler, n) => {
      gl.activeTexture(gl.TEXTURE0 + n);
      gl.bindTexture(gl.TEXTURE_2D, this.textures[sampler]);
    });
    for (const scale of scales) gl.uniform2f(...scale);
    for (const size of sizes) gl.uniform1i(...size);
    const band = 4 * Math.ceil(FETCHES_IN_A_BATCH / (4 * width * Math.max(cost, 1)));
    for (let row = 0; row < rows; row += band) {
      const height = Math.min(band, rows - row);
      gl.scissor(0, row, width, height);
      gl.drawArrays(gl.TRIANGLE_STRIP, 0, 4);
      this.fetches += width * height * cost;
      if (this.fetches >= FETCHES_IN_A_BATCH) {
        gl.flush();
        this.fetches = 0;
      }
    }
  }

  checkOverflow([texture, width, rows], draws) {
    const { gl } = this;
    const texels = new Uint32Array(width * rows);
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.framebuffer([texture]));
    gl.readPixels(0, 0, width, rows, gl.RGBA, gl.UNSIGNED_BYTE, new Uint8Array(texels.buffer));
    const raised = texels.find((texel) => texel !== 0);
    if (raised) {
      const { label } = draws[(raised & 0xffffff) - 1];
      throw new RangeError(`${label}: an integer passed 2^24, up to which WebGL 1 is exact: export for webgl2`);
    }
  }

  download(transfer) {
    const { gl } = this;
    const layout = transfer.format.endsWith("ui") ? gl.RGBA_INTEGER : gl.RGBA;
    for (const { texture, rows, view } of transfer.parts) {
      gl.bindFramebuffer(gl.FRAMEBUFFER, this.framebuffer([texture]));
      gl.readPixels(0, 0, transfer.width, rows, layout, gl[FORMATS[transfer.format].type], view);
    }
    return decode(transfer.buffer, transfer);
  }
}
