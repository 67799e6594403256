"""RLlib's IMPALA with a local learner. Prints the frames learned from."""

import os

import gymnasium as gym
import ray
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack
from ray.tune.registry import register_env


def make_env(_):
    env = gym.make("ale_py:ALE/Breakout-v5", frameskip=1, repeat_action_probability=0.0)
    return wrap_atari_for_new_api_stack(env, dim=84, framestack=4)


if __name__ == "__main__":
    cores = int(os.environ["CORES"])
    ray.init(
        address="local", num_cpus=cores + 1, include_dashboard=False, _node_ip_address="127.0.0.1"
    )
    register_env("breakout", make_env)
    nature = DefaultModelConfig(
        conv_filters=[[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"]],
        head_fcnet_hiddens=[],
        vf_share_layers=True,
    )
    nature.conv_filters.append([512, 7, 1, "valid"])  # the dense layer, shared by both heads
    algorithm = (
        IMPALAConfig()
        .environment("breakout", clip_rewards=True)
        .env_runners(num_env_runners=cores, num_envs_per_env_runner=8, rollout_fragment_length=20)
        .learners(num_learners=0)
        .training(train_batch_size_per_learner=160)
        .rl_module(model_config=nature)
        .reporting(min_time_s_per_iteration=2)
        .build_algo()
    )
    while True:
        learner = algorithm.train().get("learners", {}).get("default_policy", {})
        if steps := learner.get("num_module_steps_trained_lifetime"):
            print("frames", 4 * int(steps), flush=True)
