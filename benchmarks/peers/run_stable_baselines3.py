"""A2C, the nearest that Stable-Baselines3 has to IMPALA. Prints the frames learned from."""

import os

import ale_py
import gymnasium as gym
import torch
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

gym.register_envs(ale_py)


class Report(BaseCallback):
    def _on_step(self):
        return True

    def _on_rollout_start(self):
        print("frames", 4 * self.num_timesteps, flush=True)


if __name__ == "__main__":
    torch.set_num_threads(int(os.environ["CORES"]))
    envs = make_atari_env("BreakoutNoFrameskip-v4", n_envs=8, seed=0, vec_env_cls=SubprocVecEnv)
    A2C("CnnPolicy", VecFrameStack(envs, 4), n_steps=20, device="cpu").learn(10**9, Report())
