// How a picture corresponds to a tensor. An executor moves the pixels, as a layout says:
// { width, height, channels, planar, gain, bias }, where each channel becomes `x * gain + bias` on its way.

const CANVASES = ["HTMLCanvasElement", "OffscreenCanvas"];
const PICTURES = [...CANVASES, "HTMLImageElement", "HTMLVideoElement", "ImageData", "ImageBitmap", "VideoFrame"];
// Not instanceof: a Worker lacks some of the classes, and a frame has its own.
const classOf = (object) => Object.prototype.toString.call(object).slice(8, -1);

export const isPicture = (feed) => PICTURES.includes(classOf(feed));

export function checkOptions(options, known, subject) {
  const unknown = Object.keys(options).find((name) => !known.includes(name));
  if (unknown !== undefined) throw new TypeError(`${subject} has no option "${unknown}", only ${known.join(", ")}`);
}

/** The shapes in which a model of some rank can see a picture, in the order in which they are tried. */
function* formsOf(rank, width, height) {
  if (rank === 2) yield { dims: [height, width], width, height, channels: 1, planar: true };
  for (let channels = 4; channels && rank > 2; channels--) {
    const batch = Array(rank - 3).fill(1);
    yield { dims: [...batch, channels, height, width], width, height, channels, planar: true };
    yield { dims: [...batch, height, width, channels], width, height, channels, planar: false };
  }
}

/** The form that has a shape's own height and width. */
function formOf(dims) {
  const [a, b, c] = [undefined, ...dims].slice(-3);
  const forms = [...formsOf(dims.length, c, b), ...formsOf(dims.length, b, a)];
  return forms.find((form) => `${form.dims}` === `${dims}`);
}

/** Four numbers, from one for all channels or one for each. */
function perChannel(given, channels, subject) {
  const numbers = typeof given === "number" ? Array(channels).fill(given) : Array.from(given ?? []);
  if (numbers.length !== channels || !numbers.every(Number.isFinite)) {
    throw new TypeError(`${subject} must be a number, or one for each of ${channels} channels`);
  }
  return [...numbers, 1, 1, 1].slice(0, 4);
}

/** A feed's picture with its own size, and the layout of the tensor that it becomes. */
export function readPicture(feed, { name, type, dims }) {
  const options = isPicture(feed) ? { image: feed } : feed;
  const { image, resize, mean = 0, scale = 1 } = options;
  const subject = `the input "${name}"`;
  checkOptions(options, ["image", "resize", "mean", "scale"], subject);
  if (!isPicture(image)) {
    const kinds = "an image, a video, a canvas, ImageData, an ImageBitmap or a VideoFrame";
    throw new TypeError(`the image of ${subject} must be ${kinds}`);
  }
  if (type !== "float32") throw new TypeError(`${subject} is ${type}, and a picture is a tensor of floats`);
  const width = image.naturalWidth ?? image.videoWidth ?? image.displayWidth ?? image.width;
  const height = image.naturalHeight ?? image.videoHeight ?? image.displayHeight ?? image.height;
  if (!width || !height || image.complete === false || image.readyState < 2) {
    throw new Error(`the picture of ${subject} is empty, closed or not loaded yet`);
  }
  const size = resize === true ? formOf(dims) : resize || { width, height };
  if (![size?.width, size?.height].every((n) => Number.isInteger(n) && n > 0)) {
    throw new TypeError(`resize must be { width, height } for ${subject}, whose shape is [${dims}]`);
  }
  const fits = (form) => form.dims.every((n, axis) => typeof dims[axis] !== "number" || dims[axis] === n);
  const form = [...formsOf(dims.length, size.width, size.height)].find(fits);
  if (!form) {
    const cure = resize || !formOf(dims) ? "" : ": feed { image, resize: true }";
    throw new RangeError(`a picture of ${size.width} x ${size.height} does not fit ${subject}, [${dims}]${cure}`);
  }
  const gain = perChannel(scale, form.channels, `the scale of ${subject}`);
  const bias = perChannel(mean, form.channels, `the mean of ${subject}`).map((x, n) => -x * gain[n]);
  return { image, width, height, layout: { ...form, gain, bias } };
}

/** One of `into`'s targets, checked. */
export function readTarget(target, name) {
  const options = CANVASES.includes(classOf(target)) ? { canvas: target } : target;
  const subject = `the target of "${name}"`;
  if (!CANVASES.includes(classOf(options?.canvas))) throw new TypeError(`${subject} must be a canvas`);
  checkOptions(options, ["canvas", "mean", "scale"], subject);
  const context = options.canvas.getContext("2d");
  if (!context) throw new TypeError(`${subject} already has a context that is not "2d"`);
  return { ...options, context };
}

/** Has the executor render a value on a canvas of its own, and copies that to the caller's. */
export function drawPicture(executor, value, { canvas, context, mean = 0, scale = 1 }, name) {
  const form = value.type === "float32" && value.deviceBytes && formOf(value.dims);
  if (!form) throw new RangeError(`the output "${name}" is not a picture: it is ${value.type} [${value.dims}]`);
  const gain = perChannel(scale, form.channels, `the scale of "${name}"`).map((x) => 1 / x);
  const bias = perChannel(mean, form.channels, `the mean of "${name}"`);
  const rendered = executor.render(value, { ...form, gain, bias });
  // Setting a size also clears the canvas, and the transform and the clip of its context.
  Object.assign(canvas, { width: form.width, height: form.height });
  context.drawImage(rendered, 0, 0);
  return canvas;
}
