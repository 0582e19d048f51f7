// Jobs that use only what version 1 of the format had, as the pages that were written for it do.

import { event, pack, rejection, spy } from "./common.mjs";

/** Makes a context claim to have no more render targets than `count`. */
function limitDrawBuffers(gl, count) {
  const real = gl.getParameter.bind(gl);
  const MAX_DRAW_BUFFERS = 0x8824;
  gl.getParameter = (name) => (name === MAX_DRAW_BUFFERS ? Math.min(count, real(name)) : real(name));
  const attach = gl.framebufferTexture2D.bind(gl);
  gl.framebufferTexture2D = (binding, attachment, ...rest) => {
    if (attachment - gl.COLOR_ATTACHMENT0 >= count) throw new Error("too many render targets");
    attach(binding, attachment, ...rest);
  };
}

/**
 * Makes a context refuse framebuffers with more than `count` float textures, whatever it claims, as an iPhone does.
 * Returns a function that counts those of the bound framebuffer.
 */
function limitFloatTargets(gl, count) {
  const { checkFramebufferStatus } = gl;
  const floats = new Set();
  spy(gl, "texImage2D", (...call) => call[7] === gl.FLOAT && floats.add(gl.getParameter(gl.TEXTURE_BINDING_2D)));
  const attached = new Map();
  spy(gl, "framebufferTexture2D", (_, __, ___, texture) => {
    const framebuffer = gl.getParameter(gl.FRAMEBUFFER_BINDING);
    attached.set(framebuffer, (attached.get(framebuffer) ?? 0) + floats.has(texture));
  });
  const bound = () => attached.get(gl.getParameter(gl.FRAMEBUFFER_BINDING));
  gl.checkFramebufferStatus = (binding) => {
    return bound() > count ? gl.FRAMEBUFFER_UNSUPPORTED : checkFramebufferStatus.call(gl, binding);
  };
  return bound;
}

const contextOf = (canvas, target) => canvas.getContext(target === "webgl1" ? "webgl" : "webgl2");

export const JOBS = {
  async run(load, runs, { target, renderTargets }) {
    const canvas = renderTargets && document.createElement("canvas");
    if (canvas) limitDrawBuffers(contextOf(canvas, target), renderTargets);
    const model = await load({ canvas });
    // Nothing is looked at until all have run, so that a result that shared memory with a later one would show.
    const results = await Promise.allSettled(runs.map((feeds) => model.run(feeds)));
    model.dispose();
    return results.map(({ value, reason }) => reason?.message ?? Object.entries(value).map(pack));
  },

  /** The result of one run or its error, and the most float targets that a draw had. */
  async refuse(load, [feeds], { target, floatTargets }) {
    const canvas = document.createElement("canvas");
    const gl = contextOf(canvas, target);
    const bound = limitFloatTargets(gl, floatTargets);
    let most = 0;
    spy(gl, "drawArrays", () => (most = Math.max(most, bound())));
    const run = async () => Object.entries(await (await load({ canvas })).run(feeds)).map(pack);
    const result = await run().catch((error) => error.message);
    gl.getExtension("WEBGL_lose_context").loseContext();
    return [result, most];
  },

  async feeds(load, [{ x, i }]) {
    const model = await load();
    const result = async (feeds) => Array.from((await model.run(feeds)).y.data);
    const outcome = {
      typed: await result({ x, i }),
      plain: await result({ x: Array.from(x), i: Array.from(i, Number) }),
      otherTypes: await result({ x: { data: Float64Array.from(x), dims: [3, 2] }, i: Int32Array.from(i, Number) }),
      missing: await rejection(model.run({ x })),
      unknown: await rejection(model.run({ x, i, z: x })),
      short: await rejection(model.run({ x: x.subarray(1), i })),
      transposed: await rejection(model.run({ x: { data: x, dims: [2, 3] }, i })),
      pixels: await rejection(model.run({ x: new Uint8Array(6), i })),
      fraction: await rejection(model.run({ x, i: [0, 0.5] })),
    };
    model.dispose();
    return outcome;
  },

  async life(load, [feeds], { target, folder }) {
    const canvas = document.createElement("canvas");
    const model = await load({ canvas });
    await model.run(feeds);
    const loser = contextOf(canvas, target).getExtension("WEBGL_lose_context");
    canvas.addEventListener("webglcontextlost", (loss) => loss.preventDefault());
    loser.loseContext();
    const [lost] = await Promise.all([rejection(model.run(feeds)), event(canvas, "webglcontextlost")]);
    await new Promise((resume) => setTimeout(resume));
    loser.restoreContext();
    await event(canvas, "webglcontextrestored");
    const restored = await rejection(model.run(feeds));
    model.dispose();
    model.dispose();
    const weights = new Uint8Array(await (await fetch(`${folder}/weights.bin`)).arrayBuffer());
    const again = await load({ canvas, weights });
    const reloaded = Array.from((await again.run(feeds)).y.data);
    again.dispose();
    return {
      lost,
      restored,
      reloaded,
      disposed: await rejection(model.run(feeds)),
      stale: await rejection(load({ weights: weights.map((byte) => byte ^ 1) })),
      absent: await rejection(load({ weights: "absent.bin" })),
    };
  },

  async worker(_, [feeds], { folder }) {
    const script = `onmessage = async ({ data }) => {
      const run = async () => (await (await import("${new URL(`${folder}/model.mjs`, location)}")).load()).run(data);
      postMessage(await run().then(({ y }) => Array.from(y.data), String));
    };`;
    const worker = new Worker(URL.createObjectURL(new Blob([script], { type: "text/javascript" })));
    worker.postMessage(feeds);
    const { data } = await event(worker, "message");
    worker.terminate();
    return data;
  },

  async page(_, __, { folder, page = "index.html" }) {
    const frame = Object.assign(document.createElement("iframe"), { src: `${folder}/${page}` });
    await event(document.body.appendChild(frame), "load");
    const report = frame.contentDocument.getElementById("report");
    while (!report.dataset.state) await new Promise((resume) => setTimeout(resume, 20));
    return { text: report.textContent, elements: report.childElementCount };
  },
};
