# The Atari settings of Espeholt et al. 2018, with every departure of this project turned off.
# Add --network resnet for the paper's deep model.
network: shallow
total_steps: 50_000_000  # 200M frames
length: 20
batch_size: 32
batch_growth: 1
gamma: 0.99
entropy_cost: 0.01
baseline_cost: 0.5
max_grad_norm: 40
clip_rewards: true

optimizer: rmsprop
lr: 6.0e-4
lr_schedule: linear
decay: 0.99
momentum: 0
epsilon: 0.01

vtrace_lambda: 1
rho_bar: 1
c_bar: 1
explore_after: 0
bound_cost: 0
separate_value: false
replay_ratio: 0
ratio_clip: 0
clip_from: actor
average_updates: 1
prediction_cost: 0
all_action_cost: 0
all_action_after: 0
anneal_after: 0
random_shift: 0
normalize_observations: false
normalize_features: false
normalize_advantages: false
normalize_values: false
balance_tasks: false
keep_background: false
