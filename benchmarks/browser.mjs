// The page of browser.py: opens each engine on a model, then runs them in turn.

import * as ort from "./ort.webgl.mjs";

async function openEngines({ name, feeds, target }) {
  const arrays = {};
  for (const [input, { file, dims }] of Object.entries(feeds)) {
    arrays[input] = { data: new Float32Array(await (await fetch(file)).arrayBuffer()), dims };
  }
  const model = await (await import(`./${name}/model.mjs`)).load();
  const engines = { glinfer: { run: () => model.run(arrays), close: () => model.dispose() } };
  ort.env.webgl.contextId = target === "webgl1" ? "webgl" : "webgl2";
  for (const pack of [false, true]) {
    ort.env.webgl.pack = pack;
    const session = await ort.InferenceSession.create(`${name}.onnx`, { executionProviders: ["webgl"] });
    const tensor = ([input, { data, dims }]) => [input, new ort.Tensor(data, dims)];
    const run = () => session.run(Object.fromEntries(Object.entries(arrays).map(tensor)));
    engines[`onnxruntime-web, pack=${pack}`] = { run, close: () => session.release() };
  }
  return engines;
}

export default async function (job) {
  const engines = await openEngines(job);
  const results = Object.fromEntries(Object.keys(engines).map((label) => [label, { times: [] }]));
  for (let round = 0; round <= job.runs; round++) {
    for (const [label, engine] of Object.entries(engines)) {
      const start = performance.now();
      try {
        const { data } = (await engine.run())[job.output];
        results[label].times.push(performance.now() - start);
        results[label].output = Array.from(data);
      } catch (error) {
        if (label === "glinfer") throw error;
        results[label].failure = error.message.slice(0, 200);
        delete engines[label];
      }
    }
  }
  for (const engine of Object.values(engines)) await engine.close();
  const gl = document.createElement("canvas").getContext("webgl");
  return { results, renderer: gl.getParameter(gl.getExtension("WEBGL_debug_renderer_info").UNMASKED_RENDERER_WEBGL) };
}
