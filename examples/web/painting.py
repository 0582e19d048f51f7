"""The model of the filter page. It needs no training: Kuwahara's filter for the paint, and two blurs for the ink."""

import numpy as np
from onnx import numpy_helper, parser

REACH = 5
_MODEL = f"""<ir_version: 9, opset_import: ["" : 19]>
painting (float[1, 3, height, width] frame, float[1] paint, float[1] ink, float[1] colour)
    => (float[1, 3, height, width] picture) {{
    light = Conv(frame, to_light) squared = Mul(light, light) planes = Concat<axis=1>(frame, light, squared)
    padded = Pad<mode="edge">(planes, margins)
    rows = AveragePool<kernel_shape=[1, {REACH + 1}]>(padded) squares = AveragePool<kernel_shape=[{REACH + 1}, 1]>(rows)

    # Each pixel takes its colour from the calmest of the four squares that meet at it.
    means, mean, moment = Split<axis=1>(squares, parts) centre = Mul(mean, mean) variance = Sub(moment, centre)
    noise = Add(variance, tiny) calm = Pow(noise, sharpness) weighted = Mul(means, calm)
    votes = Concat<axis=1>(weighted, calm) tally = AveragePool<kernel_shape=[2, 2], dilations=[{REACH}, {REACH}]>(votes)
    sums, total = Split<axis=1>(tally, last) painted = Div(sums, total)
    change = Sub(painted, frame) partly = Mul(change, paint) mixed = Add(frame, partly)

    grey = Conv(mixed, to_light) tint = Sub(mixed, grey) vivid = Mul(tint, colour) toned = Add(grey, vivid)

    # Ink goes where a pixel is darker than its surroundings.
    near = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(light)
    far = AveragePool<kernel_shape=[7, 7], pads=[3, 3, 3, 3]>(light)
    contrast = Sub(near, far) dark = HardSigmoid<alpha=-40.0, beta=-0.25>(contrast)
    inked = Mul(dark, ink) paper = Sub(one, inked) picture = Mul(toned, paper)
}}"""


def make_model():
    constants = {
        "to_light": np.float32([0.3, 0.59, 0.11]).reshape(1, 3, 1, 1),
        "margins": np.int64([0, 0, REACH, REACH] * 2),
        "parts": np.int64([3, 1, 1]),
        "last": np.int64([3, 1]),
        "tiny": np.float32([1e-4]),
        "sharpness": np.float32([-4]),
        "one": np.float32([1]),
    }
    model = parser.parse_model(_MODEL)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    return model
