"""Stand-ins for a GPU, to check on a CPU what the tuned path relies on."""

import gc
import weakref
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from worldengine import Engine
from worldengine.camera import Camera
from worldengine.family import StepInput, finish
from worldengine.geometry.cloud import Cloud
from worldengine.models.magicworld import seeded
from worldengine.runtime import accelerator as acceleration
from worldengine.runtime.accelerator import Accelerator
from worldengine.tools.bench.measure import Plan
from worldengine.tools.bench.stand_ins import seeded_engine

aten = torch.ops.aten
ALLOWANCE_GB = 2
"""For what counting leaves out: CUDA itself, graphs, workspaces and fragmentation."""
CPU, META = torch.device("cpu"), torch.device("meta")


def use(engine, accelerator):
    """Run `engine`, which has loaded nothing yet, on this accelerator."""
    engine.runtime.shared(Accelerator, lambda: accelerator)
    return engine


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        reads_data = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if reads_data & set(op.tags) or op is aten.lift_fresh.default:
            raise RuntimeError(f"{op} needs the host, which a capture forbids")
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.calls.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        for op, args, kwargs, result in self.calls:
            for old, new in zip(_tensors(result), _tensors(op(*args, **kwargs)), strict=True):
                old.copy_(new)


class TapeCapture:
    """Like a CUDA graph: a replay runs no Python, and touches only the addresses it recorded."""

    def __init__(self):
        self.captures = 0

    def __call__(self, function):
        self.captures += 1
        with _Tape() as tape:
            output = function()
        return tape.replay, output


def _flash(query, key, value, *args, **kwargs):
    """On the meta device torch would count the whole matrix of scores."""
    return aten._scaled_dot_product_flash_attention(query, key, value)[0]


class Ledger(TorchDispatchMode):
    """Runs full-size work on the meta device, counting arithmetic, memory and reads by the host.

    What the host reads is zeros. As on a GPU, mixing devices is an error.
    """

    def __init__(self):
        super().__init__()
        self.flops = self.reads = self.live = self.peak = 0
        self._storages = set()

    def __enter__(self):
        self._patches = ExitStack()
        self._patches.enter_context(
            patch("torch.nn.functional.scaled_dot_product_attention", _flash)
        )
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def reset(self):
        self.flops, self.reads, self.peak = 0, 0, self.live

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, inputs = kwargs or {}, _tensors(args, kwargs)
        if op is aten._local_scalar_dense.default and args[0].is_meta:
            self.reads += 1
            return True
        if op is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == CPU:
            self.reads += 1
            return torch.zeros(args[0].shape, dtype=args[0].dtype, device=CPU)
        if op is not aten.copy_.default and len({t.device for t in inputs if t.ndim}) > 1:
            raise RuntimeError(f"{op} mixes devices")
        result = op(*args, **kwargs)
        if formula := flop_registry.get(op.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        for tensor in _tensors(result):
            if tensor.is_meta and id(storage := tensor.untyped_storage()) not in self._storages:
                self._storages.add(id(storage))
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, key, size):
        self._storages.discard(key)
        self.live -= size


def hollow_generator(name, cache, turbo=()):
    """A full-size model in bfloat16 on the meta device. Call it inside a `Ledger`."""
    engine = Engine(name, cache=cache, turbo=turbo)
    use(engine, Accelerator(META, torch.bfloat16, turbo=frozenset(turbo)))
    return seeded.load(engine.spec(), engine.runtime)


def counted_peak_gb(name, cache, small, **settings):
    """Of one full-size world's steps on the meta device, the depth network included."""
    accelerator = Accelerator(META, torch.bfloat16, small=small)
    with Ledger() as ledger, patch.object(acceleration, "_open", lambda *_: accelerator):
        plan = Plan(name, {"cache": cache, "device": "meta"})
        engine = seeded_engine(Engine(name, **plan.options), plan.scene)
        with engine.start(plan.scene, steps=1, **settings) as world:
            gc.collect()
            ledger.reset()
            for _ in range(engine.load().generator.shapes_in_steps + 1):
                world.step("w")
        return ledger.peak / 1e9


class Stander:
    """Steps a generator in place, with no world around it."""

    def __init__(self, generator, settings):
        self.spec, self.number = generator.spec, 0
        self.camera = Camera.centred(self.spec.width, self.spec.height)
        self.frame = np.zeros((self.spec.height, self.spec.width, 3), np.uint8)
        self.depth = np.ones(self.frame.shape[:2], np.float32)
        self.cloud = Cloud.of_photo(self.frame, self.depth, self.camera)
        self.rollout = generator.start(self.frame, self.camera, settings)

    def poses(self, frames):
        return np.tile(np.eye(4), (frames + 1, 1, 1))

    def step(self):
        self.number += 1
        poses = self.poses(self.spec.frames_in(self.number))
        request = StepInput(self.number, "", poses, self.frame, self.depth, self.cloud)
        clip = finish(self.rollout.step(request))
        clip.accept()
        return clip
