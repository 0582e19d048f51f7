// Checks a run's feeds, and captures them, so that the caller may change them as soon as `run` returns.

import { isPicture, readPicture } from "./pictures.mjs";
import { ARRAYS, Value, isBig, isFloat, releaseAll, sizeOf } from "./values.mjs";

// So many floats decide no shape or branch, so the host needs no copy if the executor can take them at once.
const LARGE = 4096;

/** The value and the executor of each tensor that a run kept on the device. */
export const KEPT = new WeakMap();

export function captureFeeds(feeds, { inputs, sizes }, executor) {
  const names = inputs.map((input) => input.name);
  const given = Object.keys(feeds ?? {});
  const unknown = given.find((name) => !names.includes(name));
  const missing = names.find((name) => !given.includes(name));
  if (unknown !== undefined) throw new TypeError(`the model has no input "${unknown}", only ${JSON.stringify(names)}`);
  if (missing !== undefined) throw new TypeError(`the input "${missing}" is missing`);
  const seen = new Map();
  const values = [];
  try {
    for (const input of inputs) {
      values.push(capture(feeds[input.name], input, executor, (dims) => checkShape(dims, input, sizes, seen)));
    }
  } catch (error) {
    releaseAll(values);
    throw error;
  }
  return values;
}

function capture(feed, input, executor, check) {
  const { name, type } = input;
  if (KEPT.has(feed)) {
    const { value, owner } = KEPT.get(feed);
    if (!value) throw new Error(`the tensor of the input "${name}" was disposed`);
    if (owner !== executor) throw new TypeError(`the input "${name}" is another model's tensor: feed its getData()`);
    if (value.type !== type) throw new TypeError(`the input "${name}" must be ${type}, not ${value.type}`);
    check(value.dims);
    return value.retain();
  }
  if (isPicture(feed) || feed?.image !== undefined) {
    const picture = readPicture(feed, input);
    check(picture.layout.dims);
    return new Value(type, picture.layout.dims, undefined, executor.capture(picture));
  }
  const data = feed?.data ?? feed;
  if (!Array.isArray(data) && !ArrayBuffer.isView(data)) {
    throw new TypeError(`the input "${name}" must be a ${ARRAYS[type].name}`);
  }
  const isFree = input.dims.some((size) => typeof size === "string");
  if (isFree && !feed.dims) throw new TypeError(`the input "${name}" is [${input.dims}]: feed { data, dims }`);
  const dims = isFree ? check(Array.from(feed.dims, Number)) : input.dims;
  if (data.length !== sizeOf(dims) || (feed.dims && `${feed.dims}` !== `${dims}`)) {
    const found = feed.dims ? `${data.length} in [${feed.dims}]` : data.length;
    throw new RangeError(`the input "${name}" takes ${sizeOf(dims)} elements in the shape [${dims}], not ${found}`);
  }
  if (executor.captureArray && type === "float32" && data instanceof Float32Array && data.length >= LARGE) {
    return new Value(type, dims, undefined, executor.captureArray(data));
  }
  return new Value(type, dims, copyOf(data, input));
}

/** `seen` has the size that each named axis had in the inputs before this one. */
function checkShape(dims, input, sizes, seen) {
  const subject = `the input "${input.name}"`;
  const fits = (size, axis) => (typeof size === "string" ? Number.isInteger(dims[axis]) : size === dims[axis]);
  if (dims.length !== input.dims.length || !input.dims.every(fits)) {
    throw new RangeError(`${subject} must have the shape [${input.dims}], not [${dims}]`);
  }
  input.dims.forEach((name, axis) => {
    if (typeof name !== "string") return;
    const { low, high } = sizes.find((range) => range.name === name);
    const found = `the size "${name}" is ${dims[axis]} in ${subject}`;
    if (dims[axis] < low || dims[axis] > high) throw new RangeError(`${found}, and must lie in ${low}..${high}`);
    const [size, other] = seen.get(name) ?? [dims[axis], subject];
    if (size !== dims[axis]) throw new RangeError(`${found}, but ${size} in ${other}`);
    seen.set(name, [size, other]);
  });
  return dims;
}

function copyOf(data, { name, type }) {
  const Typed = ARRAYS[type];
  if (data instanceof Typed && type !== "bool") return new Typed(data);
  // Such an array more likely holds raw pixels or the bits of half floats than the numbers that are meant.
  if (isFloat(type) && !Array.isArray(data) && !data.constructor.name.startsWith("Float")) {
    throw new TypeError(`the input "${name}" must be a ${Typed.name}, not a ${data.constructor.name}`);
  }
  const converted = new Typed(data.length);
  for (let i = 0; i < data.length; i++) {
    const x = data[i];
    let fits = ["number", "bigint", "boolean"].includes(typeof x) && (isFloat(type) || Number.isInteger(Number(x)));
    if (fits) converted[i] = isBig(type) ? BigInt(x) : Number(x);
    fits &&= isFloat(type) || (converted[i] == x && (type !== "bool" || x <= 1));
    if (!fits) throw new RangeError(`element ${i} of the input "${name}" is not a value of ${type}`);
  }
  return converted;
}
