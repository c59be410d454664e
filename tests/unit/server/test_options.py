import pytest

from worldengine.errors import InvalidInput
from worldengine_server.cli.options import engine_options


def parsed(size=None, turbo=None):
    options = engine_options(None, size, None, None, False, turbo)
    return options["size"], options["turbo"]


def test_size_and_turbo_are_read_from_text():
    assert parsed() == (None, set())
    assert parsed("416x240", "fp8, tiny-vae") == ((416, 240), {"fp8", "tiny-vae"})
    assert parsed(turbo="all") == (None, {"fp8", "tiny-vae", "step-cache"})


@pytest.mark.parametrize(
    ("given", "cause"),
    [({"size": "832"}, "WIDTHxHEIGHT"), ({"size": "830x480"}, "of 16"), ({"turbo": "on"}, "fp8")],
)
def test_a_bad_option_is_refused_before_any_process_starts(given, cause):
    with pytest.raises(InvalidInput, match=cause):
        parsed(**given)
