"""Checks an environment: that backends run a model, on the driver that was meant, and that modules are absent."""

import argparse
import importlib.util
import re
import sys

import numpy as np
import onnx.parser

import glinfer

MODEL = """
<ir_version: 10, opset_import: ["": 18]>
probe (float[2, 2] x) => (float[2, 2] y) { square = MatMul(x, x) y = Relu(square) }
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("backends", nargs="*")
parser.add_argument("--driver", default="", help="text that each backend's driver must report")
parser.add_argument("--least-mesa", type=int, default=0, metavar="MAJOR", help="the oldest Mesa that will do")
parser.add_argument("--without", nargs="+", default=[], metavar="MODULE", help="modules that must not be installed")
arguments = parser.parse_args()

for module in arguments.without:
    if importlib.util.find_spec(module):
        sys.exit(f"{module} is installed")
for backend in arguments.backends:
    with glinfer.InferenceSession(onnx.parser.parse_model(MODEL), backend=backend, host_fallback=False) as session:
        [y] = session.run(None, {"x": np.array([[1, 2], [3, -4]], np.float32)})
        print(f"{backend}: {session.device.name}, {session.device.driver}")
        np.testing.assert_allclose(y, [[7, 0], [0, 22]], rtol=1e-6)
        if arguments.driver not in session.device.driver:
            sys.exit(f"expected a driver with {arguments.driver!r}")
        mesa = re.search(r"Mesa (\d+)", session.device.driver)
        if (int(mesa[1]) if mesa else 0) < arguments.least_mesa:
            sys.exit(f"expected Mesa {arguments.least_mesa} or later")
