"""`worldengine download`: prepare a node that will run without the hub."""

from worldengine_server.cli import options


def download(
    model: options.Models = None,
    weights: options.Weights = None,
    depth_model: options.DepthModel = None,
    turbo: options.Turbo = None,
) -> None:
    """Fetch all that the models need into HF_HOME. Default: the models that a GPU serves."""
    from worldengine import Engine
    from worldengine.family import GPU_MODELS
    from worldengine.geometry.depth.sources import depth_files
    from worldengine.models.magicworld.inventory import needed
    from worldengine.runtime.hub import fetch

    chosen = options.engine_options(None, None, weights, depth_model, False, turbo)
    engine = Engine(*model or GPU_MODELS, **chosen)
    parts = {
        files: spec.folder
        for spec in engine.specs.values()
        for files in (*needed(spec, engine.runtime), depth_files(spec, engine.runtime))
        if files
    }
    for files, beside in parts.items():
        print(f"{files.title} ({files.licence}): {fetch(files, engine.runtime, beside)}")
    print("Everything is here. Set HF_HUB_OFFLINE=1 on a node without the hub.")
