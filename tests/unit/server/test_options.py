import pytest
from typer import Typer
from typer.testing import CliRunner

from worldengine.errors import InvalidInput
from worldengine_server.cli import Command, build
from worldengine_server.cli.options import engine_options


def parsed(*arguments, **variables):
    app, given = Typer(), []
    app.command(cls=Command)(engine_options()(lambda *, options: given.append(options)))
    CliRunner().invoke(app, arguments, env=variables, catch_exceptions=False)
    return given[0].size, given[0].turbo, given[0].eager


def test_options_are_read_from_text_and_from_variables():
    assert parsed() == (None, set(), False)
    arguments = "--size=416x240", "--turbo=fp8, tiny-vae", "--eager"
    assert parsed(*arguments) == ((416, 240), {"fp8", "tiny-vae"}, True)
    assert parsed(WORLDENGINE_TURBO="all", WORLDENGINE_SIZE="", WORLDENGINE_EAGER="0") == (
        None,
        {"fp8", "tiny-vae", "step-cache", "sage-attention"},
        False,
    )


@pytest.mark.parametrize(
    ("given", "cause"),
    [("--size=832", "WIDTHxHEIGHT"), ("--size=830x480", "of 16"), ("--turbo=on", "fp8")],
)
def test_a_bad_option_is_refused_before_any_process_starts(given, cause):
    with pytest.raises(InvalidInput, match=cause):
        parsed(given)


@pytest.mark.parametrize("given", ["--model=preview", "--turbo=all", "--slots=2"])
def test_a_replica_refuses_what_only_a_worker_can_use(given):
    arguments = ["serve", "--redis=redis://127.0.0.1:1", given]
    result = CliRunner().invoke(build(), arguments, env={"COLUMNS": "200"})
    assert result.exit_code == 2
    assert f"'{given.partition('=')[0]}': with --redis, give this to" in result.output
