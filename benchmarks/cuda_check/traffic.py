"""Counts the kernels and the bytes moved while a full-size model steps on the meta device.

Matrix products, convolutions and attention are left out. It reaches the model only through
`tests.support.devices`, so that it can count other commits too.
"""

import math
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import sympy
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from benchmarks.cuda_check.codegen import cudnn_layout, generate
from tests.support import devices

aten = torch.ops.aten

_NO_KERNEL = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten._unsafe_view, aten.set_, aten._local_scalar_dense),
}
_FIRST_UNREAD = {
    *(aten.copy_, aten.fill_, aten.zero_, aten.new_zeros, aten.new_ones, aten.new_full),
    *(aten.zeros_like, aten.ones_like, aten.full_like),
}


def _bytes(tensor):
    """A broadcast element counts once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


class Traffic(devices.Ledger):
    """`kernels` and `moved` are by origin: an eager operator, or a compiled function."""

    def __init__(self):
        super().__init__()
        self.kernels, self.moved, self.codes = Counter(), Counter(), []
        self._function = None

    def take(self):
        """What has been counted since the last call."""
        counts = {name: (self.kernels[name], size) for name, size in self.moved.items()}
        self.kernels, self.moved = Counter(), Counter()
        return counts

    def _count(self, origin, *sizes):
        self.kernels[origin] += len(sizes)
        self.moved[origin] += sum(sizes)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(op, types, args, kwargs)
        name = op.overloadpacket
        if name is aten.convolution:
            return self._as_cudnn(result, *args[:3])
        if op.is_view or name in _NO_KERNEL or name in flop_registry:
            return result
        read = args[name in _FIRST_UNREAD :], [v for k, v in (kwargs or {}).items() if k != "out"]
        sizes = [_bytes(x) for x in tree_leaves((read, result)) if getattr(x, "is_meta", False)]
        if name is aten.index:  # it reads no more than it gives
            sizes = [min(size, _bytes(result)) for size in sizes]
        if any(sizes):
            self._count(f"eager {name.__name__}", sum(sizes))
        return result

    def _as_cudnn(self, result, x, weight, bias):
        """Torch copies both tensors into one layout, and adds the bias in a pass of its own."""
        layout = cudnn_layout(x, weight)
        for tensor in (x, weight):
            if not tensor.is_contiguous(memory_format=layout):
                self._count("eager convolution's layout", 2 * _bytes(tensor))
        if bias is not None:
            self._count("eager convolution's bias", 2 * _bytes(result))
        return torch.empty_like(result, memory_format=layout)

    @contextmanager
    def compiling(self):
        """Hollow generators made in here compile what they would on a GPU."""
        compiled, use = devices.Accelerator.compiled, devices.use

        def use_compiler(engine, accelerator):
            accelerator.compiler = self._backend
            return use(engine, accelerator)

        def observed(accelerator, function):
            fast = compiled(accelerator, function)

            def call(*args, **kwargs):
                self._function = function.__name__.lstrip("_")
                with _disable_current_modes():
                    return fast(*args, **kwargs)

            return call

        def give_up(accelerator, what, error):
            raise error

        with (
            patch.multiple(devices.Accelerator, compiled=observed, give_up=give_up),
            patch.object(devices, "use", use_compiler),
        ):
            yield

    def _backend(self, graph, inputs):
        code, function, known = generate(graph, inputs), self._function, {}
        self.codes.append((function, code))
        free = {i: x.node.expr for i, x in enumerate(inputs) if isinstance(x, torch.SymInt)}

        def run(*args):
            sizes = tuple((symbol, args[index]) for index, symbol in free.items())
            if sizes not in known:
                known[sizes] = graph(*args), [int(sympy.S(n).subs(sizes)) for n in code.traffic]
            outputs, traffic = known[sizes]
            self._count(f"compiled {function}", *traffic)
            return tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)

        return run
