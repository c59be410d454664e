"""`worldengine download`: prepare a node that will run without the hub."""

from worldengine.settings import Options
from worldengine_server.cli.options import Models, engine_options


@engine_options("weights", "depth_model", "turbo")
def download(
    model: Models = None,
    *,
    options: Options,
) -> None:
    """Fetch all that the models need into HF_HOME. Default: the models that a GPU serves."""
    from worldengine import Engine
    from worldengine.family import families

    usual = [spec for family in families() for spec in family.defaults]
    for files, folder in Engine(*model or usual, **dict(options)).download().items():
        print(f"{files.title} ({files.licence}): {folder}")
    print("Everything is here. Set HF_HUB_OFFLINE=1 on a node without the hub.")
