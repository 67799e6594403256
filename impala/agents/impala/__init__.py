"""IMPALA (Espeholt et al. 2018): an actor-critic that corrects for policy lag with V-trace."""

from impala.agents.contracts import Algorithm
from impala.agents.impala.actor import ImpalaActor, unroll_layout
from impala.agents.impala.config import ImpalaConfig
from impala.agents.impala.learner import ImpalaLearner, learner_bytes
from impala.envs.spaces import EnvSpec
from impala.networks.actor_critic import ActorCritic
from impala.networks.config import NetworkConfig


def _network(spec: EnvSpec, network: NetworkConfig, config: object = None) -> ActorCritic:
    return ActorCritic(spec, network)


IMPALA = Algorithm(
    ImpalaConfig,
    _network,
    unroll_layout,
    learner_bytes,
    ImpalaActor,
    ImpalaLearner,
)
