"""What test_run.py runs in each process group."""

import json

import gan
import own_script
from accelerate import PartialState
from helpers import AUGMENTED, refused, rewind, train

from common import Accelerator
from common.metrics import Means

# Five passes of unequal size, then a short step of one sample.
CUT = "--bitwise --global-batch-size 14 --batch-size 3 --clip-grad 0.5 --epochs 2 --keep-checkpoints 9"
SHIPPED = f"{CUT} --data synthetic --limit-train 15 --limit-eval 5"
BITWISE = {
    "cifar100": f"{SHIPPED} {AUGMENTED} --model compact --image-size 8 --epochs 1 --checkpoint-every-steps 1",
    "fashion_mnist": f"{SHIPPED} {AUGMENTED} --image-size 8 --optimizer adamw",
    "segmentation": f"{SHIPPED} {AUGMENTED} --image-size 8 --class-balance 0.5",
    "regression": f"{SHIPPED} --momentum 0.9",
    "cifar100-speedrun": f"--recipe speedrun {SHIPPED} --image-size 24 --epochs 1 --class-balance 1",
    "segmentation-accurate": f"--recipe accurate {SHIPPED} --pretrained none --model resnet18 --image-size 40",
    "regression-table": f"--recipe table {SHIPPED}",
    "template": "--bitwise --global-batch-size 14 --batch-size 3 --epochs 2 --limit-train 15 --limit-eval 5",
    "own": "--bitwise --global-batch-size 12 --batch-size 5 --per-batch",
}
RELAYED = {"cifar100": 1, "own": 6}  # from this step of the group of three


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
        script = own_script if name == "own" else name.split("-")[0]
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
