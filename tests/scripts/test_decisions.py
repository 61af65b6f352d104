"""A run that goes on keeps its options, columns and hold-out, whatever a new run would decide."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import refusal, results, rewind, script, script_file, weight_gap, words

from common import options
from common.data import cache, hold_out
from common.data.tables import encoding

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")
FLAGS = "--data table.csv --target y --checkpoint-period 30 --keep-checkpoints 9"
REGRESSION = script_file("regression")


def write_table(shift=0):
    rows = (f"{n * 7 % 13},{'uvw'[n % 3]},{n * 7 % 13 + n % 3 + shift}.{n}\n" for n in range(60))
    Path("table.csv").write_text("a,kind,y\n" + "".join(rows))


def train(*flags, module="regression"):
    script(module).main(script(module).parse_args(words(FLAGS, *flags)))


@pytest.fixture
def unfinished():
    """In its default folder. The unbroken run is in `finished`."""
    write_table()
    train()
    (folder,) = Path("runs").iterdir()
    return rewind(folder.rename("finished"), folder, 30)


@pytest.fixture
def new_defaults(monkeypatch, tmp_path):
    monkeypatch.setattr(hold_out, "SPLIT_SEED", 1)
    monkeypatch.setattr(encoding, "MOST_ONE_HOT", 2)
    monkeypatch.setenv("DDP_RECIPES_CACHE", str(tmp_path / "another-cache"))


def is_as_unbroken(folder):
    held_out = {(each / "held_out.json").read_text() for each in (folder, Path("finished"))}
    return (
        results(folder)["resumed_from_step"] == 30 and weight_gap(folder, Path("finished")) == 0 and len(held_out) == 1
    )


def test_a_default_folders_run_gives_a_command_none_of_its_decisions(unfinished, new_defaults, capsys):
    train()
    assert f"Training anew. {unfinished} holds an unfinished run, but" in capsys.readouterr().out
    (new,) = Path().glob("runs/*/results.json")
    assert results(new.parent)["data_digest"] != results(Path("finished"))["data_digest"]


@pytest.mark.parametrize("flag", ["", "--overwrite"])
def test_new_rules_for_columns_and_hold_outs_reach_only_new_runs(unfinished, new_defaults, flag):
    train("--output-dir", unfinished, flag)
    assert is_as_unbroken(unfinished)
    script("score").main(script("score").parse_args(words(unfinished, "--data table.csv --output scores")))
    assert json.loads(Path("scores/scores.json").read_text())["rmse"] == results(unfinished)["validation"]["rmse"]
    train("--output-dir new")
    assert results(Path("new"))["data_digest"] != results(unfinished)["data_digest"]


def test_a_new_recipe_reaches_only_new_runs(unfinished, edited, monkeypatch):
    module = edited(REGRESSION, ("lr=0.01", "lr=0.02"), ("hidden=64", "hidden=8"), ("240 / steps", "50 / steps"))
    assert "regression.py has been edited" in refusal(lambda: train("--output-dir", unfinished, module=module))
    shutil.copytree(unfinished, "replaced")
    train("--output-dir replaced --overwrite", module=module)
    assert results(Path("replaced"))["options"]["lr"] == 0.02
    monkeypatch.setenv("DDP_RECIPES_CONTINUE", str(unfinished))
    train(module=module)
    assert is_as_unbroken(unfinished)


def test_other_data_gets_none_of_a_runs_decisions(unfinished):
    write_table(shift=100)
    assert "other samples" in refusal(train, "--output-dir", unfinished)
    train()
    train("--output-dir", unfinished, "--overwrite")
    cards = [json.loads(each.read_text()) for each in Path("runs").glob("*/model.json")]
    assert [card["spec"]["target"]["mean"] > 100 for card in cards] == [True, True]


def test_a_flag_that_is_left_out_or_a_default_from_the_environment_makes_another_run(edited, monkeypatch):
    write_table()
    train("--output-dir given --epochs 1 --lr 0.5")
    assert "--lr is 0.01, but 0.5" in refusal(train, "--output-dir given --epochs 1")
    module = edited(
        REGRESSION, ("parser.table_flags()", "parser.table_flags(); parser.flag('--task', task(), '')"), more=TASK
    )
    train("--output-dir run --epochs 1", module=module)
    monkeypatch.setenv("TASK", "2")
    assert "--task is 2" in refusal(lambda: train("--output-dir run --epochs 1", module=module))


TASK = "\ndef task(): return __import__('os').environ.get('TASK', '1')"


def test_a_new_run_under_the_name_of_the_pretrained_one_brings_its_own_columns():
    for shift in 0, 100:
        write_table(shift)
        train("--output-dir first --overwrite --epochs 1")
        write_table()
        train("--output-dir further --overwrite --epochs 1 --pretrained first --accept drift")
        first, further = (json.loads(Path(each, "model.json").read_text())["spec"] for each in ("first", "further"))
        assert first == further


def test_a_resume_decodes_nothing_again(unfinished, monkeypatch):
    monkeypatch.setattr(cache, "Writer", None)
    train()
    assert is_as_unbroken(unfinished)


def test_a_run_that_has_lost_its_lists_takes_no_other_hold_out(unfinished, monkeypatch):
    for name in "splits.json", "held_out.json":
        (unfinished / name).unlink()
    monkeypatch.setattr(hold_out, "SPLIT_SEED", 1)
    assert "the hold-out is another" in refusal(train, "--output-dir", unfinished)


def test_a_new_default_of_a_shared_flag_reaches_only_new_runs(unfinished, monkeypatch):
    declare = options.Parser.flag

    def with_another_default(parser, name, default, *rest, **more):
        declare(parser, name, 1.0 if name == "--clip-grad" else default, *rest, **more)

    monkeypatch.setattr(options.Parser, "flag", with_another_default)
    train("--output-dir", unfinished)
    train("--output-dir new --epochs 1")
    assert is_as_unbroken(unfinished) and results(Path("new"))["options"]["clip_grad"] == 1


def test_a_smaller_micro_batch_names_the_run_that_it_passes_over(unfinished, capsys, monkeypatch):
    train("--batch-size 16")
    assert f"{unfinished} holds an unfinished run, but --batch-size is 16" in capsys.readouterr().out
    monkeypatch.setenv("DDP_RECIPES_CONTINUE", str(unfinished))
    train("--batch-size 16")
    assert results(unfinished)["resumed_from_step"] == 30


@pytest.mark.parametrize("source", ["run", "link", "run/best.safetensors", "run/checkpoints/step-00000001"])
def test_a_run_does_not_start_from_its_own_folder(source):
    write_table()
    train("--output-dir run --epochs 1")
    Path("link").symlink_to("run")
    before = Path("run/model.safetensors").read_bytes()
    for flag in "", "--overwrite":
        assert "the run's own folder" in refusal(train, "--output-dir run --epochs 2 --pretrained", source, flag)
    assert Path("run/model.safetensors").read_bytes() == before
