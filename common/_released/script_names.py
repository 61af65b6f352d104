"""Names that `common.scripts` once had. They are added as a script is imported, so that no copy carries them."""

import importlib
from types import ModuleType
from typing import Any


def add_to(script: ModuleType) -> None:
    name = script.__name__.rpartition(".")[2]
    if name == "verify":
        earlier = vars(importlib.import_module("common._released.verify"))
        vars(script).update({key: value for key, value in earlier.items() if key not in vars(script)})
        return
    todays = script.evaluate

    def evaluate(run: Any, split: Any, *more: Any) -> Any:
        return todays(run, split, *more) if more else evaluate_with_plan(name, run, split)

    vars(script).update(evaluate=evaluate)


def evaluate_with_plan(script: str, run: Any, split: Any) -> None:
    from common.augment import preprocess  # verify.py must not import the core, which seeds the generators
    from common.metrics import ClassificationMetrics, RegressionMetrics, SegmentationMetrics

    kinds = {"regression": RegressionMetrics, "segmentation": SegmentationMetrics}
    metrics: Any = kinds.get(script, ClassificationMetrics)(run.data.spec)
    with run.evaluating(split, metrics) as (model, batches):
        for inputs, targets, keys in batches:
            if script == "regression":
                metrics.add(model(inputs).squeeze(1), targets)
            elif script == "segmentation":
                metrics.add(model(preprocess(inputs, run.args)), targets, inputs, split.full_masks(keys))
            else:
                metrics.add(model(preprocess(inputs, run.args)), targets, inputs)
