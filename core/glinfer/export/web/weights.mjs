// Fetches weights. They are one stream of bytes, cut into files that each begin with a header.

const HEADER_BYTES = 32;

export class Weights {
  #wanted = [];

  /** Asks for a span of the stream. `take(bytes, offset)` gets each part of it that lies in one file. */
  want([start, length], take) {
    this.#wanted.push({ start, end: start + length, take });
  }

  /** Fetches the files that hold a wanted span, and the first always. Only two are in memory at once. */
  async load(files, locate, onProgress) {
    const spansIn = ({ start, bytes }) => {
      return this.#wanted.filter((span) => span.start < start + bytes - HEADER_BYTES && span.end > start);
    };
    const needed = files.filter((file, n) => !n || spansIn(file).length);
    const total = needed.reduce((sum, file) => sum + file.bytes, 0);
    let loaded = 0;
    const advance = (bytes) => onProgress?.({ loaded: (loaded += bytes), total });
    const begin = (file) => {
      const reading = file && readFile(file, locate, advance);
      reading?.catch(() => {}); // it is awaited later, unless the file before it fails
      return reading;
    };
    let next = begin(needed[0]);
    for (const [n, file] of needed.entries()) {
      const reading = next;
      next = begin(needed[n + 1]);
      const bytes = (await reading).subarray(HEADER_BYTES);
      for (const { start, end, take } of spansIn(file)) {
        const from = Math.max(start, file.start);
        await take(bytes.subarray(from - file.start, end - file.start), from - start);
      }
    }
  }
}

async function readFile({ name, bytes: length, checksum }, locate, advance) {
  const damaged = () => {
    return new Error(`the weights are cut short, damaged or another export's: is an old ${name} in a cache?`);
  };
  let source = await locate(name);
  let bytes;
  if (source instanceof ArrayBuffer || ArrayBuffer.isView(source)) {
    bytes = new Uint8Array(source.buffer ?? source, source.byteOffset, source.byteLength);
    if (bytes.byteOffset % 8) bytes = bytes.slice();
    if (bytes.length !== length) throw damaged();
    advance(length);
  } else {
    if (!(source instanceof Response)) source = await fetch(source);
    if (!source.ok) throw new Error(`cannot fetch the weights from ${source.url || name}: status ${source.status}`);
    bytes = new Uint8Array(length);
    let filled = 0;
    for (let reader = source.body.getReader(), chunk; (chunk = (await reader.read()).value); filled += chunk.length) {
      if (filled + chunk.length > length) throw (reader.cancel(), damaged());
      bytes.set(chunk, filled);
      advance(chunk.length);
    }
    if (filled !== length) throw damaged();
  }
  if (`${fletcher(new Int32Array(bytes.buffer, bytes.byteOffset, length / 4))}` !== `${checksum}`) throw damaged();
  return bytes;
}

/** Fletcher's checksum over words. `crypto.subtle` would not do, since a page on plain HTTP lacks it. */
function fletcher(words) {
  let sum = 0;
  let sumOfSums = 0;
  for (let i = 0; i < words.length; i++) {
    sum = (sum + words[i]) | 0;
    sumOfSums = (sumOfSums + sum) | 0;
  }
  return [sum, sumOfSums];
}
