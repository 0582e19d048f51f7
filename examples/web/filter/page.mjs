import { load } from "./model/model.mjs";
import { drawScene } from "./scene.mjs";

const [SHORTEST, LONGEST] = [16, 960];
const $ = (id) => document.getElementById(id);
const say = (text) => ($("status").textContent = text);
const explain = (error) => say(($("status").dataset.error = error.message));
const original = $("original");
let source;

async function show(next) {
  await (next.play?.() ?? next.decode());
  source?.pause?.();
  source?.srcObject?.getTracks().forEach((track) => track.stop());
  source = next;
  delete $("status").dataset.error;
}

const video = (settings) => Object.assign(document.createElement("video"), { muted: true, loop: true }, settings);
const camera = async () => show(video({ srcObject: await navigator.mediaDevices.getUserMedia({ video: true }) }));
$("camera").onclick = () => camera().catch(explain);
$("file").onchange = ({ target: { files: [file] } }) => {
  const src = URL.createObjectURL(file);
  show(file.type.startsWith("video") ? video({ src }) : Object.assign(new Image(), { src })).catch(explain);
};
$("easel").onpointermove = ({ offsetX }) => $("easel").style.setProperty("--split", `${offsetX}px`);

function drawSource(seconds) {
  const own = source ? [source.videoWidth ?? source.width, source.videoHeight ?? source.height] : [800, 450];
  const shrink = Math.min(1, LONGEST / Math.max(...own));
  [original.width, original.height] = own.map((side) => Math.max(SHORTEST, Math.floor(side * shrink)));
  if (source) original.getContext("2d").drawImage(source, 0, 0, original.width, original.height);
  else drawScene(original.getContext("2d"), seconds);
}

try {
  const model = await load();
  for (let average; ; ) {
    drawSource((await new Promise(requestAnimationFrame)) / 1000);
    const start = performance.now();
    const [paint, ink, colour] = ["paint", "ink", "colour"].map((id) => [$(id).valueAsNumber]);
    await model.run({ frame: original, paint, ink, colour }, { into: { picture: $("painting") } });
    const spent = performance.now() - start;
    average = 0.8 * (average ?? spent) + 0.2 * spent;
    if (!$("status").dataset.error) say(`${average.toFixed(1)} ms a frame, on ${model.target}`);
  }
} catch (error) {
  explain(error);
}
