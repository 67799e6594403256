"""Sample Factory, asynchronous and with V-trace. Prints the frames learned from."""

import os
import sys

from sample_factory.algo.learning.learner import Learner
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.train import make_runner
from sf_examples.atari.train_atari import parse_atari_args, register_atari_components

# With V-trace on, version 2.1.1 crashes in its summaries. Its processes import this file too.
Learner._should_save_summaries = lambda self: False


class Report(AlgoObserver):
    def on_training_step(self, runner, training_iteration_since_resume):
        print("frames", runner.env_steps[0], flush=True)


if __name__ == "__main__":
    register_atari_components()
    flags = f"""
        --env=atari_breakout --device=cpu --async_rl=True --with_vtrace=True
        --normalize_returns=False --num_workers={os.environ["CORES"]} --num_envs_per_worker=8
        --worker_num_splits=1 --rollout=20 --recurrence=20 --batch_size=160
        --num_batches_per_epoch=1 --num_epochs=1 --decorrelate_envs_on_one_worker=False
    """
    _, runner = make_runner(parse_atari_args(flags.split() + sys.argv[1:]))
    runner.register_observer(Report())
    runner.init()
    runner.run()
