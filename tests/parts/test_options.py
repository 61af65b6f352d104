"""Flags and recipes."""

import json

import pytest
from helpers import parse, script, train

from common import options


@pytest.mark.parametrize(
    ("name", "flags", "sizes"),
    [
        ("cifar100", "", (100, 200)), ("cifar100", "--global_batch_size=512", (100, 512)),
        ("regression", "", (8, 16)), ("segmentation", "", (8, 16)),
        ("cifar100", "--recipe fast --batch-size 8", (8, 256)),
        ("fashion_mnist", "", (None, 64)), ("fashion_mnist", "--batch_size 8", (8, None)),
        ("fashion_mnist", "--batch-size 8 --global-batch-size 50", (8, 50)),
    ],
)  # fmt: skip
def test_batch_flags_override_the_recipe(name, flags, sizes):
    args = parse(name, flags)
    assert (args.batch_size, args.global_batch_size) == sizes


@pytest.mark.parametrize("flags", ["--epochs 0", "--lr nan", "--batch-size -1", "--image-size 3x", "--recipe best"])
def test_impossible_values_name_their_flag(flags, capsys):
    with pytest.raises(SystemExit):
        parse("cifar100", flags)
    assert flags.split()[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "steps"), [("--max-steps 13", 13), ("--max-steps 13 --epochs 2", 4), ("--max-steps 3", 3)]
)
def test_max_steps_sets_the_length_unless_the_epochs_given_end_first(tmp_path, flags, steps):
    assert train("regression", tmp_path, "--limit-train 32", flags)["steps"] == steps


def test_plain_flags_yield_to_the_recipe_and_unknown_recipe_keys_are_reported(capsys, tmp_path):
    parser = options.Parser("mine.py", "", {"only": {"hidden_size": 7, "batch_size": 2}})
    parser.add_argument("--hidden_size", type=int, default=3)
    parser.add_argument("--vocabulary", type=type(tmp_path), default="words.txt")
    parser.flag("--workers", 4, "a flag of the script's own, by the name of one of ours", type=int)
    args = parser.resolve([])
    assert (args.hidden_size, args.given, parser.resolve(["--hidden-size=9"]).hidden_size) == (7, [], 9)
    assert {"vocabulary": "words.txt", "workers": 4}.items() <= json.loads(json.dumps(options.experiment(args))).items()
    with pytest.raises(SystemExit):
        options.Parser("mine.py", "", {"only": {"learning_rate": 1}}).resolve([])
    assert "learning_rate" in capsys.readouterr().err


def test_a_mistyped_score_is_found_at_once_and_an_idle_flag_is_named(capsys, tmp_path):
    with pytest.raises(SystemExit):
        parse("cifar100", "--best-by max:acuracy")
    assert "the scores are accuracy" in capsys.readouterr().err
    train("regression", tmp_path, "--max-steps 1 --model linear --hidden 3")
    assert "--hidden has no effect" in capsys.readouterr().err


RECIPES = [
    (name, recipe)
    for name in ("cifar100", "fashion_mnist", "segmentation")
    for recipe in script(name).RECIPES
    if recipe != "reference"
]


@pytest.mark.parametrize(("name", "recipe"), RECIPES)
def test_every_recipe_trains_with_a_last_batch_of_one(tmp_path, name, recipe):
    source = parse(name, "--recipe", recipe).__dict__.get("pretrained")
    offline = f"--pretrained none --model {source.removeprefix('timm/').split('.')[0]}" if source else ""
    flags = f"--recipe {recipe} --data synthetic --limit-train 5 --limit-eval 3 --global-batch-size 4 --epochs 1"
    assert train(name, tmp_path, flags, offline)["steps"] == 2
