// WebGL 1 has no fences and no pixel buffers, so a Program's outputs are read at once. Its integers are floats.

import { ARRAYS, Value, isBig, isFloat, sizeOf } from "glinfer/values.mjs";
import { FORMATS } from "./context.mjs";
import { Executor } from "./executor.mjs";

const EXACT_IN_FLOAT = 2 ** 24;

/** Floats for all of a transfer's texels, the place of an element among them, and a view for each texture. */
function stage({ format, lanes, width, parts }) {
  const { Channels, bytes } = FORMATS[format];
  const floats = new Float32Array((parts.reduce((sum, [, rows]) => sum + rows, 0) * width * bytes) / 4);
  let offset = 0;
  const views = parts.map(([, rows]) => {
    const view = new Channels(floats.buffer, offset, (rows * width * bytes) / Channels.BYTES_PER_ELEMENT);
    offset += view.byteLength;
    return view;
  });
  const place = (i) => Math.floor(i / lanes) * (bytes / 4) + (i % lanes);
  return { floats, views, isDense: 4 * lanes === bytes, place };
}

class WebGl1 extends Executor {
  upload(transfer, { data }) {
    const { gl } = this;
    const { layout, type } = FORMATS[transfer.format];
    const { floats, views, isDense, place } = stage(transfer);
    if (!isFloat(transfer.type)) {
      const large = data.find((x) => x > EXACT_IN_FLOAT || x < -EXACT_IN_FLOAT);
      if (large !== undefined) {
        throw new RangeError(`"${transfer.name}" holds ${large}, and WebGL 1 is exact only up to 2^24`);
      }
      data = Float32Array.from(data, Number);
    }
    if (isDense) floats.set(data);
    else data.forEach((x, i) => (floats[place(i)] = x));
    transfer.parts.forEach(([texture, rows], n) => {
      gl.bindTexture(gl.TEXTURE_2D, this.textures[texture].object);
      gl.texSubImage2D(gl.TEXTURE_2D, 0, 0, 0, transfer.width, rows, gl[layout], gl[type], views[n]);
    });
  }

  download(transfer) {
    const { gl } = this;
    const { type, dims, format, width } = transfer;
    const { floats, views, isDense, place } = stage(transfer);
    transfer.parts.forEach(([texture, rows], n) => {
      this.drawTo([texture]);
      gl.readPixels(0, 0, width, rows, gl.RGBA, gl[FORMATS[format].type], views[n]);
    });
    this.checkErrors();
    const data = new ARRAYS[type](sizeOf(dims));
    const convert = isBig(type) ? BigInt : Number;
    if (isDense && !isBig(type)) data.set(floats.subarray(0, data.length));
    else for (let i = 0; i < data.length; i++) data[i] = convert(floats[place(i)]);
    return new Value(type, dims, data);
  }

  checkOverflow([texture, width, rows], draws) {
    const { gl } = this;
    const texels = new Uint32Array(width * rows);
    this.drawTo([texture]);
    gl.readPixels(0, 0, width, rows, gl.RGBA, gl.UNSIGNED_BYTE, new Uint8Array(texels.buffer));
    const raised = texels.find((texel) => texel !== 0);
    if (raised) {
      const { label } = draws[(raised & 0xffffff) - 1];
      throw new RangeError(`${label}: an integer passed 2^24, up to which WebGL 1 is exact: export for webgl2`);
    }
  }

  async read() {
    this.checkErrors();
  }

  capture() {
    throw new TypeError("WebGL 1 takes no pictures: export for webgl2");
  }

  render() {
    throw new TypeError("WebGL 1 draws no pictures: export for webgl2");
  }
}

export default (target) => new WebGl1(target);
