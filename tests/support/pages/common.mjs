// Arrays on their way to and from Python, and small helpers for the jobs.

const ARRAYS = {
  bool: Uint8Array, int8: Int8Array, uint8: Uint8Array, int32: Int32Array, uint32: Uint32Array, int64: BigInt64Array,
  uint64: BigUint64Array, float32: Float32Array,
};

/** A flat array, or `{ data, dims }` if the shape was sent. */
export const unpack = ([name, [type, text, dims]]) => {
  const data = new ARRAYS[type](Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer);
  return [name, dims ? { data, dims } : data];
};

export const pack = ([name, { type, dims, data }]) => {
  if (!(data instanceof ARRAYS[type])) throw new Error(`${name} is a ${data.constructor.name}`);
  const bytes = new Uint8Array(data.buffer);
  let text = "";
  for (let i = 0; i < bytes.length; i += 8192) text += String.fromCharCode(...bytes.subarray(i, i + 8192));
  return [name, [type, dims, btoa(text)]];
};

export const packAll = (outputs) => Object.entries(outputs).map(pack);
export const rejection = (promise) => promise.then(() => "it did not reject", (error) => error.message);
export const event = (target, name) => new Promise((resolve) => target.addEventListener(name, resolve, { once: true }));

/** Calls `listener` before each call of an object's function. Returns a function that ends this. */
export function spy(object, name, listener) {
  const real = object[name];
  object[name] = function (...call) {
    listener.apply(this, call);
    return real.apply(this, call);
  };
  return () => (object[name] = real);
}
