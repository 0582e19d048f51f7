export interface Tensor<Data> {
  type: string;
  dims: number[];
  /** Row-major, and the caller's to keep. */
  data: Data;
}

/** A flat array, or an earlier result. */
export type Feed<Data> = Data | readonly (number | bigint | boolean)[] | { data: Data; dims?: readonly number[] };

export interface Inputs {
$inputs
}

export interface Outputs {
$outputs
}

export interface Signature<Name> {
  name: Name;
  type: string;
  dims: number[];
}

export interface Model {
  /** The version of the export's format. */
  readonly format: number;
  readonly inputs: readonly Signature<keyof Inputs>[];
  readonly outputs: readonly Signature<keyof Outputs>[];
  /** Rejects if an input is wrong or the context is lost. */
  run(feeds: Inputs): Promise<Outputs>;
  /** Frees the GPU's memory. */
  dispose(): void;
}

export interface LoadOptions {
  /** Where the weights are, or their bytes. The default is `weights.bin` beside the module. */
  weights?: string | URL | ArrayBuffer | ArrayBufferView;
  /** A canvas for the model alone to use. The default is a new one. */
  canvas?: HTMLCanvasElement | OffscreenCanvas;
}

export function load(options?: LoadOptions): Promise<Model>;
