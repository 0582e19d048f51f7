"""Small transformers in the forms that exporters write: their steps, and their plans as the length changes."""

import numpy as np
import pytest

import glinfer
from support.models import assert_close, onnxruntime_run
from support.planned import count_steps, schedules_of
from support.transformers import CACHE, DECODERS, ENCODER, HEADS, LAYERS, tokens


def test_an_encoder_layer_is_four_products_an_attention_and_two_norms():
    (schedule,) = schedules_of(ENCODER, tokens(7, 7))
    counts = count_steps(schedule)
    assert counts.pop("Map") <= 3  # the ids, the embeddings and the mask, once for all layers
    assert counts == {"MatMul": 4 * LAYERS, "Attention": LAYERS, "Norm": 2 * LAYERS}


class Work:
    """Counts a session's plans, its runs of plans and its device's compiled shaders, from now on."""

    def __init__(self, session):
        self._context, self.replays = session._context, []
        self._context.watcher = lambda loaded, *_: self.replays.append(loaded)
        self._plans, self._compiled = self._context.plans_made, self._compiled_so_far()

    def _compiled_so_far(self):
        device = self._context.device
        return 0 if device.info.kind == "host" else device.call(device.describe)["programs_compiled"]

    def assert_one_replay_for_each_of_a_hundred(self):
        assert len(self.replays) == 100
        assert self._context.plans_made - self._plans <= 5
        # A size that was printed into a shader would compile one for each run.
        new = [loaded.stage.plan.program for loaded in set(self.replays) - {self.replays[0]}]
        assert self._compiled_so_far() - self._compiled <= sum(len(program.shaders) for program in new if program)


@pytest.mark.parametrize("backend", ["numpy", "gl", "webgl2"], indirect=True)
def test_an_encoder_plans_little_for_new_lengths(backend):
    lengths = [12, 30, 21, 22, *np.random.default_rng(0).permutation(range(32, 131))]
    with glinfer.InferenceSession(ENCODER, backend=backend, host_fallback=False) as session:
        for count, length in enumerate(lengths):
            if count == 3:
                work = Work(session)
            feeds = tokens(length, length, batch=1)
            feeds["mask"][:, -3:] = 0
            got = session.run(None, feeds)
            if count % 20 == 2:
                assert_close(got, onnxruntime_run(ENCODER, feeds), 1e-4)
        work.assert_one_replay_for_each_of_a_hundred()


@pytest.mark.parametrize("backend", ["numpy", "gl", "webgl2"], indirect=True)
@pytest.mark.parametrize("form", DECODERS)
def test_a_decoder_plans_little_for_new_tokens(form, backend):
    model, cache = DECODERS[form], dict.fromkeys(CACHE, np.zeros((2, HEADS, 0, 16), np.float32))
    with glinfer.InferenceSession(model, backend=backend, host_fallback=False) as session:
        for count in range(103):
            if count == 3:
                work = Work(session)
            feeds = tokens(1 if count else 4, count + 4) | cache
            got = session.run(None, feeds)
            if count % 20 < 3:
                assert_close(got, onnxruntime_run(model, feeds), 1e-4)
            cache = dict(zip(CACHE, got[1:], strict=True))
        work.assert_one_replay_for_each_of_a_hundred()
