// The page of visits.py. It does each job with the export of that name, and gives what happened.

import { unpack } from "./common.mjs";
import { JOBS as FEATURES } from "./features.mjs";
import { JOBS as PICTURES } from "./pictures.mjs";
import { JOBS as VERSION_1 } from "./version1.mjs";

const JOBS = { ...VERSION_1, ...FEATURES, ...PICTURES };

export default async function (jobs) {
  const outcomes = {};
  for (const [name, job] of Object.entries(jobs)) {
    const runs = job.runs.map((feeds) => Object.fromEntries(Object.entries(feeds).map(unpack)));
    const work = import(`./${job.folder}/model.mjs`).then(({ load }) => JOBS[job.kind](load, runs, job));
    outcomes[name] = await work.then((value) => ({ value }), (error) => ({ error: `${error}\n${error.stack}` }));
  }
  return outcomes;
}
