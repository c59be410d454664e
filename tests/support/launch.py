"""The `worldengine` command, with a test's own models added to the registry."""

import os
import pickle

from worldengine.family import MODELS
from worldengine_server.cli import main

if __name__ == "__main__":
    for spec in pickle.loads(bytes.fromhex(os.environ["TEST_MODEL_SPECS"])):
        MODELS[spec.name] = spec
    main()
