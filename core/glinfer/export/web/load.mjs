// What a page calls. The export appends EXECUTORS, the FILES of its weights, and its PLAN.

/* global EXECUTORS, FILES, PLAN */
import { KEPT, captureFeeds } from "./feeds.mjs";
import { Run } from "./interpreter.mjs";
import { checkOptions, drawPicture, readTarget } from "./pictures.mjs";
import { ARRAYS, Value, releaseAll, sizeOf } from "./values.mjs";
import { Weights } from "./weights.mjs";

const FIRST_FILE = "weights.bin";

/** Opens a device, fetches the weights and compiles the shaders. */
export async function load({ weights: given, canvas, target: wanted, onProgress } = {}) {
  let targets = PLAN.targets.filter(({ name }) => name === (wanted ?? name));
  if (!targets.length) throw new TypeError(`the export has no target "${wanted}", only ${namesOf(PLAN.targets)}`);
  let locate = given ?? ((name) => FILES[name]());
  if (typeof locate !== "function") {
    targets = targets.filter(({ files }) => files.length === 1 && files[0].name === FIRST_FILE);
    if (!targets.length) throw new TypeError(`the weights are not in one ${FIRST_FILE}: give a function of a name`);
    locate = () => given;
  }
  const [target, executor] = await openFirst(targets, canvas);
  try {
    const weights = new Weights();
    const constants = executor.variant.constants.map(({ number, type, dims, span }) => {
      const data = new ARRAYS[type](sizeOf(dims));
      weights.want(span, (bytes, offset) => new Uint8Array(data.buffer).set(bytes, offset));
      return [number, new Value(type, dims, data)];
    });
    await Promise.all([executor.prepare(weights), weights.load(target.files, locate, onProgress)]);
    await executor.read([]);
    return modelOn(executor, constants, target.name);
  } catch (error) {
    executor.close();
    throw error;
  }
}

const namesOf = (items) => JSON.stringify(items.map((item) => item.name));

async function openFirst(targets, canvas) {
  const reasons = [];
  for (const target of targets) {
    try {
      return [target, await EXECUTORS[target.name]({ ...target, shaders: PLAN.shaders, canvas })];
    } catch (error) {
      reasons.push(error.message);
    }
  }
  throw new Error(reasons.join("; "));
}

function modelOn(executor, constants, target) {
  let last = Promise.resolve();
  let waiting = 0;
  let runs = 0;
  let disposed = false;
  const dropped = new FinalizationRegistry((value) => value.release());

  const checkUsable = () => {
    if (disposed) throw new Error("the model was disposed");
    executor.checkAlive();
  };

  /** Does some work after all that was asked for earlier, and then releases the values that it needed. */
  const inTurn = (values, work) => {
    waiting++;
    const result = last.then(work).finally(() => {
      releaseAll(values);
      executor.trim();
      if (--waiting === 0 && disposed) executor.close();
    });
    last = result.then(() => {}, () => {});
    return result;
  };

  const keep = (value) => {
    const held = { value: value.retain(), owner: executor };
    const tensor = {
      type: value.type,
      dims: [...value.dims],
      async getData() {
        checkUsable();
        if (!held.value) throw new Error("the tensor was disposed");
        return inTurn([value.retain()], async () => {
          if (!value.data) await executor.read([value]);
          return value.data.slice();
        });
      },
      dispose() {
        dropped.unregister(held);
        held.value?.release();
        held.value = undefined;
      },
    };
    KEPT.set(tensor, held);
    // Its methods hold `held`, so the memory lives as long as the tensor or any of them.
    dropped.register(held, value, held);
    return tensor;
  };

  const compute = async (inputs, kept, targets) => {
    const run = new Run(executor, constants, PLAN.formulas, ++runs);
    const names = PLAN.outputs.map((output) => output.name);
    let values = [];
    try {
      values = await run.firstOf(executor.variant.mains, inputs);
      await run.read(values.filter((_, n) => !kept.includes(names[n]) && !targets.has(names[n])));
      for (const [name, into] of targets) drawPicture(executor, values[names.indexOf(name)], into, name);
      if (targets.size) await run.read([]);
      const results = values.map((value, n) => {
        if (kept.includes(names[n])) return keep(value);
        const { type, dims, data } = value;
        return targets.get(names[n])?.canvas ?? { type, dims: [...dims], data: value.isShared ? data.slice() : data };
      });
      return Object.fromEntries(names.map((name, n) => [name, results[n]]));
    } finally {
      releaseAll(values);
      run.close();
    }
  };

  return {
    ...structuredClone({ format: PLAN.format, inputs: PLAN.inputs, outputs: PLAN.outputs, sizes: PLAN.sizes }),
    target,
    async run(feeds, options) {
      checkUsable();
      checkOptions(options ?? {}, ["keepOnDevice", "into"], "run");
      const kept = [options?.keepOnDevice ?? []].flat();
      const into = Object.entries(options?.into ?? {});
      for (const name of [...kept, ...into.map(([name]) => name)]) {
        if (!PLAN.outputs.some((output) => output.name === name)) {
          throw new TypeError(`the model has no output "${name}", only ${namesOf(PLAN.outputs)}`);
        }
      }
      const targets = new Map(into.map(([name, given]) => [name, readTarget(given, name)]));
      const inputs = captureFeeds(feeds, PLAN, executor);
      return inTurn(inputs, () => compute(inputs, kept, targets));
    },
    dispose() {
      if (!disposed && !waiting) executor.close();
      disposed = true;
    },
  };
}
