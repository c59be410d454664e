"""Where and how an engine's networks run: device, precision, compilation and CUDA graphs."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import RLock
from time import perf_counter
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend

from worldengine.errors import InvalidInput, OutOfMemory
from worldengine.runtime.context import Runtime
from worldengine.runtime.fp8 import Fp8Linear
from worldengine.runtime.graphs import Capture, CudaCapture, Graph
from worldengine.settings import Options, TurboPart

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_CUDNN_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


@dataclass
class Accelerator:
    """By default, the reference: eager float32."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    compiler: str | None = None
    """A `torch.compile` backend."""
    capture: Capture | None = None
    attention: list[SDPBackend] | None = None
    """Kernels by preference; torch takes the first that suits the card and the shapes."""
    turbo: frozenset[TurboPart] = frozenset()
    setbacks: list[str] = field(default_factory=list)
    """What was given up, and why."""
    _lock: RLock = field(default_factory=RLock)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Every use of the networks is inside this, one thread at a time.

        Kernel choice and compilation change state of the whole process, and a model may be
        warming up on one thread while another steps.
        """
        with self._lock, torch.no_grad(), ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
            if self.attention:
                stack.enter_context(sdpa_kernel(self.attention, set_priority=True))
            try:
                yield
            except torch.OutOfMemoryError as error:
                raise OutOfMemory(
                    "The GPU ran out of memory. The world is unchanged; close other worlds or "
                    "serve fewer models, and try again."
                ) from error

    @contextmanager
    def stage(self, name: str, timings: dict[str, float]) -> Iterator[None]:
        """`working`, waited for, with the seconds added to `timings`."""
        with self.working():
            started = perf_counter()
            yield
            self.wait()
            timings[name] = timings.get(name, 0) + perf_counter() - started

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def device_bytes(self) -> int:
        """Bytes of the device that this process may use."""
        if self.device.type == "cuda":
            share = torch.cuda.get_per_process_memory_fraction(self.device)
            return int(share * torch.cuda.get_device_properties(self.device).total_memory)
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def compiled(self, function: Callable[P, T]) -> Callable[P, T]:
        """Compile a function without side effects, for each shape that it meets."""
        if self.compiler is None:
            return function
        fast = torch.compile(function, backend=self.compiler, fullgraph=True, dynamic=False)

        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if self.compiler is not None:
                try:
                    with torch._dynamo.config.patch(recompile_limit=64):
                        return fast(*args, **kwargs)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # from dynamo, inductor, Triton or a missing C compiler
                    self.compiler = None
                    self.give_up("compilation", getattr(error, "inner_exception", error))
            return function(*args, **kwargs)

        return call

    def graphed(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Replay a function of tensors whose shapes, and all other addresses, never change."""
        graph: Graph | None = None

        def call(*inputs: Tensor) -> Tensor:
            nonlocal graph
            if graph is None and self.capture is not None:
                try:
                    graph = Graph(function, inputs, self.capture)
                except torch.OutOfMemoryError:
                    raise
                except RuntimeError as error:
                    self.capture = None
                    self.give_up("CUDA graphs", error)
            return (graph or function)(*inputs)

        return call

    def give_up(self, what: str, error: Exception) -> None:
        reason = str(error).strip().partition("\n")[0]
        self.setbacks.append(f"Running without {what}: {type(error).__name__}: {reason}")
        log.warning("%s", self.setbacks[-1])


def open_accelerator(runtime: Runtime) -> Accelerator:
    return runtime.shared(Accelerator, lambda: _choose(runtime.options))


def _choose(options: Options) -> Accelerator:
    try:
        device = torch.empty(0, device=options.device or _best_device()).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        raise InvalidInput(f"The device {options.device!r} cannot be used: {reason}") from error
    accelerator = Accelerator(device, turbo=options.turbo)
    if device.type == "cuda":
        accelerator.dtype, accelerator.attention = torch.bfloat16, _CUDNN_FIRST
        if not options.eager:
            keep_compiled_code(options.cache / "compiled")
            accelerator.compiler, accelerator.capture = "inductor", CudaCapture(device)
    try_kernels(accelerator)
    return accelerator


def _best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def try_kernels(accelerator: Accelerator) -> None:
    """Do without the kernels that this card or this build of torch turns out to lack."""
    x = torch.ones(1, 2, 256, 128, device=accelerator.device, dtype=accelerator.dtype)
    if accelerator.attention:
        try:
            with accelerator.working():
                attend(x, x, x)
        except RuntimeError as error:
            accelerator.attention = accelerator.attention[1:]
            accelerator.give_up("cuDNN attention", error)
    if "fp8" in accelerator.turbo:
        try:
            with accelerator.working():
                Fp8Linear(torch.nn.Linear(128, 128).to(x))(x)
        except (RuntimeError, ValueError) as error:
            accelerator.turbo -= {"fp8"}
            accelerator.give_up("FP8", error)


def keep_compiled_code(folder: Path) -> None:
    """Torch's own place is under /tmp, which a restart empties. The operator's choice stands."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # Importing torch's compiler already writes its default into the environment.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
