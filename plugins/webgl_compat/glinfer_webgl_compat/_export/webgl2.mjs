// Between Programs, WebGL 2 holds a tensor in a pixel buffer, where any layout of textures can take it from.

import { Value } from "glinfer/values.mjs";
import { FORMATS } from "./context.mjs";
import { Executor } from "./executor.mjs";

// The width in texels at which a picture's tensor passes through a texture. WebGL 2 promises this much.
const ROW = 2048;
const VERTEX = `#version 300 es
in vec2 corner;
void main() { gl_Position = vec4(corner, 0, 1); }`;
const HEADER = `#version 300 es
precision highp float; precision highp int; precision highp sampler2D; precision highp usampler2D;
uniform ivec4 form; uniform vec4 gain, bias;
`;
// Writes four words to a texel, in rows of ROW.
const GATHER = `
out uvec4 words;
void main() {
  int first = 4 * (int(gl_FragCoord.y) * ROW + int(gl_FragCoord.x));
  words = uvec4(word(first), word(first + 1), word(first + 2), word(first + 3));
}`;
// Here form is the source's width and rows, and the words in its texel.
const pack = (sampler, bits) => `uniform ${sampler} source;
#define ROW form.x
uint word(int n) {
  int texel = min(n / form.z, form.x * form.y - 1);
  return ${bits}(texelFetch(source, ivec2(texel % form.x, texel / form.x), 0)[n % form.z]);
}${GATHER}`;
// And here it is a tensor's width, height and channels, and whether it is planar.
const HELPERS = {
  packFloats: pack("sampler2D", "floatBitsToUint"),
  packIntegers: pack("usampler2D", "uint"),
  sample: `uniform sampler2D source;
#define ROW ${ROW}
uint word(int n) {
  int area = form.x * form.y;
  n = min(n, area * form.z - 1);
  int pixel = form.w == 1 ? n % area : n / form.z, channel = form.w == 1 ? n / area : n % form.z;
  ivec2 own = textureSize(source, 0), size = form.xy;
  ivec2 centre = max((2 * ivec2(pixel % size.x, pixel / size.x) + 1) * own - size, 0);
  ivec2 a = centre / (2 * size), b = min(a + 1, own - 1);
  vec2 share = vec2(centre % (2 * size)) / vec2(2 * size);
  vec4 top = mix(texelFetch(source, a, 0), texelFetch(source, ivec2(b.x, a.y), 0), share.x);
  vec4 bottom = mix(texelFetch(source, ivec2(a.x, b.y), 0), texelFetch(source, b, 0), share.x);
  return floatBitsToUint((mix(top, bottom, share.y) * gain + bias)[channel]);
}${GATHER}`,
  render: `uniform usampler2D source;
out vec4 shown;
void main() {
  int pixel = (form.y - 1 - int(gl_FragCoord.y)) * form.x + int(gl_FragCoord.x);
  vec4 colour = vec4(0, 0, 0, 1);
  for (int c = 0; c < form.z; c++) {
    int n = form.w == 1 ? c * form.x * form.y + pixel : pixel * form.z + c;
    uint word = texelFetch(source, ivec2(n / 4 % ${ROW}, n / 4 / ${ROW}), 0)[n % 4];
    colour[c] = clamp(uintBitsToFloat(word) * gain[c] + bias[c], 0.0, 1.0);
  }
  shown = vec4((form.z == 1 ? colour.rrr : colour.rgb) * colour.a, colour.a);
}`,
};

class WebGl2 extends Executor {
  helpers = {};

  /** Leaves it bound for `readPixels`. */
  allocate(bytes, usage = this.gl.STREAM_COPY) {
    const { gl } = this;
    const buffer = this.create("Buffer");
    gl.bindBuffer(gl.PIXEL_PACK_BUFFER, buffer);
    gl.bufferData(gl.PIXEL_PACK_BUFFER, bytes, usage);
    return { buffer, free: () => this.delete(buffer) };
  }

  /** The number of a texture of four words to a texel, with at least this size. */
  spare(width, height) {
    this.spareNumber ??= this.textures.push(this.makeTexture("rgba32ui")) - 1;
    const texture = this.textures[this.spareNumber];
    if (texture.width < width || texture.height < height) {
      this.resize(texture, Math.max(texture.width, width), Math.max(texture.height, height));
    }
    return this.spareNumber;
  }

  /** Draws one of HELPERS over the bound framebuffer. */
  help(name, source, width, height, form, { gain, bias } = {}) {
    const { gl } = this;
    if (!this.helpers[name]) {
      const program = this.makeProgram(VERTEX, HEADER + HELPERS[name]);
      this.helpers[name] = { program, locate: this.uniformsOf(program, name) };
    }
    const { program, locate } = this.helpers[name];
    gl.useProgram(program);
    gl.uniform4iv(locate("form"), form);
    if (gain) gl.uniform4fv(locate("gain"), gain);
    if (bias) gl.uniform4fv(locate("bias"), bias);
    gl.activeTexture(gl.TEXTURE0);
    gl.bindTexture(gl.TEXTURE_2D, source.object);
    gl.viewport(0, 0, width, height);
    gl.scissor(0, 0, width, height);
    gl.drawArrays(gl.TRIANGLE_STRIP, 0, 4);
  }

  upload({ format, width, parts }, value) {
    const { gl } = this;
    const { layout, type, Channels, bytes } = FORMATS[format];
    let left = Math.ceil(value.deviceBytes / bytes);
    let source = (offset) => [offset];
    if (value.memory) {
      gl.bindBuffer(gl.PIXEL_UNPACK_BUFFER, value.memory.buffer);
    } else {
      let words = value.toWords();
      if (words.byteLength % bytes) (words = new Float32Array(4 * left)).set(value.data);
      const channels = new Channels(words.buffer, words.byteOffset, words.byteLength / Channels.BYTES_PER_ELEMENT);
      source = (offset) => [channels, offset / Channels.BYTES_PER_ELEMENT];
    }
    let offset = 0;
    const put = (y, columns, rows) => {
      if (!columns || !rows) return;
      gl.texSubImage2D(gl.TEXTURE_2D, 0, 0, y, columns, rows, gl[layout], gl[type], ...source(offset));
      offset += columns * rows * bytes;
      left -= columns * rows;
    };
    for (const [texture, rows] of parts) {
      const whole = Math.min(rows, Math.floor(left / width));
      gl.bindTexture(gl.TEXTURE_2D, this.textures[texture].object);
      put(0, width, whole);
      if (whole < rows) put(whole, left, 1);
    }
    gl.bindBuffer(gl.PIXEL_UNPACK_BUFFER, null);
  }

  /** Only four channels can be read, so texels of fewer are packed first. */
  download({ type, dims, format, width, parts }) {
    const { gl } = this;
    const { layout, bytes } = FORMATS[format];
    const memory = this.allocate(parts.reduce((sum, [, rows]) => sum + rows * bytes, 16) * width);
    let offset = 0;
    for (const [texture, rows] of parts.filter(([, rows]) => rows)) {
      if (layout === "RGBA") {
        this.drawTo([texture]);
        gl.readPixels(0, 0, width, rows, gl.RGBA, gl[FORMATS[format].type], offset);
      } else {
        const [helper, height] = [format === "r32f" ? "packFloats" : "packIntegers", Math.ceil((rows * bytes) / 16)];
        this.drawTo([this.spare(width, height)]);
        this.help(helper, this.textures[texture], width, height, [width, rows, bytes / 4, 0]);
        gl.readPixels(0, 0, width, height, gl.RGBA_INTEGER, gl.UNSIGNED_INT, offset);
      }
      offset += rows * width * bytes;
    }
    gl.bindBuffer(gl.PIXEL_PACK_BUFFER, null);
    return new Value(type, dims, undefined, memory);
  }

  async read(values) {
    const { gl } = this;
    this.checkAlive();
    const staged = values.map(({ memory, deviceBytes }) => {
      const staging = this.allocate(deviceBytes, gl.STREAM_READ);
      gl.bindBuffer(gl.COPY_READ_BUFFER, memory.buffer);
      gl.copyBufferSubData(gl.COPY_READ_BUFFER, gl.PIXEL_PACK_BUFFER, 0, 0, deviceBytes);
      return staging;
    });
    gl.bindBuffer(gl.PIXEL_PACK_BUFFER, null);
    const fence = gl.fenceSync(gl.SYNC_GPU_COMMANDS_COMPLETE, 0);
    try {
      gl.flush();
      await this.until(() => gl.clientWaitSync(fence, 0, 0) !== gl.TIMEOUT_EXPIRED);
      const arrays = values.map(({ deviceBytes }, n) => {
        const bytes = new Uint8Array(deviceBytes);
        gl.bindBuffer(gl.COPY_READ_BUFFER, staged[n].buffer);
        gl.getBufferSubData(gl.COPY_READ_BUFFER, 0, bytes);
        return bytes;
      });
      this.checkErrors();
      values.forEach((value, n) => value.fromWords(arrays[n].buffer));
    } finally {
      if (!this.lost) gl.deleteSync(fence);
      staged.forEach((staging) => staging.free());
    }
  }

  /** The columns and rows of the spare texture that a picture's tensor fills. */
  extentOf({ width, height, channels }) {
    const texels = Math.ceil((width * height * channels) / 4);
    this.checkSize(width, height, texels / ROW);
    return [Math.min(texels, ROW), Math.ceil(texels / ROW)];
  }

  checkSize(width, height, rows = 0) {
    if (Math.max(width, height, rows) > this.limits.max_texture_size) {
      throw new RangeError(`a picture of ${width} x ${height} is too large for this device's textures`);
    }
  }

  capture({ image, width, height, layout }) {
    const { gl } = this;
    this.checkSize(width, height);
    const [columns, rows] = this.extentOf(layout);
    this.drawTo([this.spare(columns, rows)]);
    gl.bindTexture(gl.TEXTURE_2D, (this.picture ??= this.makeTexture("rgba8")).object);
    gl.texImage2D(gl.TEXTURE_2D, 0, gl.RGBA, gl.RGBA, gl.UNSIGNED_BYTE, image);
    this.help("sample", this.picture, columns, rows, formOf(layout), layout);
    const memory = this.allocate(16 * columns * rows);
    gl.readPixels(0, 0, columns, rows, gl.RGBA_INTEGER, gl.UNSIGNED_INT, 0);
    gl.bindBuffer(gl.PIXEL_PACK_BUFFER, null);
    return memory;
  }

  render(value, layout) {
    const { gl } = this;
    const { width, height } = layout;
    const [columns, rows] = this.extentOf(layout);
    const spare = this.spare(columns, rows);
    this.upload({ format: "rgba32ui", width: columns, parts: [[spare, rows]] }, value);
    if (gl.canvas.width !== width || gl.canvas.height !== height) Object.assign(gl.canvas, { width, height });
    if (gl.drawingBufferWidth < width || gl.drawingBufferHeight < height) this.checkSize(width, height, Infinity);
    gl.bindFramebuffer(gl.FRAMEBUFFER, null);
    this.help("render", this.textures[spare], width, height, formOf(layout), layout);
    return gl.canvas;
  }
}

const formOf = ({ width, height, channels, planar }) => [width, height, channels, +planar];

export default (target) => new WebGl2(target);
