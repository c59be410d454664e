"""Where and how an engine's networks run: device, precision, compilation and CUDA graphs."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from threading import RLock
from time import perf_counter
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from worldengine.errors import InvalidInput, OutOfMemory
from worldengine.runtime.attention import KERNELS, QUANTISED, exact_kernels, is_installed
from worldengine.runtime.context import Runtime
from worldengine.runtime.fp8 import Fp8Linear
from worldengine.runtime.graphs import Capture, CudaCapture, Graph
from worldengine.runtime.probe import choose_device, missing_compiler
from worldengine.runtime.tuning import ACTIVE, JITTERED, Candidates, Tuning, first_line
from worldengine.settings import Options, TurboPart

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class Accelerator:
    """One device, opened once for an engine. By default it is the reference: eager float32.

    Each large model has a copy with its own `tuning`; the copies share the lock and `failed`.
    """

    device: torch.device
    dtype: torch.dtype = torch.float32
    compiler: str | None = None
    """A `torch.compile` backend."""
    capture: Capture | None = None
    turbo: frozenset[TurboPart] = frozenset()
    candidates: Candidates = field(default_factory=dict)
    """What a model tries at its first load. Without any, it keeps `tuning`."""
    tuning: Tuning = field(default_factory=lambda: Tuning(compilation="default", graphs=True))
    small: bool = False
    """Whether memory is so short that models must trade speed for it."""
    setbacks: list[str] = field(default_factory=list)
    """What was given up, and why."""
    failed: dict[tuple[str, object], str] = field(default_factory=dict)
    """The choices of a tuning that raised an error, and why. From then on they have no effect."""
    _lock: RLock = field(default_factory=RLock)

    @property
    def tuning_in_effect(self) -> Tuning:
        """Quantised attention replaces the chosen kernel, but not the yardstick of rounding."""
        if QUANTISED in self.turbo and self.tuning.attention != JITTERED:
            return self.tuning.model_copy(update={"attention": QUANTISED})
        return self.tuning

    @contextmanager
    def running(self) -> Iterator[None]:
        """For a network that is neither compiled nor tuned, and so need not wait for others."""
        on_gpu = self.device.type == "cuda"
        with torch.no_grad(), torch.cuda.device(self.device if on_gpu else -1):
            try:
                yield
            except torch.OutOfMemoryError as error:
                raise OutOfMemory(
                    "The GPU ran out of memory. The world is unchanged; close other worlds or "
                    "serve fewer models, and try again."
                ) from error

    @contextmanager
    def working(self) -> Iterator[None]:
        """`running` under `tuning`, one thread at a time: compiling changes the whole process."""
        tuning, cudnn = self.tuning_in_effect, torch.backends.cudnn
        with self._lock, self.running(), ExitStack() as stack:
            stack.callback(ACTIVE.reset, ACTIVE.set(tuning))
            stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            cudnn.benchmark = tuning.convolutions == "timed"
            yield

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

    @property
    def seeding_device(self) -> torch.device:
        """Where to draw seeded weights. They start as float32, which a small GPU cannot hold."""
        return torch.device("cpu") if self.small and self.device.type == "cuda" else self.device

    def device_name(self) -> str:
        on_gpu = self.device.type == "cuda"
        return torch.cuda.get_device_name(self.device) if on_gpu else self.device.type

    def device_bytes(self) -> int:
        """Bytes of the device that this process may use."""
        if self.device.type == "cuda":
            share = torch.cuda.get_per_process_memory_fraction(self.device)
            return int(share * torch.cuda.get_device_properties(self.device).total_memory)
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def compiled(self, function: Callable[P, T]) -> Callable[P, T]:
        """Compile a function for each shape that it meets, in the mode of the active tuning."""
        if self.compiler is None:
            return function

        @cache
        def in_mode(mode: str) -> Callable[P, T]:
            backend = self.compiler or ""
            return torch.compile(
                function, backend=backend, mode=mode, fullgraph=True, dynamic=False
            )

        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if (mode := ACTIVE.get().compilation) and ("compilation", mode) not in self.failed:
                try:
                    with torch._dynamo.config.patch(recompile_limit=64):
                        return in_mode(mode)(*args, **kwargs)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # from dynamo, inductor, Triton or a missing C compiler
                    self.failed["compilation", mode] = first_line(error)
                    self.give_up("compilation" if mode == "default" else mode, error)
            return function(*args, **kwargs)

        return call

    def graphed(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Replay a function of tensors whose shapes, and all other addresses, never change."""
        graph: Graph | None = None

        def call(*inputs: Tensor) -> Tensor:
            nonlocal graph
            if self.capture is None or not ACTIVE.get().graphs or ("graphs", True) in self.failed:
                return function(*inputs)
            try:
                graph = graph or Graph(function, inputs, self.capture)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self.failed["graphs", True] = first_line(error)
                self.give_up("CUDA graphs", error)
            return (graph or function)(*inputs)

        return call

    def give_up(self, what: str, error: Exception) -> None:
        self.setbacks.append(f"Running without {what}: {first_line(error)}")
        log.warning("%s", self.setbacks[-1])


def open_accelerator(runtime: Runtime) -> Accelerator:
    return runtime.shared(Accelerator, lambda: _open(runtime.options, runtime.needs.roomy_gb))


def _open(options: Options, roomy_gb: float) -> Accelerator:
    name = choose_device(options.device)
    try:
        device = torch.zeros(1, device=name).add(1).device  # a build may lack this card's kernels
    except (RuntimeError, AssertionError) as error:
        said = f"The device {name!r} cannot be used: {first_line(error)}"
        if options.device or roomy_gb:
            raise InvalidInput(said) from error
        log.warning("Running on the CPU, since no model needs a GPU. %s", said)
        device = torch.device("cpu")
    accelerator = Accelerator(device, turbo=options.turbo)
    if device.type == "cuda":
        equip(accelerator, options, roomy_gb)
    try_kernels(accelerator)
    return accelerator


def equip(accelerator: Accelerator, options: Options, roomy_gb: float) -> None:
    """Give a GPU its precision, and the candidates that this machine can run."""
    _use_prebuilt_kernels()
    accelerator.dtype = torch.bfloat16
    accelerator.small = accelerator.device_bytes() < roomy_gb * 1e9
    accelerator.candidates = {"attention": exact_kernels(), "convolutions": ["timed"]}
    if options.eager:
        return
    if reason := missing_compiler():
        accelerator.give_up("compilation", FileNotFoundError(reason))
    else:
        keep_compiled_code(options.cache / "compiled")
        accelerator.compiler = "inductor"
        accelerator.candidates["compilation"] = ["default", "max-autotune-no-cudagraphs"]
    # Graphs come last, since they record whatever was chosen before them.
    accelerator.capture, accelerator.candidates["graphs"] = CudaCapture(accelerator.device), [True]


def _use_prebuilt_kernels() -> None:
    """From 2.13 on, torch sends some eager operations to Triton, which needs a C compiler."""
    if native := getattr(torch.backends, "python_native", None):
        for language in native.all_dsls:
            getattr(native, language).disable()


def try_kernels(accelerator: Accelerator) -> None:
    """Do without the kernels that this card lacks, or that give a wrong answer on it."""
    random = torch.Generator().manual_seed(0)
    inputs = torch.randn(3, 1, 256, 2, 128, generator=random)
    x = inputs.to(accelerator.device, accelerator.dtype)

    def works(what: str, compute: Callable[[], Tensor], expected: Tensor, exact: bool) -> bool:
        try:
            with accelerator.running():
                error = float((compute().float().cpu() - expected).norm() / expected.norm())
            if not error < (0.02 if exact else 0.1):
                raise ArithmeticError(f"its result is {error:.0%} off")
        except Exception as error:  # a library of kernels may raise anything
            accelerator.give_up(what, error)
            return False
        return True

    def attends(name: str) -> bool:
        expected = KERNELS["torch"](*inputs)
        return works(f"{name} attention", lambda: KERNELS[name](*x), expected, name != QUANTISED)

    if names := accelerator.candidates.get("attention"):
        accelerator.candidates["attention"] = [*filter(attends, names)]
    if QUANTISED in accelerator.turbo and not (is_installed(QUANTISED) and attends(QUANTISED)):
        log.info("The turbo part %s is left out: it needs the sageattention package", QUANTISED)
        accelerator.turbo -= {QUANTISED}
    if QUANTISED in accelerator.turbo:
        accelerator.candidates.pop("attention", None)
    if "fp8" in accelerator.turbo:
        linear = torch.nn.Linear(128, 128).requires_grad_(False)
        expected = linear(inputs[0])
        if not works("FP8", lambda: Fp8Linear(linear.to(x))(x[0]), expected, exact=False):
            accelerator.turbo -= {"fp8"}


def keep_compiled_code(folder: Path) -> None:
    """Torch's own place is under /tmp, which a restart empties. The operator's choice stands."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # Importing torch's compiler already writes its default into the environment.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
