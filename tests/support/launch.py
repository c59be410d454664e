"""The `worldengine` command, with a test's own models added to the registry."""

import json
import os
from pathlib import Path

from worldengine.registry import MODELS, ModelSpec
from worldengine_server.cli import main

if __name__ == "__main__":
    for fields in json.loads(os.environ["TEST_MODEL_SPECS"]):
        fields["step_frames"] = tuple(fields["step_frames"])
        fields["folder"] = fields["folder"] and Path(fields["folder"])
        MODELS[fields["name"]] = ModelSpec(**fields)
    main()
