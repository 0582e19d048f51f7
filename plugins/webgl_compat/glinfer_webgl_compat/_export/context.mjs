// A WebGL context: the objects that a model has in it, and what it can do.

// For each format: its name and its layout in GL, the type of a channel, and the bytes of a texel.
export const FORMATS = {
  r32f: { sized: "R32F", layout: "RED", type: "FLOAT", Channels: Float32Array, bytes: 4 },
  rgba32f: { sized: "RGBA32F", layout: "RGBA", type: "FLOAT", Channels: Float32Array, bytes: 16 },
  rgba16f: { sized: "RGBA16F", layout: "RGBA", type: "HALF_FLOAT", Channels: Uint16Array, bytes: 8 },
  rgba8: { sized: "RGBA8", layout: "RGBA", type: "UNSIGNED_BYTE", Channels: Uint8Array, bytes: 4 },
  r32ui: { sized: "R32UI", layout: "RED_INTEGER", type: "UNSIGNED_INT", Channels: Uint32Array, bytes: 4 },
  rg32ui: { sized: "RG32UI", layout: "RG_INTEGER", type: "UNSIGNED_INT", Channels: Uint32Array, bytes: 8 },
  rgba32ui: { sized: "RGBA32UI", layout: "RGBA_INTEGER", type: "UNSIGNED_INT", Channels: Uint32Array, bytes: 16 },
};

export class Context {
  owned = new Map();

  constructor(target, canvas) {
    this.modern = target === "webgl2";
    this.isOurs = !canvas;
    canvas ??= globalThis.document ? document.createElement("canvas") : new OffscreenCanvas(1, 1);
    const attributes = { antialias: false, depth: false, powerPreference: "high-performance" };
    this.gl = canvas.getContext(this.modern ? "webgl2" : "webgl", attributes);
    if (!this.gl) throw new Error(`this browser gives no ${target} context`);
    // Remembered, since a context that the page restores no longer has the model's objects.
    this.onLoss = () => (this.lost = true);
    canvas.addEventListener("webglcontextlost", this.onLoss);
  }

  create(kind, ...parameters) {
    const object = this.gl[`create${kind}`](...parameters);
    this.owned.set(object, kind);
    return object;
  }

  delete(object) {
    if (this.owned.has(object) && !this.lost) this.gl[`delete${this.owned.get(object)}`](object);
    this.owned.delete(object);
  }

  close() {
    const { gl } = this;
    gl.canvas.removeEventListener("webglcontextlost", this.onLoss);
    for (const object of this.owned.keys()) this.delete(object);
    // A page may hold only a few contexts, and this is the one way to give one back.
    if (this.isOurs && !gl.isContextLost()) gl.getExtension("WEBGL_lose_context")?.loseContext();
  }

  checkAlive() {
    if ((this.lost ||= this.gl.isContextLost())) throw new Error("the WebGL context was lost: load the model again");
    if (this.failure) throw new Error(`${this.failure}: load the model again`);
  }

  /** A lost or failing context ignores calls and reads back zeros, which must never pass for a result. */
  checkErrors() {
    const { gl } = this;
    const code = gl.getError();
    if (code === gl.OUT_OF_MEMORY) this.failure = "the GPU is out of memory";
    else if (code !== gl.NO_ERROR) this.failure = `WebGL failed with the error 0x${code.toString(16)}`;
    this.checkAlive();
  }

  /** Lets the thread do other work until a condition holds. */
  async until(condition) {
    const { port1, port2 } = new MessageChannel();
    const start = performance.now();
    try {
      while ((this.checkAlive(), !condition())) {
        // A timer that a message sets is not held back for 4 ms, as one that a timer sets is.
        await new Promise((resume) => {
          port1.onmessage = () => (performance.now() - start < 10 ? resume() : setTimeout(resume, 1));
          port2.postMessage(0);
        });
      }
    } finally {
      port1.close();
    }
  }

  /** The limits, by the names that `--limit` takes. It also turns on the extensions that they count on. */
  findLimits() {
    const { gl, modern } = this;
    this.checkAlive();
    if (gl.getShaderPrecisionFormat(gl.FRAGMENT_SHADER, gl.HIGH_FLOAT).precision < 23) {
      throw new Error("this device's fragment shaders cannot compute in float32");
    }
    const hasFloats = modern || gl.getExtension("OES_texture_float");
    gl.getExtension(modern ? "EXT_color_buffer_float" : "WEBGL_color_buffer_float");
    const several = modern ? null : gl.getExtension("WEBGL_draw_buffers");
    this.drawBuffers = modern ? (list) => gl.drawBuffers(list) : (list) => several?.drawBuffersWEBGL(list);
    const reported = modern || several ? gl.getParameter(gl.MAX_DRAW_BUFFERS ?? several.MAX_DRAW_BUFFERS_WEBGL) : 1;
    const floatTargets = hasFloats ? this.countFloatTargets(reported) : 0;
    return {
      float_textures: hasFloats ? 1 : 0,
      float_targets: floatTargets,
      max_texture_size: gl.getParameter(gl.MAX_TEXTURE_SIZE),
      samplers: gl.getParameter(gl.MAX_TEXTURE_IMAGE_UNITS),
      render_targets: floatTargets || 1,
    };
  }

  /** Found by trying: an iPhone reports 8 draw buffers, but limits the bits of a pixel. */
  countFloatTargets(reported) {
    const textures = Array.from({ length: reported }, () => this.resize(this.makeTexture("rgba32f"), 1, 1));
    while (textures.length && (this.makeFramebuffer(textures), !this.isComplete())) textures.pop();
    return textures.length;
  }

  makeTexture(format) {
    const { gl } = this;
    const object = this.create("Texture");
    gl.bindTexture(gl.TEXTURE_2D, object);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MIN_FILTER, gl.NEAREST);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MAG_FILTER, gl.NEAREST);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_WRAP_S, gl.CLAMP_TO_EDGE);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_WRAP_T, gl.CLAMP_TO_EDGE);
    return { object, format, width: 0, height: 0 };
  }

  resize(texture, width, height, texels = null) {
    const { gl } = this;
    const { sized, layout, type } = FORMATS[texture.format];
    gl.bindTexture(gl.TEXTURE_2D, texture.object);
    gl.texImage2D(gl.TEXTURE_2D, 0, gl[this.modern ? sized : layout], width, height, 0, gl[layout], gl[type], texels);
    return Object.assign(texture, { width, height });
  }

  makeFramebuffer(textures) {
    const { gl } = this;
    const framebuffer = this.create("Framebuffer");
    const points = textures.map((_, n) => gl.COLOR_ATTACHMENT0 + n);
    gl.bindFramebuffer(gl.FRAMEBUFFER, framebuffer);
    textures.forEach(({ object }, n) => gl.framebufferTexture2D(gl.FRAMEBUFFER, points[n], gl.TEXTURE_2D, object, 0));
    this.drawBuffers(points);
    return framebuffer;
  }

  isComplete() {
    return this.gl.checkFramebufferStatus(this.gl.FRAMEBUFFER) === this.gl.FRAMEBUFFER_COMPLETE;
  }

  /** It is not asked for its status, so that the browser can compile several side by side. */
  makeProgram(vertex, fragment) {
    const { gl } = this;
    const program = this.create("Program");
    for (const [kind, source] of [[gl.VERTEX_SHADER, vertex], [gl.FRAGMENT_SHADER, fragment]]) {
      const shader = this.create("Shader", kind);
      gl.shaderSource(shader, source);
      gl.compileShader(shader);
      gl.attachShader(program, shader);
    }
    gl.bindAttribLocation(program, 0, "corner");
    gl.linkProgram(program);
    return program;
  }

  /** Gives a function from the name of one of a program's uniforms to its location. */
  uniformsOf(program, label) {
    const { gl } = this;
    if (!gl.getProgramParameter(program, gl.LINK_STATUS)) {
      this.checkAlive();
      const logs = gl.getAttachedShaders(program).map((shader) => gl.getShaderInfoLog(shader));
      throw new Error(`the shader of ${label} does not compile: ${logs.join("") || gl.getProgramInfoLog(program)}`);
    }
    const known = new Map();
    return (name) => known.get(name) ?? known.set(name, gl.getUniformLocation(program, name)).get(name);
  }
}
