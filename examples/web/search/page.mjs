import { load } from "./model/model.mjs";
import { tokenize } from "./wordpiece.mjs";

const SHOWN = 7;
const $ = (id) => document.getElementById(id);
const say = (text) => ($("status").textContent = text);
const explain = (error) => say(error.message);
const onProgress = ({ loaded, total }) => say(`Loading the model: ${Math.floor((100 * loaded) / total)}%`);

async function main() {
  const vocabulary = new Map(Object.entries(await (await fetch("vocabulary.json")).json()));
  const model = await load({ onProgress });
  let lines = [];
  let isBusy = false;

  /** A unit vector: the mean of the vectors of a text's tokens. */
  async function embed(text) {
    const ids = tokenize(text, vocabulary, model.sizes[0].high);
    const feed = (data) => ({ data, dims: [1, ids.length] });
    const [attention_mask, token_type_ids] = [1, 0].map((n) => feed(ids.map(() => n)));
    const outputs = await model.run({ input_ids: feed(ids), attention_mask, token_type_ids });
    const { data, dims } = outputs.last_hidden_state;
    const sum = new Float32Array(dims[2]);
    data.forEach((x, i) => (sum[i % sum.length] += x));
    const length = Math.hypot(...sum);
    return sum.map((x) => x / length);
  }

  function item({ text, score }) {
    const element = Object.assign(document.createElement("li"), { textContent: text });
    element.style.setProperty("--score", `${Math.max(100 * score, 0)}%`);
    element.dataset.score = score.toFixed(2);
    return element;
  }

  /** Keys that come during a search are taken together by the next. */
  async function search() {
    if (isBusy) return;
    isBusy = true;
    const [text, start] = [$("query").value, performance.now()];
    const query = await embed(text).finally(() => (isBusy = false));
    const likeness = (vector) => vector.reduce((sum, x, i) => sum + x * query[i], 0);
    const scored = lines.map(({ text, vector }) => ({ text, score: likeness(vector) }));
    $("results").replaceChildren(...scored.sort((a, b) => b.score - a.score).slice(0, SHOWN).map(item));
    say(`${lines.length} lines in ${(performance.now() - start).toFixed(0)} ms, on ${model.target}`);
    if (text !== $("query").value) await search();
  }

  async function index(file) {
    const texts = (await file.text()).split("\n").filter((line) => line.trim());
    const own = (lines = []);
    for (const text of texts) {
      if (own !== lines) return;
      say(`Reading line ${own.length + 1} of ${texts.length}`);
      own.push({ text, vector: await embed(text) });
    }
    await search();
  }

  $("query").oninput = () => search().catch(explain);
  $("file").onchange = ({ target }) => index(target.files[0]).catch(explain);
  for (const hint of $("hints").querySelectorAll("button")) {
    hint.onclick = () => Object.assign($("query"), { value: hint.textContent }).oninput();
  }
  await index(await fetch("proverbs.txt"));
}

main().catch(explain);
