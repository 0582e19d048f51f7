"""The benchmark's four architectures at full size, and a decoder, as exporters write them. Layers share weights."""

import itertools

import numpy as np

from support.models import make_model


class Net:
    def __init__(self):
        self.lines, self.constants, self._names = [], {}, (f"v{n}" for n in itertools.count())

    def __call__(self, operator, *inputs):
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self.lines.append(f"{(name := next(self._names))} = {operator}({', '.join(names)})")
        return name

    def _constant(self, value):
        self.constants[name := next(self._names)] = np.float32(value) if isinstance(value, float) else value
        return name

    def weights(self, *shape, role="w"):
        name = "_".join([role, *map(str, shape)])
        if name not in self.constants:
            self.constants[name] = np.full(shape, 1 / sum(role.encode()), np.float32)
        return name

    def model(self, output, inputs):
        return make_model(" ".join([*self.lines, f"y = Identity({output})"]), inputs, self.constants, opset=17)

    def conv(self, x, before, after, window=1, stride=1, groups=1):
        attributes = f"pads={[window // 2] * 4}, strides={[stride] * 2}, group={groups}"
        x = self(f"Conv<{attributes}>", x, self.weights(after, before // groups, window, window))
        return self("BatchNormalization", x, *(self.weights(after, role=role) for role in "gbmv"))

    def classify(self, x, width):
        x = self("Flatten", self("GlobalAveragePool", x))
        return self("Gemm<transB=1>", x, self.weights(1000, width), self.weights(1000))

    def linear(self, x, before, after, role="w"):
        return self("Add", self.weights(after, role=role), self("MatMul", x, self.weights(before, after, role=role)))

    def norm(self, x, width):
        return self("LayerNormalization", x, self.weights(width, role="g"), self.weights(width, role="b"))

    def attention(self, x, width, mask=None):
        def heads(role, order):
            return self(f"Transpose<perm={order}>", self("Reshape", self.linear(x, width, width, role), [0, 0, 12, -1]))

        scores = self("Mul", self("MatMul", heads("q", [0, 2, 1, 3]), heads("k", [0, 2, 3, 1])), 0.125)
        weights = self("Softmax", self("Add", scores, mask) if mask else scores)
        mixed = self("Transpose<perm=[0, 2, 1, 3]>", self("MatMul", weights, heads("v", [0, 2, 1, 3])))
        return self.linear(self("Reshape", mixed, [0, 0, width]), width, width)

    def perceptron(self, x, width):
        x = self.linear(x, width, 4 * width)
        x = self("Mul", self("Mul", x, self("Add", self("Erf", self("Div", x, 2**0.5)), 1.0)), 0.5)
        return self.linear(x, 4 * width, width)


IMAGE = {"image": np.zeros((1, 3, 224, 224), np.float32)}
TEXT = dict.fromkeys(["ids", "kinds", "mask"], np.ones((1, 128), np.int64))


def resnet50():
    net, width = Net(), 64
    x = net(
        "MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>", net("Relu", net.conv("image", 3, 64, 7, 2))
    )
    for narrow, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and narrow > 64 else 1
            inner = net("Relu", net.conv(net("Relu", net.conv(x, width, narrow)), narrow, narrow, 3, stride))
            inner = net.conv(inner, narrow, 4 * narrow)
            x = net("Relu", net("Add", inner, x if block else net.conv(x, width, 4 * narrow, 1, stride)))
            width = 4 * narrow
    return net.model(net.classify(x, width), IMAGE), IMAGE


def mobilenet_v2():
    net, width = Net(), 32
    x = net("Clip", net.conv("image", 3, 32, 3, 2), 0.0, 6.0)
    for after, blocks, stride in ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)):
        for block in range(blocks):
            wide = width if after == 16 else 6 * width
            inner = x if wide == width else net("Clip", net.conv(x, width, wide), 0.0, 6.0)
            inner = net("Clip", net.conv(inner, wide, wide, 3, 1 if block else stride, wide), 0.0, 6.0)
            inner = net.conv(inner, wide, after)
            x, width = net("Add", x, inner) if block else inner, after
    return net.model(net.classify(net("Clip", net.conv(x, 320, 1280), 0.0, 6.0), 1280), IMAGE), IMAGE


def minilm_l6():
    net = Net()
    x = net("Add", net("Gather", net.weights(30522, 384), "ids"), net("Gather", net.weights(2, 384), "kinds"))
    x = net.norm(net("Add", x, net.weights(128, 384)), 384)
    mask = net("Mul", net("Sub", 1.0, net("Cast<to=1>", net("Unsqueeze", "mask", [1, 2]))), -3e38)
    for _ in range(6):
        x = net.norm(net("Add", net.attention(x, 384, mask), x), 384)
        x = net.norm(net("Add", net.perceptron(x, 384), x), 384)
    return net.model(x, TEXT), TEXT


def vit_b16():
    net = Net()
    x = net("Conv<strides=[16, 16]>", "image", net.weights(768, 3, 16, 16), net.weights(768))
    x = net("Transpose<perm=[0, 2, 1]>", net("Reshape", x, [0, 0, -1]))
    x = net("Add", net("Concat<axis=1>", net.weights(1, 1, 768), x), net.weights(197, 768))
    for _ in range(12):
        x = net("Add", net.attention(net.norm(x, 768), 768), x)
        x = net("Add", net.perceptron(net.norm(x, 768), 768), x)
    first = net("Gather<axis=1>", net.norm(x, 768), np.int64(0))
    return net.model(net("Gemm<transB=1>", first, net.weights(1000, 768), net.weights(1000)), IMAGE), IMAGE


def decoder_4bit(width=2048, heads=32, kv_heads=8, inner=8192, vocabulary=32000, layers=1, dtype=np.float32):
    """A Llama-shaped decoder as model hubs publish it, and a function that gives the feeds for some new tokens."""
    net, head, random = Net(), width // heads, np.random.default_rng(0)

    def floats(*shape):
        return random.uniform(-0.01, 0.01, shape).astype(dtype)

    def linear(x, before, after):
        packed = random.integers(0, 256, (after, before // 32, 16), np.uint8)
        operator = f"com.microsoft.MatMulNBits<K={before}, N={after}, bits=4, block_size=32>"
        return net(operator, x, packed, floats(after * before // 32))

    def add_and_norm(residual, x):
        normed = net("com.microsoft.SkipSimplifiedLayerNormalization", residual, x, floats(width))
        net.lines[-1] = net.lines[-1].replace(" = ", f", , , sum_{normed} = ", 1)
        return normed, f"sum_{normed}"

    last = net("Cast<to=6>", net("Sub", net("ReduceSum", "mask", [1]), [1]))
    total = net("Cast<to=6>", net("Gather", net("Shape", "mask"), np.int64(1)))
    positions = last, total, floats(8192, head // 2), floats(8192, head // 2)
    residual = net("Gather", floats(1000, width), "ids")
    x, caches = net("SimplifiedLayerNormalization", residual, floats(width)), []
    for layer in range(layers):
        caches += [f"keys{layer}", f"values{layer}"]
        attention = f"com.microsoft.GroupQueryAttention<num_heads={heads}, kv_num_heads={kv_heads}, do_rotary=1>"
        x = net(attention, *(linear(x, width, n * head) for n in (heads, kv_heads, kv_heads)), *caches[-2:], *positions)
        net.lines[-1] = net.lines[-1].replace(" = ", f", y_keys{layer}, y_values{layer} = ", 1)
        x, residual = add_and_norm(residual, linear(x, width, width))
        gate = linear(x, width, inner)
        x = net("Mul", net("Mul", gate, net("Sigmoid", gate)), linear(x, width, inner))
        x, residual = add_and_norm(residual, linear(x, inner, width))

    def feeds(new, past):
        tokens = {"ids": np.ones((1, new), np.int64), "mask": np.ones((1, past + new), np.int64)}
        return tokens | dict.fromkeys(caches, np.zeros((1, kv_heads, past, head), dtype))

    inputs = {"ids": ("int64", ["batch", "new"]), "mask": ("int64", ["batch", "total"])}
    inputs |= dict.fromkeys(caches, (dtype, ["batch", kv_heads, "past", head]))
    return net.model(linear(x, width, vocabulary), inputs), feeds
