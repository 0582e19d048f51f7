// Jobs that feed pictures, and draw outputs. A job's one run has `pixels`: RGBA bytes with their shape.

import { event, pack, packAll, rejection } from "./common.mjs";

const imageDataOf = ({ data, dims }) => new ImageData(new Uint8ClampedArray(data), dims[1], dims[0]);

function canvasOf(imageData, canvas = document.createElement("canvas")) {
  Object.assign(canvas, { width: imageData.width, height: imageData.height });
  canvas.getContext("2d").putImageData(imageData, 0, 0);
  return canvas;
}

function pixelsOf(canvas) {
  const { data, width, height } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return [pack(["pixels", { type: "uint8", dims: [height, width, 4], data: new Uint8Array(data) }])];
}

async function videoOf(canvas) {
  const video = Object.assign(document.createElement("video"), { muted: true, srcObject: canvas.captureStream() });
  const timer = setInterval(() => canvas.getContext("2d").drawImage(canvas, 0, 0), 20);
  await video.play();
  await new Promise((resume) => video.requestVideoFrameCallback(resume)).finally(() => clearInterval(timer));
  return video;
}

export const JOBS = {
  /** The result for each kind of picture. Each is spoilt as soon as `run` returns. */
  async sources(load, [{ pixels }]) {
    const model = await load();
    const imageData = imageDataOf(pixels);
    const image = Object.assign(new Image(3, 2), { src: canvasOf(imageData).toDataURL() });
    await image.decode();
    const pictures = {
      imageData: imageDataOf(pixels),
      image,
      canvas: canvasOf(imageData),
      offscreen: canvasOf(imageData, new OffscreenCanvas(1, 1)),
      bitmap: await createImageBitmap(imageData),
      frame: new VideoFrame(canvasOf(imageData), { timestamp: 0 }),
      video: await videoOf(canvasOf(imageData)),
    };
    const running = Object.entries(pictures).map(async ([name, x]) => {
      const result = model.run({ x });
      x.close?.();
      x.data?.fill(0);
      x.getContext?.("2d").clearRect(0, 0, x.width, x.height);
      return [name, packAll(await result)];
    });
    return Object.fromEntries(await Promise.all(running).finally(model.dispose));
  },

  /** For each pair of options, of the feed and of the target: the output, and what is drawn of it. */
  async pictures(load, [{ pixels }], { options }) {
    const model = await load();
    const results = [];
    for (const [feed, target] of options) {
      const feeds = { x: { image: imageDataOf(pixels), ...feed } };
      const canvas = document.createElement("canvas");
      const { y } = await model.run(feeds, { into: { y: target ? { canvas, ...target } : canvas } });
      if (y !== canvas) throw new Error("the canvas does not stand in the output's place");
      results.push([...packAll(await model.run(feeds)), ...pixelsOf(canvas)]);
    }
    model.dispose();
    return results;
  },

  async wrongPictures(load, [{ pixels }]) {
    const model = await load();
    const image = imageDataOf(pixels);
    const taken = document.createElement("canvas");
    taken.getContext("bitmaprenderer");
    const outcome = {
      size: await rejection(model.run({ x: new ImageData(3, 2) })),
      unloaded: await rejection(model.run({ x: document.createElement("video") })),
      mean: await rejection(model.run({ x: { image, mean: [0, 1] } })),
      misspelt: await rejection(model.run({ x: { image, std: 2 } })),
      url: await rejection(model.run({ x: { image: "cat.png" } })),
      notCanvas: await rejection(model.run({ x: image }, { into: { y: [] } })),
      taken: await rejection(model.run({ x: image }, { into: { y: taken } })),
      afterwards: await rejection(model.run({ x: image })),
    };
    model.dispose();
    return outcome;
  },

  async pictureInWorker(_, [{ pixels }], { folder }) {
    const script = `onmessage = async ({ data }) => {
      const run = async () => {
        const model = await (await import("${new URL(`${folder}/model.mjs`, location)}")).load();
        const { y } = await model.run({ x: data }, { into: { y: new OffscreenCanvas(1, 1) } });
        return y.getContext("2d").getImageData(0, 0, y.width, y.height);
      };
      postMessage(await run().catch(String));
    };`;
    const worker = new Worker(URL.createObjectURL(new Blob([script], { type: "text/javascript" })));
    worker.postMessage(await createImageBitmap(imageDataOf(pixels)));
    const { data } = await event(worker, "message");
    worker.terminate();
    return [typeof data === "string" ? data : pixelsOf(canvasOf(data))];
  },
};
