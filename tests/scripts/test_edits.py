"""Copies of the scripts, edited as users edit them."""

import torch
from helpers import parse, refusal, rewind, script_file, train

SHORT = "--limit-train 32 --limit-eval 9 --global-batch-size 8 --epochs 3 --log-every 1"
REGRESSION = script_file("regression")
WITH_TANH = "\ndef build_model(args, spec): return nn.Sequential(nn.Linear(20, 5), nn.Tanh(), nn.Linear(5, 1))"


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_changed_model_is_refused_everywhere_and_nothing_is_touched(edited, tmp_path, capsys):
    (table := tmp_path / "new.csv").write_text(",".join(f"x{n}" for n in range(20)) + "\n" + ",".join("1" * 20))
    train(edited(REGRESSION), finished := tmp_path / "run", SHORT)
    stopped = rewind(finished, tmp_path / "stopped", 8)
    before, tanh, predictor = (
        snapshot(finished) | snapshot(stopped),
        edited(REGRESSION, more=WITH_TANH),
        edited(script_file("predict")),
    )
    for folder in finished, stopped:
        assert "layer 1 is Tanh, but was ReLU" in refusal(train, tanh, folder, SHORT)
        assert "layer 1 is Tanh" in refusal(
            predictor.main, parse("predict", folder, table, "--output", tmp_path / "o.csv")
        )
    assert snapshot(finished) | snapshot(stopped) == before
    predictor.main(parse("predict", finished, table, "--allow-changed-model --output", tmp_path / "o.csv"))
    assert train(tanh, stopped, SHORT, "--allow-changed-model")["resumed_from_step"] == 8
    assert capsys.readouterr().err.count("the model differs") == 2
    assert len(list(stopped.glob("source/regression*.py"))) == 2


def test_any_other_edit_gets_a_warning_on_a_finished_run_too(edited, tmp_path, capsys):
    outcome = train(edited(REGRESSION), tmp_path / "run", SHORT)
    assert "regression.py --output-dir" in outcome["command"] and outcome["working_folder"] and "git_commit" in outcome
    assert (tmp_path / "run/source/regression.py").read_text() == script_file("regression").read_text()
    train(edited(REGRESSION, more="# an edit"), tmp_path / "run", SHORT)
    assert "regression.py has changed" in capsys.readouterr().err


def test_an_upgrade_that_changes_a_librarys_layers_is_no_refusal(edited, tmp_path, monkeypatch, capsys):
    train(module := edited(REGRESSION), tmp_path / "run", SHORT)
    monkeypatch.setattr(torch.nn, "ReLU", torch.nn.ReLU6)
    monkeypatch.setattr("common._core.record.provenance.version", lambda name: "99")
    assert train(module, rewind(tmp_path / "run", tmp_path / "later", 8), SHORT)["resumed_from_step"] == 8
    assert "is ReLU6, but was ReLU" in capsys.readouterr().err
