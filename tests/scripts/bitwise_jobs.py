"""What test_bitwise.py runs in each process group."""

from helpers import AUGMENTED, rewind, train

from common import Accelerator

# Five micro-batches of unequal size, then a short step of one sample.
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
}


def main(root):
    accelerator = Accelerator(config={})
    here = root / str(accelerator.num_processes)
    for name, flags in BITWISE.items():
        train(name.split("-")[0], here / name, flags)
    if accelerator.num_processes == 2:
        if accelerator.is_main_process:
            rewind(root / "3/cifar100", here / "relayed", 1)
        accelerator.wait_for_everyone()
        train("cifar100", here / "relayed", BITWISE["cifar100"])
