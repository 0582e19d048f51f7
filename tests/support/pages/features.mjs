// Jobs for what version 2 of the format adds: kept tensors, turns, files of weights, and the choice of a target.

import { pack, packAll, rejection, spy } from "./common.mjs";

/** Does some work, and gives its result with the arguments of each call that it made of an object's function. */
async function calling(object, name, work) {
  const calls = [];
  const stop = spy(object, name, (...call) => calls.push(call));
  return [await work().finally(stop), calls];
}

const readBack = {
  webgpu: () => [GPUBuffer.prototype, "mapAsync"],
  webgl2: () => [WebGL2RenderingContext.prototype, "getBufferSubData"],
};

export const JOBS = {
  /** Feeds each run's `y_cache` to the next as `past`, without waiting for the array of any. */
  async decode(load, runs, { target, other }) {
    const model = await load();
    let { past } = runs[0];
    const results = [];
    const [, reads] = await calling(...readBack[target](), async () => {
      for (const feeds of runs) {
        const running = model.run({ ...feeds, past }, { keepOnDevice: ["y_cache"] });
        past.dispose?.();
        const { y, y_cache } = await running;
        results.push(packAll({ y }));
        past = y_cache;
      }
    });
    results.push([pack(["y_cache", { ...past, data: await past.getData() }])]);
    const stranger = await (await import(`./${other}/model.mjs`)).load();
    const foreign = await rejection(stranger.run({ ...runs[0], past }));
    past.dispose();
    past.dispose();
    const disposed = await rejection(model.run({ ...runs[0], past }));
    const unknown = await rejection(model.run(runs[0], { keepOnDevice: ["z"] }));
    const misspelt = await rejection(model.run(runs[0], { keep: ["y"] }));
    [model, stranger].forEach((one) => one.dispose());
    return [results, { reads: reads.length, foreign, disposed, unknown, misspelt }];
  },

  /** Gives a decoder some tokens at each run, with its cache on the device. */
  async chat(load, runs) {
    const model = await load();
    const pasts = model.inputs.filter(({ name }) => name.startsWith("past"));
    const keepOnDevice = pasts.map(({ name }) => name.replace("past_key_values", "present"));
    let cache = pasts.map(({ dims }) => ({ data: [], dims: dims.with(2, 0) }));
    let length = 0;
    const results = [];
    for (const { input_ids } of runs) {
      const position_ids = { dims: input_ids.dims, data: Array.from(input_ids.data, () => length++) };
      const attention_mask = { dims: [1, length], data: Array(length).fill(1) };
      const past = Object.fromEntries(pasts.map(({ name }, n) => [name, cache[n]]));
      const outputs = await model.run({ input_ids, position_ids, attention_mask, ...past }, { keepOnDevice });
      cache = keepOnDevice.map((name) => outputs[name]);
      results.push(packAll({ logits: outputs.logits }));
    }
    model.dispose();
    return results;
  },

  /** Overlapping runs of one array that changes between the calls, and whether other tasks ran meanwhile. */
  async turns(load, runs) {
    const model = await load();
    const shared = runs[0].x.slice();
    const order = [];
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = () => order.push("task");
    port2.postMessage(0);
    const running = runs.map(({ x }, n) => {
      shared.set(x);
      return model.run({ x: shared }).then((outputs) => (order.push(n), packAll(outputs)));
    });
    shared.fill(NaN);
    model.dispose();
    return [await Promise.all(running), order];
  },

  /** What is fetched, and what happens if the last file is damaged in one of four ways. */
  async weights(load, [feeds], { folder, options }) {
    const progress = [];
    const onProgress = ({ loaded, total }) => progress.push([loaded, total]);
    const [model, fetches] = await calling(globalThis, "fetch", () => load({ ...options, onProgress }));
    const outputs = packAll(await model.run(feeds));
    model.dispose();
    const files = fetches.map(([url]) => `${url}`.split("/").pop());
    const damaged = (change) => {
      const weights = async (name) => {
        const bytes = new Uint8Array(await (await fetch(`${folder}/${name}`)).arrayBuffer());
        return name === files.at(-1) ? change(bytes) : bytes;
      };
      return rejection(load({ ...options, weights }));
    };
    return [outputs, {
      target: model.target,
      files,
      progress,
      damaged: [
        await damaged((bytes) => bytes.map((byte, n) => byte ^ (n === bytes.length - 40))),
        await damaged((bytes) => new Response(bytes.subarray(0, -16))),
        await damaged((bytes) => new Response(new Blob([bytes, "more"]))),
        await damaged(() => new Response("<!doctype html>")),
      ],
      absent: await rejection(load({ ...options, weights: (name) => `absent/${name}` })),
    }];
  },

  /** The job `weights`, in a browser that gives no adapter. */
  async withoutAdapter(...job) {
    navigator.gpu.requestAdapter = async () => null;
    return JOBS.weights(...job).catch((error) => error.message).finally(() => delete navigator.gpu.requestAdapter);
  },

  /** The result on an adapter that claims only the default limits, and the limits that each load asked for. */
  async defaultLimits(load, [feeds]) {
    const run = async () => {
      const [model, [[{ requiredLimits }]]] = await calling(GPUAdapter.prototype, "requestDevice", load);
      return [packAll(await model.run(feeds).finally(model.dispose)), requiredLimits];
    };
    const larger = await run();
    const adapter = await navigator.gpu.requestAdapter();
    const { limits } = await (await navigator.gpu.requestAdapter()).requestDevice();
    navigator.gpu.requestAdapter = async () => Object.defineProperty(adapter, "limits", { value: limits });
    return [larger, await run().finally(() => delete navigator.gpu.requestAdapter)];
  },

  async lostDevice(load, [feeds]) {
    let device;
    const stop = spy(GPUDevice.prototype, "createBuffer", function () {
      device = this;
    });
    const model = await load();
    const { y } = await model.run(feeds, { keepOnDevice: ["y"] }).finally(stop);
    const during = rejection(model.run(feeds));
    device.destroy();
    const messages = [await during, await rejection(model.run(feeds)), await rejection(y.getData())];
    model.dispose();
    const again = await load();
    return [packAll(await again.run(feeds).finally(again.dispose)), messages];
  },

  /** A buffer that the device refuses, as when it is out of memory. */
  async failedCommand(load, [feeds]) {
    const model = await load();
    const stop = spy(GPUDevice.prototype, "createBuffer", (settings) => (settings.usage |= GPUBufferUsage.MAP_WRITE));
    const messages = [await rejection(model.run(feeds)).finally(stop), await rejection(model.run(feeds))];
    model.dispose();
    return messages;
  },

  /** How many buffers exist after each of many runs. */
  async buffers(load, runs, { target }) {
    const model = await load();
    let live = 0;
    const [maker, ...destroyer] = target === "webgpu"
      ? [GPUDevice.prototype, GPUBuffer.prototype, "destroy"]
      : [WebGL2RenderingContext.prototype, WebGL2RenderingContext.prototype, "deleteBuffer"];
    const stops = [spy(maker, "createBuffer", () => live++), spy(...destroyer, () => live--)];
    const counts = [];
    while (counts.length < 12) {
      for (const feeds of runs) await model.run(feeds).catch(() => {});
      counts.push(live);
    }
    stops.forEach((stop) => stop());
    model.dispose();
    return counts;
  },
};
