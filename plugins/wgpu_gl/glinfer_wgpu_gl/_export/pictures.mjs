// Moves pictures into buffers, and buffers onto a canvas.

const LAYOUT = `
struct Layout { size: vec2u, channels: u32, planar: u32, gain: vec4f, bias: vec4f }
@group(0) @binding(0) var<uniform> form: Layout;
fn place(pixel: vec2u, channel: u32) -> u32 {
  let number = pixel.y * form.size.x + pixel.x;
  return select(number * form.channels + channel, channel * form.size.x * form.size.y + number, form.planar != 0);
}`;
const SAMPLE = `${LAYOUT}
@group(0) @binding(1) var<storage, read_write> tensor: array<f32>;
@group(0) @binding(2) var picture: texture_2d<f32>;
@compute @workgroup_size(8, 8) fn main(@builtin(global_invocation_id) id: vec3u) {
  if (any(id.xy >= form.size)) { return; }
  let own = textureDimensions(picture);
  let centre = max((2 * id.xy + 1) * own, form.size) - form.size;
  let a = centre / (2 * form.size);
  let b = min(a + 1, own - 1);
  let share = vec2f(centre % (2 * form.size)) / vec2f(2 * form.size);
  let top = mix(textureLoad(picture, a, 0), textureLoad(picture, vec2u(b.x, a.y), 0), share.x);
  let bottom = mix(textureLoad(picture, vec2u(a.x, b.y), 0), textureLoad(picture, b, 0), share.x);
  let colour = mix(top, bottom, share.y) * form.gain + form.bias;
  for (var c = 0u; c < form.channels; c++) { tensor[place(id.xy, c)] = colour[c]; }
}`;
const RENDER = `${LAYOUT}
@group(0) @binding(1) var<storage> tensor: array<f32>;
@vertex fn corner(@builtin(vertex_index) n: u32) -> @builtin(position) vec4f {
  return vec4f(f32(n & 1) * 4 - 1, f32(n >> 1) * 4 - 1, 0, 1);
}
@fragment fn main(@builtin(position) pixel: vec4f) -> @location(0) vec4f {
  var colour = vec4f(0, 0, 0, 1);
  for (var c = 0u; c < form.channels; c++) {
    colour[c] = saturate(tensor[place(vec2u(pixel.xy), c)] * form.gain[c] + form.bias[c]);
  }
  return vec4f(select(colour.rgb, colour.rrr, form.channels == 1) * colour.a, colour.a);
}`;

export class Pictures {
  constructor(device) {
    this.device = device;
    this.form = device.createBuffer({ size: 48, usage: GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST });
  }

  /** Copies a picture at once, and fills a tensor's memory from the copy. */
  sample({ image, width, height, layout }, memory) {
    const { device } = this;
    if (Math.max(width, height) > device.limits.maxTextureDimension2D) {
      throw new RangeError(`a picture of ${width} x ${height} is too large for this device's textures`);
    }
    this.sampler ??= device.createComputePipeline({ layout: "auto", compute: this.stage(SAMPLE) });
    if (this.texture?.width !== width || this.texture.height !== height) {
      const usage = GPUTextureUsage.COPY_DST | GPUTextureUsage.RENDER_ATTACHMENT | GPUTextureUsage.TEXTURE_BINDING;
      this.texture?.destroy();
      this.texture = device.createTexture({ size: [width, height], format: "rgba8unorm", usage });
    }
    device.queue.copyExternalImageToTexture({ source: image }, { texture: this.texture }, [width, height]);
    const encoder = device.createCommandEncoder();
    const pass = this.bind(encoder.beginComputePass(), this.sampler, layout, memory, this.texture.createView());
    pass.dispatchWorkgroups(Math.ceil(layout.width / 8), Math.ceil(layout.height / 8));
    pass.end();
    device.queue.submit([encoder.finish()]);
  }

  render(memory, layout) {
    const { device } = this;
    if (!this.context) {
      const format = navigator.gpu.getPreferredCanvasFormat();
      const vertex = this.stage(RENDER);
      const fragment = { ...vertex, targets: [{ format }] };
      this.renderer = device.createRenderPipeline({ layout: "auto", vertex, fragment });
      this.context = new OffscreenCanvas(1, 1).getContext("webgpu");
      this.context.configure({ device, format, alphaMode: "premultiplied" });
    }
    const { canvas } = this.context;
    for (const side of ["width", "height"]) if (canvas[side] !== layout[side]) canvas[side] = layout[side];
    const target = { view: this.context.getCurrentTexture().createView(), loadOp: "clear", storeOp: "store" };
    const encoder = device.createCommandEncoder();
    const pass = this.bind(encoder.beginRenderPass({ colorAttachments: [target] }), this.renderer, layout, memory);
    pass.draw(3);
    pass.end();
    device.queue.submit([encoder.finish()]);
    return canvas;
  }

  stage(code) {
    return { module: this.device.createShaderModule({ code }) };
  }

  bind(pass, pipeline, { width, height, channels, planar, gain, bias }, { pieces }, ...more) {
    const { device } = this;
    if (pieces.length > 1) throw new RangeError(`a picture of ${width} x ${height} is too large for one GPU buffer`);
    const words = Uint32Array.of(width, height, channels, planar, ...Array(8));
    new Float32Array(words.buffer).set([...gain, ...bias], 4);
    device.queue.writeBuffer(this.form, 0, words);
    const resources = [{ buffer: this.form }, { buffer: pieces[0] }, ...more];
    const entries = resources.map((resource, binding) => ({ binding, resource }));
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }));
    return pass;
  }
}
