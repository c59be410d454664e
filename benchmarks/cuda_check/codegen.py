"""Inductor's CUDA code for a traced graph, and Triton's binaries of it, with no GPU."""

import copy
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import sympy
import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._guards import TracingContext
from torch._inductor import compile_fx, config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.dependencies import MemoryDep
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import ExternKernelSchedulerNode, NopKernelSchedulerNode
from torch._prims_common import suggest_memory_format
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

ARCHITECTURES = (80, 89, 90)
FIRST_WITH_FP8 = 89
CUDA = torch.device("cuda", 0)

H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    warp_size=32,
    regs_per_multiprocessor=65536,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
    L2_cache_size=50 << 20,
    total_memory=80 << 30,
)


def cudnn_layout(x, weight, *_):
    """cuDNN works channels-last if either tensor is."""
    last = torch.channels_last_3d if weight.ndim == 5 else torch.channels_last
    return last if last in map(suggest_memory_format, (x, weight)) else torch.contiguous_format


@contextmanager
def pretending():
    """Answer, as an H100 would, what the compiler asks of the card."""
    answers = {
        "torch.cuda.get_device_properties": H100,
        "torch.cuda.get_device_capability": (H100.major, H100.minor),
        "torch.cuda.current_device": 0,
        "torch.utils._triton.has_triton": True,
        "torch.utils._triton.triton_hash_with_backend": "",
        "torch._inductor.scheduler.has_triton": True,
        "torch._inductor.compile_fx._check_triton_bf16_support": None,
        "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": None,
        "torch._C._select_conv_backend": torch._C._ConvBackend.Cudnn,
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch(name, lambda *_, answer=answer, **__: answer))
        for owner in (CudaInterface, CudaInterface.Worker):
            stack.enter_context(patch.object(owner, "get_device_properties", lambda *_: H100))
        stack.enter_context(patch.object(CudaInterface, "get_compute_capability", lambda *_: 90))
        stack.enter_context(patch("torch._C._conv_determine_backend_memory_format", cudnn_layout))
        # Padding matrices is decided by timing them. These are aligned already.
        stack.enter_context(config.patch(shape_padding=False, fx_graph_cache=False))
        yield


@dataclass
class Code:
    """What Inductor made of one graph."""

    text: str
    sources: dict[str, str]
    """Each Triton kernel's, by its name."""
    traffic: list[sympy.Expr]
    """The bytes that each launch of a Triton kernel moves, in terms of the graph's free sizes."""


class _Generated(BaseException):
    """Stops Inductor before it loads its code, which needs the card."""


def generate(graph, inputs):
    """Inside a `torch.compile` backend: the code for `graph`, were its tensors on a GPU."""
    context, graph, sources = TracingContext.get(), copy.copy(graph), {}
    graph.graph = copy.deepcopy(graph.graph)
    for node in graph.graph.nodes:
        node.kwargs = {
            k: CUDA if isinstance(v, torch.device) else v for k, v in node.kwargs.items()
        }
    graph.recompile()
    traced = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    with context.fake_mode:
        inputs = _on_gpu(traced)
    define = PythonWrapperCodegen.define_kernel

    def keep(wrapper, name, body, *args, **kwargs):
        sources[name] = body.split("'''")[1]
        define(wrapper, name, body, *args, **kwargs)

    def stop(lowering):
        text = lowering.codegen()[0].value
        others = ExternKernelSchedulerNode | NopKernelSchedulerNode
        kernels = [node for node in lowering.scheduler.nodes if not isinstance(node, others)]
        raise _Generated(Code(text, sources, [_moved(node, lowering) for node in kernels]))

    with (
        patch.object(PythonWrapperCodegen, "define_kernel", keep),
        patch.object(GraphLowering, "compile_to_module", stop),
    ):
        try:
            compile_fx.compile_fx(graph, inputs)
        except _Generated as generated:
            return generated.args[0]
    raise AssertionError("Inductor generated no code.")


def _on_gpu(traced):
    """Tensors that share memory still do, since the compiler must allow for that."""
    storages = {}

    def moved(x):
        storage = x.untyped_storage()
        if storage not in storages:
            size = storage.nbytes() // x.element_size()
            storages[storage] = torch.empty(size, dtype=x.dtype, device=CUDA)
        return storages[storage].as_strided(x.shape, x.stride(), x.storage_offset()).detach()

    return [moved(x) if torch.is_tensor(x) else x for x in traced]


def _moved(kernel, lowering):
    """Each element that a kernel reads counts once, and so does each that it writes."""
    uses, own = kernel.read_writes, kernel.get_buffer_names()
    reads = [use for use in uses.reads if use.name not in own]
    writes = [use for use in uses.writes if use.name not in lowering.removed_buffers]
    total = sympy.S.Zero
    for group in (reads, writes):
        regions = defaultdict(set)
        for use in group:
            if isinstance(use, MemoryDep):
                regions[use.name].add((_centre(use), use.get_numel()))
        for name, parts in regions.items():
            elements = sympy.Min(sum(size for _, size in parts), lowering.get_numel(name))
            total += elements * lowering.get_dtype(name).itemsize
    return total


def _centre(use):
    """Equal for two accesses that take the same elements in another order."""
    first = use.index.subs(dict.fromkeys(use.ranges, 0))
    return first + use.index.subs({name: size - 1 for name, size in use.ranges.items()})


def build(name, source):
    """The architectures that the kernel is for, once Triton has made a binary for each."""
    kernel = getattr(PyCodeCache.load(source), name)
    meta, launch = kernel.triton_meta, kernel.configs[0]
    constants = meta["constants"] | launch.kwargs
    program = ASTSource(kernel.fn, meta["signature"], constants, meta["configs"][0])
    fp8 = any("fp8" in kind for kind in meta["signature"].values())
    wanted = [number for number in ARCHITECTURES if number >= FIRST_WITH_FP8 or not fp8]
    for number in wanted:
        options = {"num_warps": launch.num_warps, "num_stages": launch.num_stages}
        assert triton.compile(program, GPUTarget("cuda", number, 32), options).asm["cubin"]
    return wanted
