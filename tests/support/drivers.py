"""Reaches a session's OpenGL context, and runs code in a process whose drivers are set up differently."""

import os
import subprocess
import sys

import numpy as np
import pytest

import glinfer
from support.environment import ROOT, require
from support.models import make_model

X = {"x": np.float32([1, 2])}
NEGATE = make_model("y = Neg(x)", X)
_PRELUDE = """
import gc, os, sys, time
import numpy as np
import glinfer
from support.drivers import NEGATE, X
from support.models import *

def outcome(action):
    try:
        return np.asarray(action()).ravel().tolist()
    except glinfer.GlinferError as error:
        return type(error).__name__
"""


def functions_of(session):
    """The GL functions that a session on any OpenGL backend calls."""
    device = session._context.device
    return (device if hasattr(device, "driver") else device._context).driver.gl


def require_mesa(backend):
    """The backend's device, if it is Mesa's software renderer, whose behaviour variables can change."""
    with glinfer.InferenceSession(NEGATE, require(backend)) as session:
        if "llvmpipe" not in session.device.name:
            pytest.skip("only Mesa's software renderer can be made to act as another driver")
        return session.device


def printed_by(code, *arguments, **variables):
    """The lines that some code prints in a new process. It has `outcome`, `NEGATE`, `X` and the helpers for models."""
    command = [sys.executable, "-c", _PRELUDE + code, *arguments]
    done = subprocess.run(
        command, cwd=ROOT / "tests", env=os.environ | variables, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()
