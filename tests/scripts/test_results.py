"""From a run to a result: scoring, uneven classes, timm's models, ONNX, pictures of masks, and comparing."""

import csv
import json
import shutil
import sys
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    checkpoint_steps,
    launch_command,
    logged,
    parse,
    predict,
    refusal,
    results,
    rewind,
    run,
    script,
    script_file,
    train,
    weight_gap,
)
from made_data import class_folders, mask_folders, noise, save, stripes
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy.stats import binomtest
from sklearn import metrics as sklearn

from common import tools
from common.cli.compare import compare
from common.data import load_images
from common.metrics import ClassificationMetrics
from common.tools.tiles import class_map_in_tiles

RUNS = {
    "cifar100": ("photos", "--model compact --image-size 16 --lr 0.01 --mean 0.4 --std 0.3 --batch-size 3"),
    "fashion_mnist": ("photos", "--image-size 8x6 --lr 0.1 --batch-size 3"),
    "segmentation": ("masks", "--batch-size 2 --ignore-index 255"),
    "regression": ("table", "--recipe table --target y"),
}
every_script = pytest.mark.parametrize("name", RUNS)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("results")
    (root / "table").mkdir()
    for split, size in ("train", 6), ("val", 3), ("test", 5):
        class_folders(root / "photos" / split, ["=ant", "bee", "cat"], size)
        mask_folders(root / "masks" / split, [stripes(0, 1 + n % 2, 255, width=16 + n) for n in range(size)])
        rows = (f"{n % size},{'uv'[n % 2]},{500 + n * size}\n" for n in range(9 * size))
        (root / "table" / f"{split}.csv").write_text("a,kind,y\n" + "".join(rows))
    for name, (data, flags) in RUNS.items():
        train(name, root / name, flags, "--epochs 5 --keep-checkpoints 9 --checkpoint-period 1 --data", root / data)
    return root


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def score(folder, data, output, *flags):
    script("score").main(parse("score", folder, "--data", data, "--output", output, *flags))
    return json.loads((output / "scores.json").read_text()), read(output / "samples.csv")


def export(folder, output):
    script("export").main(parse("export", folder, "--output", output))
    return onnxruntime.InferenceSession(output)


@every_script
def test_scoring_the_runs_own_split_gives_its_results(root, name, tmp_path):
    data = shutil.copytree(root / RUNS[name][0], tmp_path / "moved")
    scores, rows = score(root / name, data, tmp_path / "last")
    assert scores == results(root / name)["test"] and len(rows) == scores["samples"]
    assert Image.open(tmp_path / "last/report.png").width == 1400
    if name == "regression":
        badness = [abs(float(row["truth"]) - float(row["prediction"])) for row in rows]
        assert all(float(row["truth"]) == pytest.approx(500 + 5 * int(row["row"])) for row in rows)
    else:
        badness = [-float(row["miou"]) if "miou" in row else row["truth"] != row["prediction"] for row in rows]
        assert len({row["path"] for row in rows}) == len(rows) and all(Image.open(row["path"]) for row in rows)
    assert badness == sorted(badness, reverse=True)


def test_the_best_weights_and_an_unfinished_run_are_scored(root, tmp_path):
    folder, photos = root / "fashion_mnist", root / "photos"
    by_step = {row["step"]: row["loss"] for row in logged(folder) if row.get("split") == "validation"}
    assert score(folder, photos / "val", tmp_path / "a", "--best")[0]["loss"] == by_step[results(folder)["best_step"]]
    stopped = rewind(folder, tmp_path / "stopped", step := checkpoint_steps(folder)[1])
    assert score(stopped, photos, tmp_path / "b", "--split validation")[0]["loss"] == by_step[step]
    assert "another --output" in refusal(score, folder, photos, folder)


def test_classes_go_by_name_and_a_wrong_label_comes_first(root, tmp_path):
    shutil.copytree(root / "photos/test/cat", tmp_path / "new/cat")
    shutil.copy(root / "photos/test/bee/0.png", tmp_path / "new/cat/really-a-bee.png")
    # With enough steps for BatchNorm's statistics to settle, or the answers follow the processor's rounding.
    flags = (
        "--model compact --image-size 16 --global-batch-size 18 --epochs 60 --score-period 60 --checkpoint-period 60"
    )
    train("cifar100", tmp_path / "run", flags, "--data", root / "photos")
    scores, rows = score(tmp_path / "run", tmp_path / "new", tmp_path / "out")
    assert scores["class_recall"] == {"=ant": None, "bee": None, "cat": 5 / 6}
    assert rows[0]["path"].endswith("really-a-bee.png") and (rows[0]["truth"], rows[0]["prediction"]) == ("cat", "bee")
    class_folders(tmp_path / "new", ["dog"])
    assert "no class dog" in refusal(score, root / "cifar100", tmp_path / "new", tmp_path / "out")


def test_a_hold_out_is_found_again_and_the_runs_layout_flags_bind_only_its_own_files(root, tmp_path):
    for index in range(10):
        save(tmp_path / f"flat/{index}.png", noise(index))
    (tmp_path / "key.csv").write_text("id,label\n" + "".join(f"{n},{['bee', 'cat'][n % 2]}\n" for n in range(10)))
    flags = "--max-steps 1 --labels", tmp_path / "key.csv", "--data", tmp_path / "flat"
    held_out = train("fashion_mnist", folder := tmp_path / "run", *flags)["validation"]
    assert score(folder, tmp_path / "flat", tmp_path / "a", "--split validation")[0] == held_out
    assert score(folder, tmp_path / "flat", tmp_path / "b")[0] == held_out
    assert score(folder, tmp_path / "flat", tmp_path / "b", "--split train")[0]["samples"] == 8
    shutil.copytree(tmp_path / "flat", tmp_path / "other/cat")  # the table would fit these names too
    save(tmp_path / "other/cat/0.png", noise(99))
    assert {row["truth"] for row in score(folder, tmp_path / "other", tmp_path / "c")[1]} == {"cat"}


@pytest.mark.slow
def test_scoring_on_three_processes(root, tmp_path):
    flags = root / "segmentation", "--data", root / "masks", "--output", tmp_path / "three"
    assert "rank 2 of 3" in run(launch_command(3, script_file("score"), *flags), tmp_path / "log")
    scores, rows = score(root / "segmentation", root / "masks", tmp_path / "one")
    assert read(tmp_path / "three/samples.csv") == rows
    assert json.loads((tmp_path / "three/scores.json").read_text())["class_iou"] == scores["class_iou"]


def test_macro_f1_and_recall_equal_scikit_learns_and_the_examples_are_spread():
    rng, metrics = np.random.default_rng(0), ClassificationMetrics({"classes": list("abcdefgh")})
    truth = np.sort(rng.integers(0, 6, 300))  # g is only predicted, and h is neither
    logits = rng.normal(size=(300, 8)) + 2 * np.eye(8)[truth] - 99 * np.eye(8)[7]
    for part in np.array_split(np.arange(300), 7):
        metrics.add(torch.tensor(logits[part]), torch.tensor(truth[part]), torch.zeros(len(part), 2, 2, 1))
    scores, recall = metrics.scores(), sklearn.recall_score(truth, logits.argmax(1), labels=range(6), average=None)
    assert scores["macro_f1"] == pytest.approx(sklearn.f1_score(truth, logits.argmax(1), average="macro"))
    assert scores["class_recall"] == pytest.approx(dict(zip("abcdef", recall), g=None, h=None))
    shown = [(label, label == guess) for _, label, guess in metrics._choose_examples(metrics.examples)]
    assert sorted(shown) == [(label, right) for label in range(6) for right in (False, True)]


def test_class_balance_gives_plain_pytorchs_weighted_mean(tmp_path, capsys):
    class_folders(class_folders(tmp_path / "photos/train", ["a"], 20), ["b"], 2)
    class_folders(tmp_path / "photos/val", ["a", "b"], 1)
    flags = "--lr 1 --max-steps 1 --global-batch-size 22 --batch-size 5 --class-balance 1 --data", tmp_path / "photos"
    train("fashion_mnist", tmp_path / "run", *flags)
    assert "far from even" in capsys.readouterr().err
    data = load_images(args := parse("fashion_mnist", *flags), 1, 10)
    torch.manual_seed(0)
    model, (images, labels, _) = (
        script("fashion_mnist").build_model(args, data.spec),
        data.train.__getitems__(range(22)),
    )
    F.cross_entropy(model(images / 255), labels, weight=torch.tensor([1 / 20, 1 / 2])).backward()
    expected = {name: parameter - parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(load_file(tmp_path / "run/model.safetensors"), expected)


@every_script
def test_the_onnx_file_gives_the_runs_answers(root, name, tmp_path):
    session = export(root / name, tmp_path / "model.onnx")
    model = trained_model(root / name)
    test = script("score").load(model, {}).evaluation[-1]
    inputs, truth, _ = test.__getitems__(range(len(test)))
    outputs, notes = torch.tensor(session.run(None, {"input": inputs.numpy()})[0]), session.get_modelmeta()
    if name == "regression":
        errors = outputs[:, 0] - (truth * model.spec["target"]["std"] + model.spec["target"]["mean"])
        assert errors.abs().mean().item() == pytest.approx(results(root / name)[test.name]["mae"], rel=1e-4)
    else:
        assert inputs.dtype == torch.uint8 and json.loads(notes.custom_metadata_map["classes"]) == model.spec["classes"]
        loss = F.cross_entropy(outputs, truth.long(), ignore_index=-1).item()
        assert loss == pytest.approx(results(root / name)[test.name]["loss"], rel=1e-3, abs=1e-5)
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


def test_an_export_that_disagrees_is_not_written(root, tmp_path):
    module = script("export")
    wrong = module.convert(torch.nn.Linear(3, 1).eval(), trained_model(root / "regression").spec)
    with mock.patch.object(module, "convert", return_value=wrong):
        assert "differ" in refusal(export, root / "regression", tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("model", ["convnext_atto", "vit_tiny_patch16_224"])
def test_timms_models_start_from_their_weights_resume_predict_and_export(root, model, tmp_path):
    (source := tmp_path / "source").mkdir()
    save_file(weights := timm.create_model(model).state_dict(), source / "model.safetensors")
    (source / "config.json").write_text(json.dumps({"architecture": model}))
    flags = "--epochs 2 --batch-size 9 --lr 1e-5 --clip-grad 1 --pretrained", source, "--data", root / "photos"
    outcome = train("cifar100", folder := tmp_path / "run", *flags)
    kernel = next(name for name in weights if weights[name].ndim == 4)
    assert outcome["options"]["model"] == model
    assert 0 < (load_file(folder / "model.safetensors")[kernel] - weights[kernel]).abs().max() < 1e-4
    train("cifar100", rewind(folder, tmp_path / "resumed", 2), *flags)
    assert weight_gap(tmp_path / "resumed", folder) == 0
    shutil.rmtree(source)
    predict(folder, photo := save(tmp_path / "one.png", noise(0, 32, 32)), tmp_path / "out.csv")
    logits = export(folder, tmp_path / "model.onnx").run(None, {"input": np.asarray(Image.open(photo))[None]})[0]
    confidence = float(read(tmp_path / "out.csv")[0]["confidence"])
    assert torch.tensor(logits).softmax(1).max().item() == pytest.approx(confidence, abs=1e-4)


def test_an_unknown_model_is_explained(tmp_path):
    flags = "--data synthetic --model resnet5"
    assert "timm.list_models()" in refusal(train, "cifar100", tmp_path, flags)


def test_overlays_leave_the_ids_alone_and_tiles_keep_the_photos_size(root, tmp_path):
    photo, folder = save(tmp_path / "in/large.png", noise(0, 50, 70)), root / "segmentation"
    predict(folder, photo, tmp_path / "plain")
    predict(folder, photo, tmp_path / "ids", "--overlays", tmp_path / "drawn")
    assert (tmp_path / "ids/large.png").read_bytes() == (tmp_path / "plain/large.png").read_bytes()
    assert len(Image.open(tmp_path / "drawn/large.png").getcolors(2**24)) > 1000
    predict(folder, photo, tmp_path / "tiled", "--longest-side 60")
    tiled = np.asarray(Image.open(tmp_path / "tiled/large.png"))
    assert tiled.shape == (50, 70) and (tiled != np.asarray(Image.open(tmp_path / "plain/large.png"))).any()
    assert "overwrite" in refusal(predict, folder, photo, tmp_path / "ids", "--overlays", tmp_path / "ids")


@pytest.mark.parametrize("shape", [(5, 7), (16, 24), (17, 25), (61, 100)])
def test_tiles_give_what_the_whole_picture_would(shape):
    def network(pixels):
        seen.append(pixels.shape[1] * pixels.shape[2])
        return F.avg_pool2d(pixels.permute(0, 3, 1, 2).float(), 5, 1, 2)

    pixels, seen = torch.tensor(noise(0, *shape)), []
    tiled = class_map_in_tiles(network, pixels, [24, 16])
    assert max(seen) <= 24 * 16 and (tiled == network(pixels[None])[0].argmax(0).numpy()).all()


def test_compare_shows_what_differs_without_torch(root, tmp_path):
    flags = RUNS["fashion_mnist"][1], "--epochs 5 --lr 0.00025 --data", root / "photos"
    other = train("fashion_mnist", tmp_path / "other", *flags)
    folders = root / "fashion_mnist", tmp_path / "other", rewind(tmp_path / "other", tmp_path / "stopped", 24)
    program = "import sys; sys.modules['torch'] = None; from common.cli import main; main()"
    output = run([sys.executable, "-c", program, "compare", *folders, tmp_path / "absent"], tmp_path / "log", status=1)
    header, first, second, third = (line.split() for line in output.splitlines()[:4])
    assert header[:2] == ["run", "lr"] and "seed" not in header and (first[1], second[1]) == ("0.1", "0.00025")
    assert second[header.index("test/loss")] == f"{other['test']['loss']:.4f}"
    assert "(unfinished)" in third and "absent" in output


def test_compare_gives_the_mean_over_seeds_and_passes_over_a_check_of_the_data(root, tmp_path, capsys):
    flags = "--max-steps 2 --limit-eval 9"
    losses = [train("regression", tmp_path / str(seed), flags, "--seed", seed)["test"]["loss"] for seed in range(3)]
    train("regression", tmp_path / "other", flags, "--lr 0.1")
    with pytest.raises(SystemExit, match="^0$"):
        train("regression", tmp_path / "check", "--check-data")
    capsys.readouterr()
    compare(sorted(tmp_path.iterdir()))
    means = capsys.readouterr().out.split("seed or fold:")[1]
    assert f"{np.mean(losses):.4f} ± {np.std(losses, ddof=1):.4f}" in means and len(means.strip().splitlines()) == 2


def test_compare_looks_into_a_folder_of_runs_and_gives_each_task_a_table(root, tmp_path, capsys):
    for name in "fashion_mnist", "regression":
        shutil.copytree(root / name, tmp_path / name)
    compare([tmp_path])
    images, rows = capsys.readouterr().out.split("\n\n")
    assert str(tmp_path / "fashion_mnist") in images and "accuracy" in images and "rmse" not in images
    assert str(tmp_path / "regression") in rows and "rmse" in rows


def test_compare_joins_folds_that_have_adapted_an_option_each(tmp_path, capsys):
    noise = np.random.default_rng(0).normal(size=(40, 2))
    np.savetxt(tmp_path / "t.csv", noise @ [[1, 1], [0, 1]], delimiter=",", header="x,y", comments="")
    flags = "--recipe table --epochs 1 --target y --data", tmp_path / "t.csv"
    outcomes = [train("regression", tmp_path / str(fold), *flags, f"--fold {fold}/2") for fold in (1, 2)]
    assert outcomes[0]["options"]["gate_penalty"] != outcomes[1]["options"]["gate_penalty"]
    capsys.readouterr()
    compare([tmp_path / "1", tmp_path / "2"])
    assert "±" in capsys.readouterr().out


@every_script
def test_a_score_on_few_samples_has_its_interval(root, name):
    outcome = results(root / name)
    ((score, (low, high)),) = outcome["intervals"]["test"].items()
    assert low <= round(outcome["test"][score], 4) <= high and low < high
    if score == "accuracy":
        expected = binomtest(round(15 * outcome["test"][score]), 15).proportion_ci(method="wilson")
        assert (low, high) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[]",
        '{"architectures": []}',
        '{"format_version": 3, "options": {"script": "cifar100"}, "task": "classification"}',
    ],
)
def test_a_damaged_or_foreign_folder_names_its_file(tmp_path, content):
    (tmp_path / "model.json").write_text(content)
    assert "model.json is damaged" in refusal(predict, tmp_path, tmp_path, tmp_path / "out.csv")


def test_a_run_with_sync_batchnorm_is_scored_on_a_cpu(root, tmp_path):
    card = shutil.copytree(root / "cifar100", tmp_path / "run") / "model.json"
    assert '"sync_batchnorm": false' in card.read_text()
    card.write_text(card.read_text().replace('"sync_batchnorm": false', '"sync_batchnorm": true'))
    assert score(card.parent, root / "photos", tmp_path / "out")[0] == results(card.parent)["test"]


@pytest.mark.slow
def test_prediction_under_the_launcher_is_done_once(root, tmp_path):
    flags = root / "fashion_mnist", root / "photos", "--output", tmp_path / "out.csv"
    assert run(launch_command(3, script_file("predict"), *flags), tmp_path / "log").count("Wrote") == 1
    assert len(read(tmp_path / "out.csv")) == 42


@pytest.mark.slow
@pytest.mark.parametrize("model", ["convnext_atto", "test_vit", "swin_tiny_patch4_window7_224"])
def test_timms_backbones_segment_any_size_from_their_weights_and_export(root, model, tmp_path):
    (source := tmp_path / "source").mkdir()
    save_file(weights := timm.create_model(model).state_dict(), source / "model.safetensors")
    (source / "config.json").write_text(json.dumps({"architecture": model}))
    flags = "--recipe transfer --epochs 1 --image-size 45x37 --limit-train 2 --pretrained", source
    outcome = train("segmentation", folder := tmp_path / "run", *flags, "--data", root / "masks")
    first = next(each for each in weights.values() if each.ndim == 4)
    (trained,) = (each for each in load_file(folder / "model.safetensors").values() if each.shape == first.shape)
    assert 0 < (trained - first).abs().max() < 1e-4, "it starts from the weights, at its own learning rate"
    assert score(folder, root / "masks", tmp_path / "scores")[0] == outcome["test"]
    predict(folder, photo := save(tmp_path / "one.png", noise(0, 37, 45)), tmp_path / "out")
    logits = export(folder, tmp_path / "model.onnx").run(None, {"input": np.asarray(Image.open(photo))[None]})[0]
    assert (logits[0].argmax(0) == np.asarray(Image.open(tmp_path / "out/one.png"))).mean() > 0.99


def test_a_backbone_that_cannot_work_is_refused_by_name(tmp_path):
    flags = "--data synthetic --limit-train 2 --model"
    assert "nasnetalarg is none" in refusal(train, "segmentation", tmp_path, flags, "nasnetalarg")
    assert "inception_v3 gives no feature maps of 64×64" in refusal(
        train, "segmentation", tmp_path, flags, "inception_v3"
    )
    save_file({"other.weight": torch.ones(1)}, tmp_path / "other.safetensors")
    other = "test_convnext --pretrained", tmp_path / "other.safetensors"
    assert "do not fit test_convnext" in refusal(train, "segmentation", tmp_path, flags, *other)


def trained_model(folder):
    return tools.TrainedModel(folder, ROOT / "scripts", False, False, torch.device("cpu"))


def test_no_tool_prints_the_escape_sequences_in_a_users_names(tmp_path, capsys):
    photos = class_folders(tmp_path / "photos", ["a\x1b[2J", "b\x1b[2J"], each=5)
    train("fashion_mnist", tmp_path / "run", "--image-size 4 --lr 0 --epochs 1 --data", photos)
    score(tmp_path / "run", photos, tmp_path / "scores")
    assert "never predicted" in (printed := capsys.readouterr().out.rpartition("Weights:")[2]) and "\x1b" not in printed
    outcome = results(tmp_path / "run")
    outcome["validation"]["recall of a\x1b[2J"] = 0.5
    (tmp_path / "run/results.json").write_text(json.dumps(outcome))
    compare([tmp_path / "run"])
    assert "recall of a\\x1b[2J" in capsys.readouterr().out
