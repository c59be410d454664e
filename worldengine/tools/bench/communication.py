"""How much of a group's time goes to its exchanges."""

from time import perf_counter

from torch.profiler import ProfilerActivity, profile

from worldengine.world import World

_EXCHANGES = ("gloo:", "ncclDevKernel", "ncclKernel")


def communication_share(world: World, on_gpu: bool) -> float:
    """Of the leader's time in some steps, waiting for slower members included.

    The profiler also sees into CUDA graphs, and a step that is not measured pays nothing.
    """
    world.step("w")  # the first has no past to attend to
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
        started = perf_counter()
        for _ in world.setup.spec.step_frames:
            world.step("w")
        seconds = perf_counter() - started
    exchanges = (event for event in trace.events() or () if event.name.startswith(_EXCHANGES))
    return float(sum(event.time_range.elapsed_us() for event in exchanges) / 1e6 / seconds)
