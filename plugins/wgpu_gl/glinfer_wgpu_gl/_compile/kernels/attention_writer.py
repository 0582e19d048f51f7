"""What the attention kernels share: the operands' rows, the scores, and the keys that a mask does not hide."""

from collections.abc import Iterator, Sequence

from glinfer import dtypes, ir
from glinfer import tensor as T
from glinfer.backend import Step
from glinfer.ir import Expr, Tensor
from glinfer_wgpu_gl._compile.kernels.quantized import varies_with
from glinfer_wgpu_gl._compile.shader import Launch, Shader, lanes_of

LOWEST = "-3.4028234e38"


class AttentionWriter:
    """In the functions that it defines, `head` counts over all the batch axes."""

    def __init__(self, step: Step, threads: int) -> None:
        self.step, self.threads, self.shader = step, threads, Shader(step, threads)
        self.source: T.Attention = step.primitive
        *self.batch_shape, self.queries, depth = self.source.q.shape
        self.depth, self.width = int(depth), int(self.source.v.shape[-1])
        self.keys, self.heads = self.source.k.shape[-2], ir.product(self.batch_shape)
        self.batch = ir.unflatten(ir.variable("head", self.heads), self.batch_shape)

    def define_loads(self, *, as_halves: bool = False) -> None:
        """Define `load_query`, `load_key` and `load_value`. Past its last row an operand repeats that row."""
        for name, operand in (("query", self.source.q), ("key", self.source.k), ("value", self.source.v)):
            self._define_load(name, operand, 8 if as_halves else 4)

    def _define_load(self, name: str, operand: Tensor, lanes: int) -> None:
        shader, (count, width) = self.shader, operand.shape[-2:]
        with shader.block(f"{'vec4' if lanes == 4 else 'uvec4'} load_{name}(int head, int any_row, int part)"):
            row = shader.index("row", f"min(any_row, {shader.size(count - 1)})", count)
            columns = [ir.variable("part", ir.ceil_div(width, lanes)) * lanes + lane for lane in range(lanes)]
            elements = [
                ir.apply("where", i < width, self.step.read(operand, (*self.batch, row, i)), 0) for i in columns
            ]
            shader.line(f"return {shader.quad(elements) if lanes == 4 else shader.packed(elements)};")
        shader.line("")

    def define_score(self) -> None:
        """Define `score_of`, which gives what the softmax reads. Past the last key that is minus infinity."""
        shader = self.shader
        with shader.block("float score_of(int head, int any_query, int any_key, float product)"):
            key = shader.index("key", f"min(any_key, {shader.size(self.keys - 1)})", self.keys)
            score = self._score(self._query(), key, ir.placeholder("product", dtypes.FLOAT32))
            shader.line(f"return any_key < {shader.size(self.keys)} ? {shader.value(score)} : -infinity_float();")
        shader.line("")

    def define_scores(self) -> None:
        """Define `scores_of`, which does the same for the four keys of a quad."""
        shader, quads = self.shader, ir.ceil_div(self.keys, 4)
        with shader.block("vec4 scores_of(int head, int any_query, int any_quad, vec4 products)"):
            query, quad = self._query(), shader.index("quad", f"min(any_quad, {shader.size(quads - 1)})", quads)
            unclamped, scores = ir.variable("any_quad", 1 << 28), []
            for lane, product in enumerate(lanes_of("products", dtypes.FLOAT32)):
                score = self._score(query, quad * 4 + lane, product)
                scores.append(ir.apply("where", unclamped * 4 + lane < self.keys, score, float("-inf")))
            shader.line(f"return {shader.quad(scores)};")
        shader.line("")

    def _query(self) -> Expr:
        return self.shader.index("query", f"min(any_query, {self.shader.size(self.queries - 1)})", self.queries)

    def _score(self, query: Expr, key: Expr, product: Expr) -> Expr:
        at = (*self.batch, query, key)
        keep, bias = (None if x is None else self.step.read(x, at) for x in (self.source.keep, self.source.bias))
        score: Expr = self.source.score(product, keep, bias)
        return score

    def declare_visible_keys(self, first_query: str, last_query: str) -> None:
        """Declare `first_visible` and `end_visible`. A causal mask or a window hides all other keys."""
        shader, query = self.shader, ir.variable("query", self.queries)
        shader.line(f"int first_visible = 0;\nint end_visible = {shader.size(self.keys)};")
        ends = [
            shader.index(name, f"min({code}, {shader.size(self.queries - 1)})", self.queries)
            for name, code in (("top", first_query), ("bottom", last_query))
        ]
        for is_upper, bound in self._bounds_on_keys(query):
            top, bottom = (shader.value(ir.substitute(bound, [query], [end])) for end in ends)
            if is_upper:
                shader.line(f"end_visible = min(end_visible, max({top}, {bottom}));")
            else:
                shader.line(f"first_visible = max(first_visible, min({top}, {bottom}));")

    def _bounds_on_keys(self, query: Expr) -> Iterator[tuple[bool, Expr]]:
        """The limits that `keep` sets, each linear in the query: an end of the keys, or else their start."""
        key, keep = ir.variable("key", self.keys), self.source.keep
        if keep is None or self.source.fill != float("-inf") or not key.args:
            return
        mask = self.step.read(keep, (*self.batch, query, key))
        for condition in ir.post_order([mask], lambda node: node.args if node.op == "and" else ()):
            comparison = condition.args[0] if condition.op == "not" else condition
            if comparison.op != "lt" or any(side.op != "index" for side in comparison.args):
                continue
            negative = comparison.args[0] - comparison.args[1]
            terms = dict(ir.terms_of(negative if comparison is condition else (negative := -negative - 1)))
            factor = terms.pop(key.args[0], 0)
            if ir.size_key(factor) in (1, -1) and not any(
                x.op != "variable" and varies_with(x, key, query) for x in terms
            ):
                rest = negative - key * factor
                yield (True, -rest) if factor == 1 else (False, rest + 1)

    def normalized(self, sums: str, total: str) -> list[Expr]:
        return normalized(self.shader, sums, total, self.source.zero_if_masked)

    def indices(self, query: Expr, quad: Expr) -> list[Sequence[Expr]]:
        return [(*self.batch, query, quad * 4 + lane) for lane in range(4)]

    def done(self) -> Launch:
        return self.shader.launch(2 * self.heads * self.queries * self.keys * (self.depth + self.width))


def normalized(shader: Shader, mixed: str, total: str, zero_if_masked: bool) -> list[Expr]:
    """The four results in `mixed`, unless the row's `total` shows that it sees no key."""
    shader.line(f"vec4 mixed = {total} > 0.0 ? {mixed} : vec4({'0.0' if zero_if_masked else 'nan_float()'});")
    return lanes_of("mixed", dtypes.FLOAT32)
