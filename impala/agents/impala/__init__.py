"""IMPALA (Espeholt et al. 2018): an actor-critic that corrects for policy lag with V-trace."""

from impala.agents.contracts import Algorithm
from impala.agents.impala.actor import ImpalaActor, unroll_layout
from impala.agents.impala.config import ImpalaConfig
from impala.agents.impala.control import CONTROL_DEFAULTS
from impala.agents.impala.learner import ImpalaLearner, learner_bytes
from impala.networks.actor_critic import ActorCritic

IMPALA = Algorithm(
    ImpalaConfig,
    lambda spec, network, config: ActorCritic(spec, network, config.separate_value),
    unroll_layout,
    learner_bytes,
    ImpalaActor,
    ImpalaLearner,
    image_torso="smooth",
    multi_task=True,
    control_defaults=CONTROL_DEFAULTS,
)
