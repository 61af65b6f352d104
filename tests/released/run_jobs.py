"""What test_run.py runs in each process group."""

import json

import gan
import own_script
from accelerate import PartialState
from helpers import refused, rewind, train

from common import Accelerator
from common.metrics import Means

BITWISE = {
    "template": "--bitwise --global-batch-size 14 --batch-size 3 --epochs 2 --limit-train 15 --limit-eval 5",
    "own": "--bitwise --global-batch-size 12 --batch-size 5 --per-batch",
}
RELAYED = {"own": 6}  # from this step of the group of three


class Unshared(Means):
    def add(self, **values):
        self.mine = values["fit"].sum().item()

    def scores(self):
        return {"mine": getattr(self, "mine", 0)}


def main(root):
    accelerator = Accelerator(config={})
    size, rank, report = accelerator.num_processes, accelerator.process_index, {}
    here = root / str(size)

    def rewound(source, name, step):
        if rank == 0:
            rewind(source, here / name, step)
        PartialState().wait_for_everyone()
        return here / name

    for name, flags in BITWISE.items():
        script = own_script if name == "own" else name
        train(script, here / f"bitwise-{name}", flags)
        if size == 2 and name in RELAYED:
            train(script, rewound(root / "3" / f"bitwise-{name}", f"relayed-{name}", RELAYED[name]), flags)
    if size == 4:
        return
    own_script.seen.clear()
    train(own_script, here / "own", f"--workers {size - 1}")
    report["whole"], own_script.seen[:] = list(own_script.seen), []
    train(own_script, rewound(here / "own", "own-resumed", 6))
    report["resumed"] = list(own_script.seen)
    train(own_script, here / "per-batch", "--per-batch --global-batch-size 18 --batch-size 3")
    train(
        own_script,
        rewound(here / "per-batch", "per-batch-resumed", 4),
        "--per-batch --global-batch-size 18 --batch-size 3",
    )
    train(own_script, here / "drawn", "--drawn")
    train(own_script, rewound(here / "drawn", "drawn-resumed", 6), "--drawn")
    train(gan, here / "gan")
    train(gan, rewound(here / "gan", "gan-resumed", 6))
    report["wiped"] = refused(gan, here / "wiped", "--global-batch-size 16 --batch-size 2")
    report["alternating"] = refused(gan, here / "alternating", "--bitwise --batch-size 8")
    own_script.Means = Unshared
    report["unshared"] = refused(own_script, here / "unshared", "--epochs 1")
    (here / f"report-{rank}.json").write_text(json.dumps(report))
