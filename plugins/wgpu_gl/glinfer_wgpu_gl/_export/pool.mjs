// Recycles GPU buffers. Commands are submitted before a buffer comes back, so the queue's order keeps its uses apart.

const IDLE_RUNS = 4;

export class Pool {
  idle = [];
  made = 0;
  runs = 0;

  constructor(device, usage, pieceBytes) {
    Object.assign(this, { device, usage, pieceBytes });
  }

  /** The best fit, and the oldest of those, so that a run which repeats gets the same buffers and bind groups. */
  take(bytes) {
    const size = Math.ceil(Math.max(bytes, 256) / 16) * 16;
    const place = this.idle.findIndex((buffer) => buffer.size >= size);
    if (place >= 0 && this.idle[place].size <= 4 * size) return this.idle.splice(place, 1)[0];
    const step = 2 ** (Math.floor(Math.log2(size)) - 3); // room for a cache to grow
    const roomy = Math.min(Math.ceil(size / step) * step, this.pieceBytes);
    return Object.assign(this.device.createBuffer({ size: roomy, usage: this.usage }), { serial: this.made++ });
  }

  give(buffer) {
    buffer.lastRun = this.runs;
    const place = this.idle.findIndex((other) => (other.size - buffer.size || other.serial - buffer.serial) > 0);
    this.idle.splice(place < 0 ? this.idle.length : place, 0, buffer);
  }

  /** The memory of a tensor: a buffer for each piece that one binding holds. */
  memory(bytes) {
    const pieces = spansOf(bytes, this.pieceBytes).map(([, length]) => this.take(length));
    return { pieces, free: () => pieces.splice(0).forEach((buffer) => this.give(buffer)) };
  }

  /** Ends a run, and destroys the buffers that the last few did not need. */
  trim() {
    const oldest = ++this.runs - IDLE_RUNS;
    this.idle = this.idle.filter((buffer) => buffer.lastRun >= oldest || buffer.destroy());
  }
}

/** The start and the length of each piece of some bytes. There is always one. */
export function spansOf(bytes, pieceBytes) {
  const length = Math.ceil(bytes / pieceBytes) || 1;
  return Array.from({ length }, (_, n) => [n * pieceBytes, Math.min(pieceBytes, bytes - n * pieceBytes)]);
}
