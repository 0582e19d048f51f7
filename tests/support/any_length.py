"""Compiles a function of tensors once, with free axes that may have any length, and runs that one Program."""

import numpy as np

from glinfer._plan.scheduling import make_schedule
from glinfer._registry import installed
from glinfer.ir import Guards, Input, Tensor
from glinfer.ir.graph import label_new


class AnyLength:
    """`inputs` has a type and a shape for each argument. A size that is a name is free."""

    def __init__(self, backend, function, inputs, typical=100, **options):
        self._device, self._shapes = installed().backends[backend].open(options), [shape for _, shape in inputs]
        self._guards = Guards()
        names = dict.fromkeys(size for shape in self._shapes for size in shape if isinstance(size, str))
        self._symbols = {name: self._guards.symbol(typical, 1, 1 << 27) for name in names}
        self._inputs = [
            Tensor([self._symbols.get(size, size) for size in shape], np.dtype(dtype), Input("x", None))
            for dtype, shape in inputs
        ]
        results = function(*self._inputs)
        results = results if isinstance(results, list) else [results]
        label_new(results, ("test",))
        self.schedule = make_schedule(results, self._guards, installed(), self._device)
        self._executable = self._device.call(lambda: self._device.load(self.schedule))

    def __call__(self, *arrays):
        sizes = {
            name: n
            for shape, x in zip(self._shapes, arrays, strict=True)
            for name, n in zip(shape, x.shape, strict=True)
        }
        symbols = tuple(sizes[name] for name in self._symbols)
        assert self._guards.checker()(*symbols), f"the plan does not serve {symbols}: {self._guards.conditions}"
        feeds = list(map(dict(zip(self._inputs, arrays, strict=True)).get, self.schedule.inputs))
        return self._device.call(lambda: self._executable.run(symbols, feeds, [False] * len(self.schedule.outputs)))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._device.close()
