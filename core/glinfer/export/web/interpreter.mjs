// Runs a compiled model: calls of plans, branches and loops, over numbered values.

import { ARRAYS, Value, evaluator, isBig, releaseAll, sizeOf } from "./values.mjs";

const filled = (type, dims, number) => new Value(type, dims, ARRAYS[type].of(isBig(type) ? BigInt(number) : number));

/** The values of a call do not fit its plan. */
class Misfit extends RangeError {}

/** One run. Its methods borrow the values that they are given, and their callers release those that they return. */
export class Run {
  constructor(executor, constants, formulas, number) {
    Object.assign(this, { executor, formulas, number, draws: 0, values: new Map(constants), checks: [] });
  }

  /** Waits for the device and brings values to the host. Indices that it computed are checked on the same trip. */
  async read(values) {
    const checks = this.checks.splice(0);
    try {
      const wanted = new Set([...values, ...checks.map((check) => check.indices)]);
      await this.executor.read([...wanted].filter((value) => !value.data));
      checks.forEach(checkRange);
    } finally {
      releaseAll(checks.map((check) => check.indices));
    }
  }

  async scalar(value) {
    if (!value.data) await this.read([value]);
    return Number(value.data[0]);
  }

  close() {
    releaseAll(this.checks.splice(0).map((check) => check.indices));
  }

  get = (number) => this.values.get(number);

  async block({ inputs, steps, outputs }, given) {
    const made = [];
    inputs.forEach((number, n) => this.values.set(number, given[n]));
    try {
      for (const step of steps) {
        const results = await this[step.kind](step);
        step.outputs.forEach((number, n) => this.values.set(number, results[n]));
        made.push(...results);
      }
      return outputs.map((number) => this.get(number).retain());
    } finally {
      releaseAll(made);
    }
  }

  /** Runs the first of some blocks in which every call fits its plan. */
  async firstOf([block, ...others], given) {
    try {
      return await this.block(block, given);
    } catch (error) {
      if (error instanceof Misfit && others.length) return this.firstOf(others, given);
      throw error;
    }
  }

  draw({ length }) {
    const words = new Uint32Array(length);
    words.set([...crypto.getRandomValues(new Uint32Array(2)), this.number, ++this.draws]);
    return [new Value("uint32", [length], words)];
  }

  async branch({ condition, then, otherwise }) {
    return this.block((await this.scalar(this.get(condition))) ? then : otherwise, []);
  }

  async loop({ trips, condition, state: initial, body, counterShapes, emptyStacks }) {
    const most = trips === null ? Infinity : await this.scalar(this.get(trips));
    let goesOn = condition === null || (await this.scalar(this.get(condition)));
    let state = initial.map((number) => this.get(number).retain());
    const stacks = emptyStacks.map(() => []);
    try {
      for (let trip = 0; goesOn && trip < most; trip++) {
        const counters = [filled("int64", counterShapes[0], trip), filled("bool", counterShapes[1], 1)];
        const [again, ...results] = await this.block(body, [...counters, ...state]).finally(() => releaseAll(counters));
        releaseAll(state);
        state = results.splice(0, state.length);
        results.forEach((row, n) => stacks[n].push(row));
        try {
          goesOn = condition === null || (await this.scalar(again));
        } finally {
          again.release();
        }
      }
      if (stacks.length) await this.read(stacks.flat());
      const stacked = stacks.map((rows, n) => stack(rows, emptyStacks[n]));
      return [...state.map((value) => value.retain()), ...stacked];
    } finally {
      releaseAll([...state, ...stacks.flat()]);
    }
  }

  async call({ plan: number, inputs: numbers }) {
    const inputs = numbers.map(this.get);
    const plan = this.executor.variant.plans[number];
    const at = await this.fit(plan, inputs);
    const shapes = new Map();
    let computed = [];
    const take = (source) => {
      if ("argument" in source) return inputs[source.argument].retain();
      if ("computed" in source) return computed[source.computed].retain();
      if ("constant" in source) return this.get(source.constant).retain();
      if ("prefix" in source) return take(source.prefix).prefix(shapes.get(source));
      // A constant that a double cannot hold is given as text.
      const element = (x) => (isBig(source.type) ? BigInt(typeof x === "string" ? x : at(x)) : at(x));
      return new Value(source.type, source.dims.map(at), ARRAYS[source.type].from(source.elements, element));
    };
    const check = ({ label, indices: source, low, high }) => {
      const pending = { label, indices: take(source), low: at(low), high: at(high) };
      if (!pending.indices.data) return this.checks.push(pending);
      pending.indices.release();
      checkRange(pending);
    };
    plan.checks.filter(({ indices }) => !("computed" in indices)).forEach(check);
    try {
      if (plan.program !== null) {
        computed = this.executor.run(plan.program, at, plan.arguments.map((n) => inputs[n]));
      }
      plan.checks.filter(({ indices }) => "computed" in indices).forEach(check);
      for (const source of plan.results.filter((result) => result?.prefix)) {
        const size = take(source.size);
        const count = await this.scalar(size).finally(() => size.release());
        shapes.set(source, source.dims.map((formula, axis) => (axis === source.axis ? count : at(formula))));
      }
      return plan.results.map((source) => source && take(source));
    } finally {
      releaseAll(computed);
    }
  }

  /** An evaluator of a plan's formulas, if its patterns and guards hold. */
  async fit(plan, inputs) {
    const unread = inputs.filter((value, n) => plan.inputs[n].elements && !value.data);
    if (unread.length) await this.read(unread);
    const sizes = inputs.flatMap(({ dims, data }, n) => {
      return plan.inputs[n].elements ? [...dims, ...Array.from(data, Number)] : dims;
    });
    const wanted = plan.inputs.flatMap(({ dims, elements }) => [...dims, ...(elements ?? [])]);
    const at = evaluator(this.formulas, plan.symbols.map((place) => sizes[place]));
    const fits = wanted.length === sizes.length && wanted.every((formula, n) => at(formula) === sizes[n]);
    if (fits && plan.guards.every(at)) return at;
    const shapes = inputs.map(({ dims, data }) => (data?.length <= 8 ? `[${dims}] holding ${data}` : `[${dims}]`));
    throw new Misfit(`the model cannot run on values of these sizes: ${[...new Set(shapes)].join("; ")}`);
  }
}

function checkRange({ label, indices, low, high }) {
  const index = indices.data.find((x) => x < low || x > high);
  if (index !== undefined) {
    throw new RangeError(`${label}: the index ${index} is out of range: it must lie in ${low}..${high}`);
  }
}

function stack(rows, empty) {
  if (!rows.length) return new Value(empty.type, empty.dims);
  const [{ type, dims }] = rows;
  const data = new ARRAYS[type](rows.length * sizeOf(dims));
  rows.forEach((row, n) => {
    if (`${row.dims}` !== `${dims}`) throw new RangeError(`a loop cannot stack rows of [${dims}] and [${row.dims}]`);
    data.set(row.data, n * row.data.length);
  });
  return new Value(type, [rows.length, ...dims], data);
}
