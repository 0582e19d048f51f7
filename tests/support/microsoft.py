"""Small models of com.microsoft operators."""

import re

import glinfer
from support.models import check, make_model, onnxruntime_run


def in_domain(body):
    """An operator that is written with a dot before it is one of com.microsoft."""
    return re.sub(r"= \.", "= com.microsoft.", body)


def agree(body, feeds, constants=None, backend="numpy", **options):
    check(backend, in_domain(body), feeds, constants, **options)


def run(body, feeds, constants=None, backend="numpy"):
    model = make_model(in_domain(body), feeds, constants)
    with glinfer.InferenceSession(model, backend, host_fallback=False) as session:
        return session.run(None, feeds)


def expected(body, feeds, constants=None):
    return onnxruntime_run(make_model(in_domain(body), feeds, constants), feeds)
