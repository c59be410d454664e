"""The split networks against the whole ones. Members are threads here, with real gloo."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from worldengine.camera import Camera
from worldengine.models.egosim import plugin
from worldengine.models.wan.dit import DiT, DiTConfig
from worldengine.models.wan.split import SplitDiT
from worldengine.runtime.parallel.communicator import connect


@pytest.fixture(scope="module")
def together(tmp_path_factory):
    """Calls a function with each of so many members' communicators, and gives the results."""
    rendezvous = str(tmp_path_factory.mktemp("group") / "rendezvous")
    with ThreadPoolExecutor(8) as threads:
        join = partial(connect, rendezvous, size=8, device=torch.device("cpu"))
        members = list(threads.map(join, range(8)))

        def run(size, function):
            chosen = [member.at_most(size) for member in members[:size]]
            return list(threads.map(torch.no_grad()(function), chosen))

        yield run


def small_dit(heads, egosim=False):
    torch.manual_seed(0)
    sizes = {"dim": 12 * heads, "ffn_dim": 16, "text_dim": 8, "text_len": 4, "image_dim": 8}
    config = DiTConfig(num_heads=heads, num_layers=2, history_dim=16, ray_stride=1, **sizes)
    dit = DiT(config, plugin.build(config, width=32, every=2) if egosim else None)
    for weight in dit.plugin.parameters() if egosim else ():
        torch.nn.init.normal_(weight, std=0.3)
    return dit.requires_grad_(False)


def conditions(dit, frames, rows, columns, history, prompts):
    grid, poses = (2 * rows, 2 * columns), np.tile(np.eye(4), (frames, 1, 1))
    poses[:, 0, 3] = np.arange(frames)
    given = dit.condition(
        torch.randn(1, 16, frames, *grid),
        torch.randn(1, 24, frames, *grid),
        dit.read([torch.randn(n + 1, 8) for n in range(prompts)], torch.randn(1, 3, 8)),
        torch.randn(1, 16, history, *grid) if history else None,
        text_weight_BL1=torch.rand(1, (frames + history) * rows * columns, 1),
        geometry=dit.plugin and dit.plugin.prepare(Camera.centred(64, 64), poses, rows, columns),
    )
    return torch.randn(1, 16, frames, *grid), torch.tensor([500.0]), given


@pytest.mark.parametrize("members", [2, 4, 8])
@pytest.mark.parametrize("prompts", [1, 2])
@pytest.mark.parametrize(
    ("heads", "frames", "rows", "columns", "history", "egosim"),
    [
        pytest.param(12, 3, 3, 5, 2, False, id="uneven"),
        pytest.param(3, 9, 1, 1, 1, False, id="odd heads, members without history"),
        pytest.param(2, 3, 1, 1, 0, False, id="more members than tokens"),
        pytest.param(2, 3, 2, 3, 1, True, id="plug-in"),
    ],
)
def test_every_member_gets_the_whole_prediction(
    together, members, prompts, heads, frames, rows, columns, history, egosim
):
    dit = small_dit(heads, egosim)
    inputs = conditions(dit, frames, rows, columns, history, prompts)
    for prediction in together(members, lambda member: SplitDiT(dit, member)(*inputs)):
        torch.testing.assert_close(prediction, dit(*inputs))


def test_two_members_with_guidance_exchange_one_prediction_and_hold_no_copy(together):
    dit = small_dit(2)
    inputs = conditions(dit, 3, 2, 3, 1, prompts=2)

    def exchanges(member):
        before, split = member.calls, SplitDiT(dit, member)
        assert [*map(id, split.parameters())] == [*map(id, dit.parameters())]
        split(*inputs)
        return member.calls - before

    assert together(2, exchanges) == [1, 1]
