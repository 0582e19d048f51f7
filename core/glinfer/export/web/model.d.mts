export interface Tensor<Data> {
  type: string;
  dims: number[];
  /** Row-major, and the caller's to keep. */
  data: Data;
}

/** An output that stayed on the GPU. A later run of the same model takes it as a feed. */
export interface DeviceTensor<Data> {
  readonly type: string;
  readonly dims: readonly number[];
  /** Copies it to a new array. */
  getData(): Promise<Data>;
  /** Frees its memory now, and not when it is collected. Runs that were already given it still finish. */
  dispose(): void;
}

type Elements<Data> = Data | readonly (number | bigint | boolean)[];

/** A flat array, or an earlier result. */
export type Feed<Data> = Elements<Data> | { data: Elements<Data>; dims?: readonly number[] } | DeviceTensor<Data>;

/** The feed of an input that has a free axis. */
export type ShapedFeed<Data> = { data: Elements<Data>; dims: readonly number[] } | DeviceTensor<Data>;

/** A channel of a picture runs from 0 to 1. In the tensor it is `(channel - mean) * scale`. */
export interface Normalization {
  mean?: number | readonly number[];
  scale?: number | readonly number[];
}

export interface PictureFeed extends Normalization {
  image: TexImageSource;
  /** Stretches the picture to a size. With `true`, that is the input's own. */
  resize?: boolean | { width: number; height: number };
}

export type Picture = TexImageSource | PictureFeed;

type Canvas = Extract<TexImageSource, { getContext: unknown }>;

export interface CanvasTarget extends Normalization {
  canvas: Canvas;
}

export interface Inputs {
$inputs
}

export interface Outputs {
$outputs
}

export interface Signature<Name> {
  name: Name;
  type: string;
  /** A free axis of an input is given by its name. A size of an output that varies is null. */
  dims: $size[];
}

export interface RunOptions<Kept extends keyof Outputs, Drawn extends keyof Outputs> {
  keepOnDevice?: readonly Kept[];
  /** Canvases to draw outputs on. Each takes its output's size, and stands in its place among the results. */
  into?: { [Name in Drawn]: Canvas | CanvasTarget };
}

export type Results<Kept extends keyof Outputs, Drawn extends keyof Outputs> = {
  [Name in keyof Outputs]: Name extends Kept
    ? DeviceTensor<Outputs[Name]["data"]>
    : Name extends Drawn
      ? Canvas
      : Outputs[Name];
};

export type Target = $targets;

export interface Model {
  /** The version of the export's format. */
  readonly format: number;
  /** The target that `load` chose. */
  readonly target: Target;
  readonly inputs: readonly Signature<keyof Inputs>[];
  readonly outputs: readonly Signature<keyof Outputs>[];
  /** The range of each free axis. */
  readonly sizes: readonly { name: string; low: number; high: number }[];
  /** Captures the feeds at once, and runs after any earlier call. Rejects if a feed is wrong or the device is lost. */
  run<Kept extends keyof Outputs = never, Drawn extends keyof Outputs = never>(
    feeds: Inputs,
    options: RunOptions<Kept, Drawn>,
  ): Promise<Results<Kept, Drawn>>;
  run(feeds: Inputs): Promise<Outputs>;
  /** Frees the GPU's memory, once the runs that have begun are over. */
  dispose(): void;
}

export type WeightsSource = string | URL | ArrayBuffer | ArrayBufferView | Response;

export interface LoadOptions {
  /** Where `weights.bin` is, or its bytes, or a function that gives any file of weights. By default they lie beside the module. */
  weights?: WeightsSource | ((file: string) => WeightsSource | Promise<WeightsSource>);
  /** A canvas for the model's WebGL context alone. The default is a new one. */
  canvas?: Canvas;
  /** One of the export's targets. The default is the first that this browser runs. */
  target?: Target;
  /** Is told how many bytes of weights have arrived. */
  onProgress?: (progress: { loaded: number; total: number }) => void;
}

export function load(options?: LoadOptions): Promise<Model>;
