"""A benchmark's results. `dataclasses.asdict` gives their JSON."""

from dataclasses import dataclass, field

from rich.console import Group
from rich.table import Table
from rich.text import Text


@dataclass
class Row:
    """One way of running a model."""

    path: str
    fps: float
    """Of each viewer, from actions in to video out."""
    seconds: float
    """How long it was sustained."""
    first_frame_ms: float
    """From an action to its video's bytes: the median."""
    slowest_ms: float
    peak_memory_gb: float | None = None
    """Reserved on a GPU; else the process's peak so far."""
    ready_seconds: float | None = None
    """Loading and compiling."""
    stages_ms: dict[str, float] = field(default_factory=dict)
    share_of_limit: float | None = None
    """Counted arithmetic over the devices' measured matrix rate."""
    communication_share: float | None = None
    """Of a group's time."""
    psnr_db: float | None = None
    """Against the first row's frames, on the same seed."""
    notes: list[str] = field(default_factory=list)


@dataclass
class Report:
    model: str
    weights: str
    """`real`, `seeded` or `none`."""
    size: str
    h264: bool
    """Whether the times include encoding."""
    hardware: str = ""
    depth: str = ""
    matrix_tflops: float | None = None
    parallel: int = 1
    parallel_gain: float | None = None
    """The first row's speed over that of one device."""
    rows: list[Row] = field(default_factory=list)

    def __rich__(self) -> Group:
        table = Table("path", "fps", "gain", "first frame", "memory", "of limit", "PSNR", "ready")
        for row in self.rows:
            table.add_row(
                row.path,
                f"{row.fps:.1f}",
                f"{row.fps / self.rows[0].fps:.2f}×",
                f"{row.first_frame_ms:.0f} ms",
                _shown("{:.1f} GB", row.peak_memory_gb),
                _shown("{:.0%}", row.share_of_limit),
                _shown("{:.1f} dB", row.psnr_db),
                _shown("{:.0f} s", row.ready_seconds),
            )
        stages = ", ".join(f"{name} {ms:.0f}" for name, ms in self.rows[0].stages_ms.items())
        return Group(
            Text(f"{self.model} at {self.size} on {self.hardware}", "bold"),
            Text(f"Weights: {self.weights}. Depth: {self.depth}."),
            table,
            Text(f"A step, in ms: {stages}."),
            *([Text(self._scaling())] if self.parallel_gain else []),
            *([] if self.h264 else [Text("av is not installed, so encoding is left out.")]),
            *(Text(f"{row.path}: {note}") for row in self.rows for note in row.notes),
        )

    def _scaling(self) -> str:
        return (
            f"{self.parallel} devices are {self.parallel_gain:.2f} times as fast as one. "
            f"Communication takes {self.rows[0].communication_share:.1%} of a step."
        )


def _shown(form: str, value: float | None) -> str:
    return "" if value is None else form.format(value)
