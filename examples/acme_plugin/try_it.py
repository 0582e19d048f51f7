"""Run a model that needs this plugin. Install the plugin first: glinfer then finds it by its entry point."""

import numpy as np
import onnx.parser

import glinfer

MODEL = """
<ir_version: 10, opset_import: ["": 18, "com.acme": 1]>
example (float[n] x, float[n] gate) => (float[n] y) {
    gated = com.acme.ShiftGate<shift = 1>(x, gate)
    pairs = com.acme.MovingMax<width = 2>(gated)
    y = com.acme.MovingMax<width = 2>(pairs)
}
"""

feeds = {"x": np.float32([0, 8, 2, 4, 0, 6]), "gate": np.zeros(6, np.float32)}
with glinfer.InferenceSession(onnx.parser.parse_model(MODEL)) as session:
    [y] = session.run(None, feeds)
np.testing.assert_allclose(y, [4, 4, 4, 2, 3, 3], rtol=1e-6)
print(y)
