// The page of browser.py: opens one engine on one model, and times it.

const WARMING_MS = 1200;
const TIMED_MS = 600;
const ARRAYS = { float32: Float32Array, int64: BigInt64Array };

async function openExport({ network, engine }, feeds) {
  const model = await (await import(`./${network}.${engine}/model.mjs`)).load();
  return () => model.run(feeds);
}

async function openPeer({ network, sizes }, feeds) {
  const ort = await import("./peer/ort.webgpu.min.mjs");
  const options = { executionProviders: ["webgpu"], freeDimensionOverrides: sizes };
  const session = await ort.InferenceSession.create(`${network}.onnx`, options);
  const tensors = Object.entries(feeds).map(([name, { data, dims }]) => [name, new ort.Tensor(data, dims)]);
  return () => session.run(Object.fromEntries(tensors));
}

async function medianOf(run, milliseconds) {
  const times = [];
  for (const end = performance.now() + milliseconds; times.length < 3 || performance.now() < end; ) {
    const start = performance.now();
    await run();
    times.push(performance.now() - start);
  }
  return times.sort((a, b) => a - b)[times.length >> 1];
}

export default async function (job) {
  const feeds = {};
  for (const [name, { file, type, dims }] of Object.entries(job.feeds)) {
    feeds[name] = { data: new ARRAYS[type](await (await fetch(file)).arrayBuffer()), dims };
  }
  // A browser that has just started is still opening its GPU process, which is no engine's cost.
  const { info } = await navigator.gpu.requestAdapter();
  const start = performance.now();
  const run = await (job.engine === "onnxruntime-web" ? openPeer : openExport)(job, feeds);
  await run();
  const first = performance.now() - start;
  await medianOf(run, WARMING_MS);
  const ms = await medianOf(run, TIMED_MS);
  const browser = `${navigator.userAgent.match(/Chrome\/\d+/)}, ${info.vendor} ${info.architecture}`;
  return { first, ms, browser, output: Array.from((await run()).output.data) };
}
