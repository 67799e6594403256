"""Atari and Gymnasium environments behind one batched interface."""
