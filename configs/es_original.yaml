# The flags' defaults in the Evolution Strategies script that this project replaces.
# That script ignored lr and lr_decay. Here they act, and this lr is very high for this sigma.
algorithm: es
game_name: pong
n: 12
sigma: 0.01
lr: 0.5
lr_decay: 1
momentum: 0.9
weight_decay: 0.9
alt_rank: false
virtual_batch_norm: 128
max_episode_length: 100_000
models_per_thread: 1
max_gradient_updates: 100_000
