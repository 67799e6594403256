"""This project, on the peers' batch. Prints the frames learned from."""

import os
import sys

import impala

if __name__ == "__main__":
    impala.train(
        game_name="breakout", network=sys.argv[1], actors=int(os.environ["CORES"]), device="cpu",
        length=20, batch_size=8, replay_ratio=0, log_seconds=1,
        callback=lambda row: print("frames", 4 * 160 * row["updates"], flush=True),
    )  # fmt: skip
