"""Seeded random graphs, each with several runs whose sizes differ.

A graph grows a node at a time. onnxruntime computes each candidate for every run: one that it rejects, or whose
result is too large or too delicate to compare, is dropped. What it computed is the expected result.
"""

import contextlib
import math
import random
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

#: These round, so that their results may differ in the last bits.
ROUNDING = {"Tanh", "Sigmoid", "Erf", "Softmax", "LayerNormalization", "ReduceMean", "AveragePool", "Softplus"}
#: These magnify a difference in the last bits, so they take only exact values.
JUMPY = {"Less", "Equal", "GreaterOrEqual", "Floor", "Sign", "Cast", "ArgMax", "TopK", "LayerNormalization"}
MAX_ELEMENTS, MAX_MAGNITUDE = 20_000, 500
INT64_MAX = 2**63 - 1


class Rejected(Exception):
    pass


@dataclass(eq=False)
class Value:
    name: str
    runs: list  # an array for each run
    exact: bool = True

    def __post_init__(self):
        self.dtype, self.rank = self.runs[0].dtype, self.runs[0].ndim
        sizes = list(zip(*(array.shape for array in self.runs), strict=True))
        self.least = [min(axis) for axis in sizes]
        self.fixed = [axis[0] if len(set(axis)) == 1 else None for axis in sizes]

    def declared(self):
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), self.fixed)


class RandomGraph:
    """`model`, and for each run its `feeds` and its `expected` outputs."""

    def __init__(self, seed, runs=6, nodes=14):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants, self.made = [], [], 0
        pick = self.random.choice
        varying = [[pick([1, 2, 3, 4, 4, 5, 6, 7, 8, 9, 12, 17]) for _ in range(runs)] for _ in range(2)]
        axes = [*varying, *varying, *([n] * runs for n in (1, 2, 3, 4, 4, 5, 8, 12))]
        inputs = []
        for dtype in ("float32", pick(["float32", "float32", "int32", "int64"])):
            chosen = self.random.sample(axes, pick([0, 1, 2, 2, 3, 3, 3, 4, 4, 4]))
            arrays = [self.data([axis[run] for axis in chosen], dtype) for run in range(runs)]
            inputs.append(Value(f"x{len(inputs)}", arrays))
        self.values, self.runs = list(inputs), runs
        wanted = len(inputs) + self.random.randint(3, nodes)
        while len(self.values) < wanted:
            with contextlib.suppress(Rejected):
                self.values.append(pick(MOVES)(self, self.operand()))
        read = {name for node in self.nodes for name in node.input}
        outputs = [v for v in self.values[len(inputs) : -1] if v.name not in read or self.random.random() < 0.1]
        outputs.append(self.values[-1])
        self.model = _model(self.nodes, inputs, outputs, self.constants)
        self.feeds = [{value.name: value.runs[run] for value in inputs} for run in range(runs)]
        self.expected = [[value.runs[run] for value in outputs] for run in range(runs)]

    def operand(self, dtype=None):
        """Mostly the newest value, which makes chains."""
        fitting = [value for value in self.values if dtype is None or value.dtype == dtype]
        return fitting[-1] if self.random.random() < 0.6 else self.random.choice(fitting)

    def data(self, shape, dtype):
        """Small multiples of a quarter, whose sums and products are exact."""
        numbers = self.numbers.integers(-6, 7, shape)
        return np.asarray(numbers / 4 if np.dtype(dtype).kind == "f" else numbers, dtype)

    def constant(self, array, dtype=None):
        array = np.asarray(array, dtype)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return Value(self.constants[-1].name, [array] * self.runs)

    def axis(self, x):
        require(x.rank)
        return self.random.randrange(-x.rank, x.rank)

    def size(self, x, axis=None):
        """One of x's sizes, as the graph computes it."""
        return self.op("Gather", self.op("Shape", x), [self.axis(x) if axis is None else axis])

    def op(self, op_type, *operands, outputs=1, **attributes):
        """Add a node, and give one of its outputs. A list stands for an int64 constant."""
        operands = [self.constant(x, np.int64) if isinstance(x, list) else x for x in operands]
        given = list(dict.fromkeys(filter(None, operands)))
        exact = all(x.exact for x in given)
        require(exact or op_type not in JUMPY)
        names = [f"v{self.made + n}" for n in range(outputs)]
        self.made += outputs
        node = helper.make_node(op_type, [x.name if x else "" for x in operands], names, **attributes)
        name = self.random.choice(names)
        runs = _evaluate(node, given, name)
        require(all(a.size <= MAX_ELEMENTS and (np.abs(a.astype(float)) <= MAX_MAGNITUDE).all() for a in runs))
        require(max(a.size for a in runs) >= 1 and runs[0].ndim <= 6 and len({a.ndim for a in runs}) == 1)
        self.nodes.append(node)
        exact = exact and op_type not in ROUNDING and not any((a * 64.0 % 1).any() for a in runs)
        return Value(name, runs, exact or op_type == "Shape")


def require(condition):
    if not condition:
        raise Rejected


def _model(nodes, inputs, outputs, constants=()):
    outputs = [onnx.ValueInfoProto(name=getattr(value, "name", value)) for value in outputs]
    graph = helper.make_graph(nodes, "random", [value.declared() for value in inputs], outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)


def _evaluate(node, inputs, output):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(_model([node], inputs, [output]).SerializeToString(), options)
        return [session.run(None, {x.name: x.runs[run] for x in inputs})[0] for run in range(len(inputs[0].runs))]
    except Exception as error:
        raise Rejected from error


def unary(g, x):
    names = ["Neg", "Abs", "Relu", "Tanh", "Sigmoid", "Erf", "Softplus", "Floor", "Sign", "Not", "Identity"]
    return g.op(g.random.choice(names), x)


def binary(g, x):
    other = g.operand(x.dtype)
    if g.random.random() < 0.4:
        shape = [g.random.choice([1, n or 1, n or 1]) for n in x.fixed[g.random.randint(0, x.rank) :]]
        other = g.constant(g.data(shape, x.dtype))
    names = ["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", "Less", "Equal", "GreaterOrEqual"]
    return g.op(g.random.choice(["And", "Xor"] if x.dtype == bool else names), *g.random.sample([x, other], 2))


def integer_division(g, x):
    require(x.dtype.kind == "i")
    return g.op(g.random.choice(["Div", "Mod"]), x, g.constant(g.random.choice([2, 3, 7, -3]), x.dtype))


def where(g, x):
    other = g.operand(x.dtype)
    return g.op("Where", g.op("Less", x, g.constant(0, x.dtype)), other, x)


def cast(g, x):
    return g.op("Cast", x, to=g.random.choice([1, 1, 1, 6, 7, 9]))


def transpose(g, x):
    require(x.rank > 1)
    return g.op("Transpose", x, perm=g.random.sample(range(x.rank), x.rank))


def reshape(g, x):
    kept = g.random.randint(0, max(x.rank - 1, 0))
    require(all(x.least))
    common = math.gcd(*(math.prod(array.shape[kept:]) for array in x.runs))
    factors = [-1]
    for _ in range(g.random.randint(0, 2)):
        factors.append(g.random.choice([n for n in range(1, min(common, 40) + 1) if common % n == 0]))
        common //= factors[-1]
    g.random.shuffle(factors)
    return g.op("Reshape", x, [0] * kept + factors)


def reshape_by_sizes(g, x):
    require(x.rank > 1 and all(x.least))
    sizes = [g.size(x, axis) for axis in g.random.sample(range(x.rank), g.random.randint(1, x.rank - 1))]
    sizes.insert(g.random.randint(0, len(sizes)), [-1])
    return g.op("Reshape", x, g.op("Concat", *sizes, axis=0))


def unsqueeze(g, x):
    return g.op("Unsqueeze", x, [g.random.randint(0, x.rank)])


def slice_(g, x):
    step = g.random.choice([1, 1, 1, 2, 3, -1, -2])
    start, end = g.random.choice([0, 0, 1, 2, -2, -5]), g.random.choice([INT64_MAX, INT64_MAX, -1, 3, 6])
    if step < 0:
        start, end = g.random.choice([-1, -1, 4]), g.random.choice([-INT64_MAX, 0, -4])
    end = g.op("Div", g.op("Add", g.size(x), [1]), [2]) if step > 0 and g.random.random() < 0.3 else [end]
    return g.op("Slice", x, [start], end, [g.axis(x)], [step])


def split(g, x):
    axis, parts = g.axis(x), g.random.choice([2, 3])
    return g.op("Split", x, outputs=parts, num_outputs=parts, axis=axis)


def concat(g, x):
    others = [g.operand(x.dtype) for _ in range(g.random.choice([1, 1, 2, 5]))]
    return g.op("Concat", x, *others, axis=g.axis(x))


def pad(g, x):
    mode, axis = g.random.choice(["constant", "constant", "edge", "reflect", "wrap"]), g.axis(x)
    require(all(x.least))
    most = 3 if mode in ("constant", "edge") else min(3, x.least[axis] - 1)
    return g.op("Pad", x, [g.random.randint(0, most) for _ in range(2)], None, [axis], mode=mode)


def tile(g, x):
    require(x.rank and all(x.least))
    return g.op("Tile", x, [g.random.choice([1, 1, 2, 3]) for _ in range(x.rank)])


def expand(g, x):
    return g.op("Expand", x, g.op("Shape", g.random.choice(g.values)))


def gather(g, x):
    axis = g.axis(x)
    require(x.least[axis])
    shape = g.random.choice([(), (1,), (3,), (2, 2)])
    return g.op("Gather", x, g.constant(g.numbers.integers(-x.least[axis], x.least[axis], shape)), axis=axis)


def gather_by_data(g, x):
    axis = g.axis(x)
    require(x.least[axis])
    indices = g.op("Mod", g.op("Cast", g.random.choice(g.values), to=7), g.size(x, axis))
    return g.op("Gather", x, indices, axis=axis)


def positions(g, x):
    """A range as long as one of x's axes, as masks and position ids are made."""
    axis = g.axis(x) % x.rank
    start, step = (g.constant(n, np.int64) for n in (0, 1))
    numbers = g.op("Range", start, g.op("Squeeze", g.size(x, axis)), step)
    numbers = g.op("Reshape", numbers, [-1] + [1] * (x.rank - 1 - axis))
    return g.op("Add", x, g.op("Cast", numbers, to=helper.np_dtype_to_tensor_dtype(x.dtype)))


def reduce(g, x):
    require(x.rank and all(x.least))
    names = ["ReduceSum", "ReduceSum", "ReduceMax", "ReduceMin", *["ReduceMean"] * (x.dtype.kind == "f")]
    axes = g.random.sample(range(x.rank), g.random.randint(1, min(x.rank, 2)))
    return g.op(g.random.choice(names), x, axes, keepdims=g.random.randint(0, 1))


def along_an_axis(g, x):
    axis = g.axis(x)
    require(all(x.least))
    match g.random.randrange(5):
        case 0:
            return g.op("Softmax", x, axis=axis)
        case 1:
            return g.op("ArgMax", x, axis=axis, keepdims=g.random.randint(0, 1))
        case 2:
            return g.op("CumSum", x, g.constant(axis), reverse=g.random.randint(0, 1))
        case 3:
            return g.op("TopK", x, [g.random.randint(1, x.least[axis])], axis=axis, outputs=2)
    require(x.fixed[-1])
    return g.op("LayerNormalization", x, g.constant(g.data(x.fixed[-1:], x.dtype)), epsilon=0.01)


def triangle(g, x):
    return g.op("Trilu", x, g.constant(g.random.randint(-2, 2)), upper=g.random.randint(0, 1))


def product(g, x):
    require(x.rank and all(x.least))
    if x.fixed[-1] and g.random.random() < 0.6:
        return g.op("MatMul", x, g.constant(g.data([x.fixed[-1], g.random.choice([1, 3, 4, 8, 13, 36])], x.dtype)))
    other = g.operand(x.dtype)
    require(all(other.least))
    if other.rank > 1 and g.random.random() < 0.7:
        other = g.op("Transpose", other, perm=[*range(other.rank - 2), other.rank - 1, other.rank - 2])
    return g.op("MatMul", x, other)


def window(g, x):
    require(x.rank in (3, 4) and all(x.least))
    kind, pick = g.random.choice(["Conv", "Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool"]), g.random.choice
    kernel = [pick([1, 2, 3, 3]) for _ in x.least[2:]]
    attributes = {"strides": [pick([1, 1, 2]) for _ in kernel], "pads": [pick([0, k // 2]) for k in kernel * 2]}
    if kind != "ConvTranspose":
        margins = zip(x.least[2:], attributes["pads"], attributes["pads"][len(kernel) :], strict=False)
        require(all(sum(margin) >= k for margin, k in zip(margins, kernel, strict=True)))
    if kind.endswith("Pool"):
        return g.op(kind, x, kernel_shape=kernel, **attributes)
    require(channels := x.fixed[1])
    groups = pick([1, 1, channels, math.gcd(channels, 2)])
    filters = groups * pick([1, 2, 3, 4, 8])
    shape = [filters, channels // groups] if kind == "Conv" else [channels, filters // groups]
    weights, bias = (g.constant(g.data(n, x.dtype)) for n in (shape + kernel, [filters]))
    return g.op(kind, x, weights, bias, group=groups, **attributes)


def rearrange_space(g, x):
    require(x.rank == 4 and all(x.least))
    if g.random.random() < 0.5:
        return g.op("DepthToSpace", x, blocksize=2, mode=g.random.choice(["DCR", "CRD"]))
    scales = g.constant([1, 1, 2, g.random.choice([1, 2])], np.float32)
    return g.op("Resize", x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


MOVES = [
    *[binary] * 5,
    *[unary, transpose, reshape, window, product] * 3,
    *[slice_, concat, reduce, along_an_axis, reshape_by_sizes] * 2,
    *[integer_division, where, cast, unsqueeze, split, pad, tile, expand, gather, gather_by_data, positions],
    *[triangle, rearrange_space],
]
