"""The tuned fragment kernels, splitting, and symbolic sizes."""

import numpy as np
import pytest

import glinfer
from glinfer.errors import UnsupportedError
from support.differential import compare
from support.environment import AT_LEAST_LIMITS
from support.fragment_plans import network_plan, on_one_backend, plan_of, skip_without_float_targets, watched
from support.models import assert_close, make_model, noise, onnxruntime_run
from support.random_graphs import RandomGraph


def test_convolutions_of_every_shape(fragment_backend):
    body = """
        y1 = Conv<pads=[2,0,1,1], strides=[2,1], dilations=[1,2]>(x, plain)
        y2 = Conv<group=2>(x, grouped)
        y3 = Conv<group=6, pads=[1,1,1,1]>(x, multiplied)
        y4 = Conv<pads=[1,1]>(line, w1d)
    """
    weights = {"plain": (5, 6, 3, 2), "grouped": (6, 3, 2, 2), "multiplied": (12, 1, 3, 3), "w1d": (4, 3, 3)}
    feeds = {"x": noise(2, 6, 7, 9), "line": noise(1, 3, 11)}
    plan = plan_of(fragment_backend, body, feeds, {name: noise(*shape) for name, shape in weights.items()})
    skip_without_float_targets(fragment_backend)
    assert len({draw.step for draw in plan.draws if "results for each fragment" in draw.source}) == 4


@pytest.mark.parametrize(("groups", "channels"), [(1, 66), (3, 9), (2, 16)])
def test_an_input_channel_is_not_copied_for_each_of_its_outputs(fragment_backend, groups, channels):
    x, weights = noise(2, groups, 400), {"w": noise(channels, 1, 16)}
    plan = plan_of(fragment_backend, f"y = Conv<strides=[8], group={groups}>(x, w)", {"x": x}, weights)
    assert max(draw.step.output.size for draw in plan.draws if draw.step) <= 2 * 49 * 66


@pytest.mark.parametrize("targets", [1, 3, 8])
def test_a_fragment_feeds_several_render_targets_and_applies_the_epilogue(fragment_backend, targets):
    skip_without_float_targets(fragment_backend)
    body = "c = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(c) y = Transpose<perm=[0,2,3,1]>(r)"
    weights = {"w": noise(44, 16, 3, 3), "b": noise(44)}
    plan = plan_of(fragment_backend, body, {"x": noise(1, 16, 29, 31)}, weights, limits={"render_targets": targets})
    (product,) = [draw for draw in plan.draws if "Product" in draw.source]
    assert min(targets, 2) <= len(product.targets) <= targets
    assert [draw.step for draw in plan.draws if draw.step][-1] is product.step and "Relu 'r'" in product.step.origin


@pytest.mark.parametrize("pack", [False, True])
def test_matmul_broadcasts_packed_and_unpacked(fragment_backend, pack):
    feeds = {"a": noise(2, 1, 5, 7), "b": noise(3, 7, 6), "v": noise(7)}
    plan = plan_of(fragment_backend, "y1 = MatMul(a, b) y2 = MatMul(v, b)", feeds, pack=pack)
    skip_without_float_targets(fragment_backend)
    assert any("Product" in draw.source for draw in plan.draws) == pack


def test_a_product_of_bytes_is_tuned_and_exact(fragment_backend):
    a, b = np.full((2, 3, 1001), 255, np.uint8), np.random.default_rng(0).integers(250, 256, (1001, 5), np.uint8)
    if fragment_backend == "webgl1":
        a[..., ::2], b = 0, b // 3
    with glinfer.InferenceSession(
        make_model("y = MatMulInteger(a, b)", {"a": a}, {"b": b}), fragment_backend
    ) as session:
        plans = watched(session)
        assert_close(session.run(None, {"a": a}), [a.astype(np.int32) @ b])
    skip_without_float_targets(fragment_backend)
    assert any("Product" in draw.source for draw in plans[0].draws)


def test_padding_does_not_spread_infinities(fragment_backend):
    x = noise(1, 3, 5, 5)
    x[0, 1, 0, 0] = x[0, 2, 4, 4] = np.inf
    plan_of(fragment_backend, "y = Conv<pads=[1,1,1,1]>(x, w)", {"x": x}, {"w": 1 + noise(2, 3, 3, 3) ** 2})


def test_an_epilogue_may_change_the_type(fragment_backend):
    feeds = {"a": np.round(noise(6, 5) * 9), "b": np.round(noise(5, 8) * 9)}
    plan_of(fragment_backend, "p = MatMul(a, b) y = Cast<to=7>(p)", feeds)


@pytest.mark.skipif(AT_LEAST_LIMITS, reason="it is about large textures")
def test_a_texture_wider_than_half_floats_count(fragment_backend):
    assert plan_of(fragment_backend, "y = Exp(x)", {"x": noise(2, 3001)}).draws[0].width > 2048


@pytest.mark.parametrize("pack", [None, False])
def test_a_network_is_split_over_small_textures(fragment_backend, pack):
    if pack is None:
        skip_without_float_targets(fragment_backend)
    plan = network_plan(
        fragment_backend, pack=pack, limits={"max_texture_size": 32 if pack is False else 16, "samplers": 8}
    )
    assert len(plan.inputs[0].textures) == 3
    assert max(len(draw.samplers) for draw in plan.draws) <= 8
    assert max(max(texture.width, texture.height) for texture in plan.textures) <= 32


def test_split_integers_and_outputs(fragment_backend):
    feeds, table = {"i": np.arange(150)[::-1] * 7 % 90}, {"t": np.arange(180, dtype=np.int32).reshape(90, 2)}
    plan = plan_of(fragment_backend, "y = Gather(t, i)", feeds, table, limits={"max_texture_size": 8})
    assert len(plan.outputs[0].textures) == 5


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose(x) s = Softmax(t) y = MatMul(s, x)",
        "g = Gather(x, i) j = Gather(i, i) y1 = Neg(g) m = Mul(j, j) y2 = ReduceSum(m) y3 = ArgMax(x)",
    ],
    ids=["floats", "integers"],
)
def test_tensors_in_more_textures_than_there_are_samplers(fragment_backend, body):
    feeds = {"x": noise(150, 13), "i": np.arange(150) * 67 % 150}
    plan = plan_of(fragment_backend, body, feeds, limits={"max_texture_size": 6, "samplers": 4})
    assert max(len(x.textures) for x in plan.inputs) > 8 and max(len(draw.samplers) for draw in plan.draws) <= 4


@on_one_backend
def test_a_pass_binds_only_the_textures_that_it_can_reach(fragment_backend):
    feeds = {"a": noise(40, 64), "b": noise(40, 64, seed=1)}
    plan = plan_of(fragment_backend, "y = Add(a, b)", feeds, limits={"max_texture_size": 8, "samplers": 8})
    assert len(plan.draws) == len(plan.outputs[0].textures) == 40


@pytest.mark.parametrize("seed", range(3))
def test_a_random_graph_in_tiny_textures(fragment_backend, seed):
    compare(fragment_backend, RandomGraph(seed, runs=1, nodes=8), limits={"max_texture_size": 4, "samplers": 8})


@on_one_backend
def test_what_cannot_fit_is_refused_before_anything_is_allocated(fragment_backend):
    feeds = {"x": noise(300_000)}
    limits = {"max_texture_size": 4, "samplers": 8}
    with glinfer.InferenceSession(make_model("y = Relu(x)", feeds), backend=fragment_backend, limits=limits) as session:
        with pytest.raises(UnsupportedError, match="textures of the greatest size, 4"):
            session.run(None, feeds)
        assert session._context.device.memory() == (0, 0)


def test_more_inputs_than_samplers(fragment_backend):
    feeds = {f"x{n}": noise(*[(3, 5), (5,), (3, 1)][n % 3], seed=n) for n in range(20)}
    plan = plan_of(fragment_backend, f"y = Sum({','.join(feeds)})", feeds, limits={"samplers": 8})
    assert max(len(draw.samplers) for draw in plan.draws) <= 8


def test_reductions_longer_than_a_shader_may_loop(fragment_backend):
    feeds = {"x": np.ones((1, 70001), np.float32), "i": np.arange(70001, dtype=np.int32) - 80000}
    plan_of(fragment_backend, "t = Transpose(x) y1 = MatMul(x, t) y2 = ReduceMax(i)", feeds, tolerance=0)


def test_new_lengths_compile_nothing(fragment_backend):
    body = "q = MatMul(x, w) k = Transpose<perm=[0,2,1]>(q) s = MatMul(q, k) p = Softmax(s) y = MatMul(p, x)"
    model = make_model(body, {"x": ("float32", [2, "length", 8])}, {"w": noise(8, 8) / 4})
    with glinfer.InferenceSession(model, backend=fragment_backend, host_fallback=False) as session:
        plans = watched(session)
        for length in (30, 21, 22, 23, 24, 9, 77, 150, 6):
            feeds = {"x": noise(2, length, 8)}
            assert_close(session.run(None, feeds), onnxruntime_run(model, feeds))
    assert len({id(plan) for plan in plans}) == 2 or AT_LEAST_LIMITS  # where a plan is for one number of textures
