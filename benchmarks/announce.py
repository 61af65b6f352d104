"""Runs one of our scripts unchanged, and says when its first step is done. Started by speed.py."""

import importlib
import sys

from torch.optim.optimizer import register_optimizer_step_post_hook


def announce(*_: object) -> None:
    if not announced:
        announced.append(True)
        print("first step done", flush=True)


if __name__ == "__main__":
    announced: list[bool] = []
    register_optimizer_step_post_hook(announce)
    script = importlib.import_module(f"common.scripts.{sys.argv[1]}")
    script.main(script.parse_args(sys.argv[2:]))
