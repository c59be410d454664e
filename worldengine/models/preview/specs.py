"""What `preview` declares."""

from worldengine.family import Family, ModelSpec

PREVIEW = ModelSpec(
    name="preview",
    summary="Your photo in 3D, at once, on any computer. It mirrors what it cannot see.",
    loader="worldengine.models.preview.generator:load",
    settings=("memory",),
    memory=True,
    gives_depth=True,
    any_size=True,
    any_fps=True,
)

FAMILY = Family((PREVIEW,), defaults=(PREVIEW,))
