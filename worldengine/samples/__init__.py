"""Pictures to start from. The photos are reduced crops from Debian's lomiri-wallpapers-16.04."""

from dataclasses import dataclass
from pathlib import Path

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Sample:
    name: str
    title: str
    credit: str
    image: Path
    depth: Path | None = None
    intrinsics: tuple[float, float, float, float] | None = None


SAMPLES = {
    sample.name: sample
    for sample in (
        Sample("trail", "Mountain trail", "Aitzol Berasategi, CC BY 4.0", _HERE / "trail.jpg"),
        Sample("meadow", "Autumn meadow", "Aitzol Berasategi, CC BY 4.0", _HERE / "meadow.jpg"),
        Sample(
            "street",
            "Rendered street",
            "Ray-cast by worldengine, with exact depth",
            _HERE / "street.png",
            _HERE / "street-depth.npy",
        ),
    )
}
