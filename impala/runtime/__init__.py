"""The launcher, the two loops, checkpoints and logs. Nothing here knows an algorithm by name."""
