import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Results must not depend on whether the hub is in reach. Child processes inherit this.
os.environ.setdefault("WORLDENGINE_DEPTH_MODEL", "layout")
# Tests run side by side on tiny models, where torch's threads only spin in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def _private_folders(tmp_path_factory):
    """Tests leave no prompt embeddings or sessions in the home folder."""
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def real_data():
    """Other people's photos, posed clips and camera paths, which the repository may not carry."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("WORLDENGINE_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("no real test data: set WORLDENGINE_TEST_DATA")
    return folder
