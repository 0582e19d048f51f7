"""Score the rows of an .npy file on a local Dask cluster, with a GPU for each worker.

The model takes a batch of rows as its one input, and its first output is saved. Needs the `dask` extra.

    python examples/score_with_dask.py model.onnx images.npy scores.npy --devices 0 1
"""

import argparse

import numpy as np
from distributed import Client, LocalCluster, WorkerPlugin, get_worker

import glinfer

LOOPBACK = "127.0.0.1"


class SessionOnEachWorker(WorkerPlugin):
    """Opens the model once in each worker, on that worker's own device."""

    name = "glinfer"

    def __init__(self, model, backend, devices):
        self.model, self.backend, self.devices = model, backend, devices

    def setup(self, worker):
        device = self.devices[worker.name]  # a local cluster numbers its workers from 0
        self.session = glinfer.InferenceSession(self.model, backend=self.backend, device=device)

    def teardown(self, worker):
        self.session.close()


def score(path, rows):
    """Each worker reads its own rows, so the data set never passes through the scheduler."""
    session = get_worker().plugins["glinfer"].session
    batch = np.load(path, mmap_mode="r")[rows]
    return session.run(None, {session.get_inputs()[0].name: batch})[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("scores")
    parser.add_argument("--devices", nargs="+", default=[None], help="one for each worker: see `glinfer devices`")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--batch", type=int, default=32)
    arguments = parser.parse_args()

    count = len(np.load(arguments.data, mmap_mode="r"))
    cluster = LocalCluster(
        n_workers=len(arguments.devices),
        threads_per_worker=1,
        host=LOOPBACK,
        # Without the dashboard the scheduler still serves HTTP, by default on every interface.
        scheduler_kwargs={"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"},
    )
    with cluster, Client(cluster) as client:
        client.register_plugin(SessionOnEachWorker(arguments.model, arguments.backend, arguments.devices))
        starts = range(0, count, arguments.batch)
        parts = [client.submit(score, arguments.data, slice(start, start + arguments.batch)) for start in starts]
        np.save(arguments.scores, np.concatenate(client.gather(parts)))
    print(f"scored {count} rows on {len(arguments.devices)} workers")


if __name__ == "__main__":
    main()
