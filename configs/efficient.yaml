# The most score for each frame on Atari. The learner has much more to do, so it is meant for a GPU.
network: slim
random_shift: 3
prediction_cost: 1
all_action_cost: 1
all_action_after: 0
anneal_after: 0
entropy_cost: 0.003
gamma: 0.98
batch_size: 32
batch_growth: 1
replay_ratio: 15
replay_batches: 256  # about 4 GB on the learner's device
vtrace_lambda: 0.7
lr: 1.0e-3
