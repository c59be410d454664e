"""What `mini` declares. No weights ship, so it is always a folder that training wrote."""

from worldengine.family import Family, ModelSpec

MINI = ModelSpec(
    name="mini",
    summary="A small model, trained on made-up worlds, imagines what your photo does not show.",
    loader="worldengine.models.egosim.mini.generator:load",
    settings=("steps", "guide", "history", "memory", "text_on_unseen"),
    memory=True,
    uses_prompt=True,
    gives_depth=True,
)

FAMILY = Family(folder_models=(MINI,))
