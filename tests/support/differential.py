"""Compares a random graph with onnxruntime. GLINFER_TEST_SEEDS=1000:3000 chooses other seeds."""

import os

import numpy as np
import onnx.printer

import glinfer

CHOSEN = os.environ.get("GLINFER_TEST_SEEDS")
SEEDS = range(*map(int, CHOSEN.split(":"))) if CHOSEN else range(4)


def compare(backend, graph, **options):
    try:
        with glinfer.InferenceSession(graph.model, backend=backend, host_fallback=False, **options) as session:
            for feeds, expected in zip(graph.feeds, graph.expected, strict=True):
                for got, want in zip(session.run(None, feeds), expected, strict=True):
                    if want.dtype.kind == "f":
                        margin = 5e-5 * np.abs(want).max(initial=1)
                        np.testing.assert_allclose(got, want, rtol=0, atol=margin, strict=True)
                    else:
                        np.testing.assert_array_equal(got, want, strict=True)
    except Exception as error:
        error.add_note(onnx.printer.to_text(graph.model.graph))
        raise
