"""Refusing, before it starts, a run that would not fit in this machine's memory."""

from impala.arrays import Layout, layout_bytes, layout_of
from impala.machine import find_device, require_memory
from impala.networks.policy_network import PolicyNetwork
from impala.runtime.config import Settings

_PROCESS_BYTES = 170_000_000  # Python and PyTorch, less the pages that processes share
_EMULATOR_BYTES = 1_000_000


def check_memory(
    settings: Settings, network: PolicyNetwork, layout: Layout, with_learner: bool = True
) -> None:
    run, algorithm = settings.run, settings.algorithm
    actors = run.actors if run.ray_address in (None, "local") else 0  # those on this machine
    weights, chunk = layout_bytes(layout_of(network.state_dict())), layout_bytes(layout)
    pages = actors if settings.takes_turns else 2
    shared = actors * chunk + pages * weights if actors else 0
    envs = run.envs_per_actor * (_EMULATOR_BYTES if settings.env.is_atari else 10_000)
    total = max(shared, chunk) + max(1, actors) * envs + actors * (_PROCESS_BYTES + weights)
    learner, advice = 0, "lower --actors"
    if with_learner:
        learner = algorithm.learner_bytes(network, settings.agent, layout) + 4 * weights
        # A deterministic run's checkpoints hold the replay, and are put together in memory.
        total += algorithm.replay_bytes(network, settings.agent) * (4 if run.deterministic else 1)
        advice = f"lower {'' if 'actors' in algorithm.fixed else '--actors, '}{algorithm.sizes}"
    require_memory(total, shared, learner, find_device(run.device, "--device"), advice)
