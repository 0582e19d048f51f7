// Uses the declarations of an export of examples/web/painting.py as a page would. It is never run.

import { type DeviceTensor, load } from "./filter/model/model.mjs";

const model = await load({ target: "webgpu", onProgress: ({ loaded, total }) => console.log(loaded / total) });
const settings = { paint: [1], ink: new Float32Array(1), colour: { data: [1], dims: [1] } };
const [video, canvas] = [document.createElement("video"), document.createElement("canvas")];

export const data: Float32Array = (await model.run({ ...settings, frame: video })).picture.data;
await model.run({ ...settings, frame: { image: video, resize: true, mean: 0.5 } }, { into: { picture: canvas } });
const outputs = await model.run({ ...settings, frame: { data, dims: [1, 3, 16, 16] } }, { keepOnDevice: ["picture"] });
const kept: DeviceTensor<Float32Array> = outputs.picture;
await model.run({ ...settings, frame: kept });

// @ts-expect-error: an input is missing
await model.run(settings);
// @ts-expect-error: an input with free axes needs its dims
await model.run({ ...settings, frame: data });
// @ts-expect-error: there is no such output
await model.run({ ...settings, frame: video }, { keepOnDevice: ["other"] });
// @ts-expect-error: a kept tensor has no array
console.log(outputs.picture.data);
// @ts-expect-error: the export has no such target
await load({ target: "webgl1" });
