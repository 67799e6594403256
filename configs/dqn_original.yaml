# The settings of the prioritized Double DQN script that this project replaces.
algorithm: dqn
env: MountainCar-v0
envs_per_actor: 1
mlp_units: 128,128,256
normalize_observations: false
rescale_values: false
replaysize: 1_000_000
warmup_steps: 50_000
batch_size: 32
chunk_steps: 4
samples_per_insert: 8  # a batch every 4 steps
gamma: 0.99
n_step: 3
alpha: 0.6
beta: 0.4
sync_period: 5
epsilon_start: 0.6
epsilon_end: 0.1
max_repeat: 1

optimizer: adam
lr: 2.5e-4
lr_schedule: constant
optimizer_epsilon: 1.0e-8
