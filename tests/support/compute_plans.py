"""Runs a model on a compute backend, and shows what it was planned as."""

import glinfer

LARGE_GPU = {"cores": 132}


def run(backend, model, all_feeds, **options):
    """The outputs for each set of feeds, and the last plan."""
    with glinfer.InferenceSession(model, backend=backend, host_fallback=False, **options) as session:
        plans = []
        session._context.watcher = lambda plan, *_: plans.append(plan)
        return [output for feeds in all_feeds for output in session.run(None, feeds)], plans[-1]
