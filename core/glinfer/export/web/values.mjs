// Tensors as the runtime holds them, and the formulas of their sizes.

export const ARRAYS = {
  bool: Uint8Array, int8: Int8Array, uint8: Uint8Array, int16: Int16Array, uint16: Uint16Array, int32: Int32Array,
  uint32: Uint32Array, int64: BigInt64Array, uint64: BigUint64Array, float32: Float32Array, float64: Float64Array,
};

export const sizeOf = (dims) => dims.reduce((a, b) => a * b, 1);
export const isBig = (type) => type.endsWith("int64");
export const isFloat = (type) => type.startsWith("float");

/** A tensor, in `data` on the host, in an executor's `memory`, or both. Its last user frees the memory. */
export class Value {
  #users = 1;

  constructor(type, dims, data, memory) {
    Object.assign(this, { type, dims, memory, data: data ?? (sizeOf(dims) ? undefined : new ARRAYS[type]()) });
  }

  /** On a device, elements lie row-major, and each takes at least 32 bits. */
  get Words() {
    const Typed = ARRAYS[this.type];
    return Typed.BYTES_PER_ELEMENT < 4 ? Int32Array : Typed;
  }

  get deviceBytes() {
    return sizeOf(this.dims) * this.Words.BYTES_PER_ELEMENT;
  }

  /** The host's data in the device's layout. */
  toWords() {
    return this.data instanceof this.Words ? this.data : new this.Words(this.data);
  }

  /** Takes an ArrayBuffer in the device's layout as the host's data. */
  fromWords(buffer) {
    const words = new this.Words(buffer, 0, sizeOf(this.dims));
    this.data = words instanceof ARRAYS[this.type] ? words : new ARRAYS[this.type](words);
  }

  /** Its first elements, in another shape. The result takes over the caller's hold on it. */
  prefix(dims) {
    const memory = { ...this.memory, free: () => this.release() };
    if (this.memory) return new Value(this.type, dims, undefined, memory);
    return new Value(this.type, dims, this.data.slice(0, sizeOf(dims)));
  }

  get isShared() {
    return this.#users > 1;
  }

  retain() {
    this.#users++;
    return this;
  }

  release() {
    if (--this.#users === 0) this.memory?.free();
  }
}

export const releaseAll = (values) => values.forEach((value) => value?.release());

const OPERATORS = {
  "+": (...terms) => terms.reduce((a, b) => a + b),
  "*": (...factors) => sizeOf(factors),
  "//": (a, b) => (b ? Math.floor(a / b) : 0),
  "==": (a, b) => +(a === b),
  "!=": (a, b) => +(a !== b),
  "<": (a, b) => +(a < b),
  "<=": (a, b) => +(a <= b),
  min: Math.min,
  max: Math.max,
};

/** A function that evaluates formulas for some symbols. A formula is a number, or `[n]` for row n of `table`. */
export function evaluator(table, symbols) {
  const known = new Map();
  const at = (formula) => {
    if (typeof formula !== "object") return Number(formula);
    const [row] = formula;
    if (!known.has(row)) {
      const [operator, ...operands] = table[row];
      known.set(row, operator === "symbol" ? symbols[operands[0]] : OPERATORS[operator](...operands.map(at)));
    }
    return known.get(row);
  };
  return Object.assign(at, { key: `${symbols}` });
}
