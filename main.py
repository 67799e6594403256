"""Train an agent: python main.py --actors 2 --game_name breakout"""

import sys

from impala.cli import main

if __name__ == "__main__":
    sys.exit(main())
