"""MatMul, Gemm, Einsum and GroupedMatMul."""

import numpy as np
import pytest

import glinfer
from support.models import assert_close, check, make_model, noise


def run(body, feeds, backend="numpy", opset=18):
    with glinfer.InferenceSession(make_model(body, feeds, opset=opset), backend, host_fallback=False) as session:
        return session.run(None, feeds)


def test_products(backend):
    body = """y1 = MatMul(a, b) y2 = MatMul(v, b) y3 = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(m, n, c)
        y4 = Einsum<equation="xbik,bkj->jxi">(a, b)"""
    feeds = {"a": noise(2, 3, 5, 7), "b": noise(3, 7, 2), "v": noise(7), "m": noise(7, 5), "n": noise(3, 7)}
    check(backend, body, feeds, {"c": noise(5, 1)})


def test_gemm_ignores_c_when_beta_is_zero():
    a, c = noise(2, 2), np.full(2, np.nan, np.float32)
    assert_close(run("y = Gemm<beta=0.0>(a, a, c)", {"a": a, "c": c}), [a @ a])


def test_gemm_scales_integers_exactly():
    a = np.array([[2**30 + 1, 3]], np.int64)
    assert_close(run("y = Gemm<transB=1, alpha=3.0>(a, a)", {"a": a}), [3 * a @ a.T])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("bA,Ac", [(2, 3), (3, 4)]),
        ("ba", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("i,j->ji", [(2,), (3,)]),
        (",i->i", [(), (3,)]),
        ("...ij, ...jk -> ...ik", [(5, 1, 2, 3), (4, 3, 2)]),
        ("i...,i...", [(3, 2, 1), (3, 4)]),
        ("ij,kl,jk->il", [(2, 3), (4, 5), (3, 4)]),
        ("abc,bd,b->da", [(2, 3, 4), (3, 5), (3,)]),
        ("ij,ij->i", [(2, 1), (2, 3)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
    ],
)
def test_einsum_is_numpys(equation, shapes):
    feeds = {f"x{n}": np.asarray(noise(*shape, seed=n)) for n, shape in enumerate(shapes)}
    got = run(f'y = Einsum<equation="{equation}">({", ".join(feeds)})', feeds)
    assert_close(got, [np.einsum(equation, *feeds.values())])


@pytest.mark.parametrize("equation", ["ij->k", "ij->ii", "i", "ij,jk", "i.j", "ii"])
def test_einsum_refuses_an_equation_that_does_not_fit(equation):
    with pytest.raises(glinfer.GlinferError, match="Einsum"):
        run(f'y = Einsum<equation="{equation}">(x)', {"x": noise(2, 3)})


def test_grouped_matmul_picks_and_checks_its_groups(backend):
    x, w, bias, groups = noise(3, 5), noise(4, 5, 2), noise(4, 2), np.array([[0, 3], [2, 2], [1, 0]], np.int32)
    feeds, body = {"x": x, "w": w, "g": groups, "b": bias}, "y = GroupedMatMul(x, w, g, b)"
    assert_close(run(body, feeds, backend, 29), [np.einsum("mk,mskn->msn", x, w[groups]) + bias[groups]])
    with pytest.raises(glinfer.GlinferError, match="out of range"):
        run(body, feeds | {"g": groups + 1}, opset=29)
