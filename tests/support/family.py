"""The tests' own models. With `site/` on its path, a process finds them by their entry point."""

from tests.support import inventor, loaders, puppet, stand_ins
from worldengine.family import Family, ModelSpec

FAMILY = Family(
    tuple(
        spec
        for module in (inventor, loaders, puppet, stand_ins)
        for spec in vars(module).values()
        if isinstance(spec, ModelSpec) and spec.loader.startswith(module.__name__)
    )
)
