"""One narrow rule keeps secrets out of a run's files, and takes no setting for one."""

import argparse
import collections
import json
from pathlib import Path

import pytest
import torch
from habits import mlp, table
from helpers import logged, predict, refusal, train
from torch.utils.data import DataLoader

from common import Accelerator
from common.accelerator import secrets

pytestmark = pytest.mark.usefixtures("in_tmp_path_without_reports")
KEY = "Zx81kQ0pLm27"


@pytest.mark.parametrize(
    "value",
    [
        *({name: KEY} for name in "db_pass pwd comet_key hf_token_write clientSecret key token".split()),
        *({name: f"a#{KEY}"} for name in "password_prod db_password_2 api_key2 mysql_pwd secret_prod".split()),
        {"auth": ("me", KEY)},
        [f"db.password=x&{KEY}", "--opts", "DB.PASSWORD", KEY, "-password", KEY, "--api-key", f"-{KEY}"],
        {"api_keys": [KEY, KEY]},
        {"credentials": {"of_the_store": KEY}},
        ["--api-keys", KEY, KEY, "--lr", "1"],
        [f"--password=a b {KEY}", f"db.password={KEY}"],
        {"url": f"https://{KEY}@host/x"},
        {"url": f"pg://me:{KEY}/a@{KEY}@host/db"},
        {"url": f"https://host/x?X-Amz-Signature={KEY}&sig={KEY}&token={KEY}"},
        {"notify": f"https://hooks.slack.com/services/T01/B02/{KEY}"},
        {"notify": f"https://discord.com/api/webhooks/123/{KEY}"},
        {"webhook_url": f"https://host/{KEY}"},
        {"header": f"Authorization: Bearer {KEY}"},
        {"command": f"train.py --api-key {KEY} --lr 1"},
        {"extra": json.dumps({"nested": {"api_key": KEY}})},
        {"extra": str(collections.UserDict(api_key=KEY))},
        {"extra": argparse.Namespace(inner={"password": KEY})},
        {"note": "hf_" + KEY * 3},
    ],
)
def test_a_secret_is_known_by_its_name_or_its_form(value):
    assert KEY not in str(secrets.hidden(value)) and secrets.hidden(secrets.hidden(value)) == secrets.hidden(value)
    assert secrets.blanked(secrets.hidden(value)) == secrets.blanked(value)


SETTINGS = """
model_key=resnet18 model_key=convnext_tiny.fb_in22k_ft_in1k_384 model_key=meta-llama/Llama-3.1-8B-Instruct
arch_key=ViT-B/32 pool_token=last pad_token=[PAD] eos_token=<|endoftext|> placeholder_token=<cat-toy> token=sks
token_type=bpe sort_key=len key=layer4.2.conv3.weight first_pass=greedy pass=forward auth=basic signature=v2
key_file=keys/2024.pem dataset_key=CIFAR100 obs_key=X_pca50 task_key=HalfCheetah-v4 batch_key=donor_id2 sig=gauss2d
secret_size=100 password_file=~/.pgpass tokenizer=bert-base-uncased revision=9f86d081884c7d659a2feaa0c55ad015
url=hf://datasets/me/set@v2 url=http://host:80/a@b url=abfss://images@account.host/x url=https://host/?key=resnet18
api_key_env=MY_KEY prior_authorization=-1 password_length=twelve
name=sk-learn-baseline-with-scaling name=hf_resnet50 cache_key=2024-01-01-000001
"""


@pytest.mark.parametrize("setting", SETTINGS.split())
def test_a_setting_is_no_secret(setting):
    name, _, value = setting.partition("=")
    for form in {name: value}, [f"--{name}", value], [f"--{setting}"], [setting]:
        assert secrets.hidden(form) is form


def test_scores_and_sentences_are_no_secrets():
    row = {"recall": {"reset_password": 0.9, "secret": 3}, "max_api_tokens": 5000, "text": "the flag bearer arrived"}
    assert secrets.hidden(row) is row
    assert secrets.hidden(tokens := ["the", "password", "is"]) is tokens


@pytest.mark.parametrize("gap", ["-1", "pending"])
def test_prediction_reads_a_gap_as_training_did_whatever_its_column_is_called(gap):
    rows = (f"{gap if n % 5 == 0 else n * 7 % 13},{n * 37 % 101},{n}\n" for n in range(50))
    Path("t.csv").write_text("prior_authorization,x,y\n" + "".join(rows))
    missing = f"--missing prior_authorization={gap}"
    train("regression", Path("run"), "--data t.csv --target y --epochs 1 --group-by none", missing)
    predict("run", "t.csv", "stored.csv")
    predict("run", "t.csv", "given.csv", missing)
    assert Path("stored.csv").read_text() == Path("given.csv").read_text()


def test_an_abbreviated_flags_secret_is_hidden_by_its_value():
    known = secrets.found_in({"password": "hunter2"})
    words = ["--passw", "hunter2", "--pa=hunter2", "-phunter2", "--lr", "1"]
    shown = ["--passw", "<secret>", "--pa=<secret>", "-p<secret>", "--lr", "1"]
    assert secrets.hidden_in_command(words, known) == shown


def test_logs_and_variables_lose_their_secrets_and_nothing_else(capsys):
    def script(kill_at=None):
        accelerator, net = Accelerator(run_dir="run", config={"api_key": KEY}, log_with="tensorboard"), mlp()
        model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters()), DataLoader(table(16), 8))
        registered = {"password": KEY, "epochs": 0}
        accelerator.register_for_checkpointing(registered)
        uploads, hub_token = [], f"{KEY}-first"
        for epoch in accelerator.epochs(loader, 3):
            if epoch == kill_at:
                raise InterruptedError
            for x, _ in loader:
                accelerator.backward(model(x).mean())
                optimizer.step()
            registered["epochs"] += 1
            uploads.append((epoch, url := f"https://host/{epoch}?sig={KEY}"))
            hub_token += "-renewed"
            accelerator.log({"upload": {"to": [url], "api_key": KEY, "epoch": epoch}})
        accelerator.end_training()
        return registered, uploads, hub_token

    with pytest.raises(InterruptedError):
        script(kill_at=2)
    registered, uploads, hub_token = script()
    assert registered == {"password": KEY, "epochs": 3} and hub_token == f"{KEY}-first-renewed"
    assert uploads[1:] == [(1, "https://host/1?sig=<secret>"), (2, f"https://host/2?sig={KEY}")]
    assert logged(Path("run"))[-1]["upload"] == {
        "to": ["https://host/2?sig=<secret>"],
        "api_key": "<secret>",
        "epoch": 2,
    }
    said = "".join(capsys.readouterr())
    assert all(each in said for each in ("files: api_key", "the logged 'upload'", "the variable uploads"))
    assert KEY not in said and not any(
        KEY.encode() in each.read_bytes() for each in Path().rglob("*") if each.is_file()
    )


def test_a_dict_whose_keys_are_secrets_is_not_saved_and_stops_a_resume():
    def script(kill_at=None):
        accelerator, net, sizes = Accelerator(run_dir="run", config={}), mlp(), {}
        model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters()), DataLoader(table(16), 8))
        for epoch in accelerator.epochs(loader, 3):
            for x, _ in loader:
                accelerator.backward(model(x).mean())
                optimizer.step()
            if epoch == kill_at:
                raise InterruptedError
            sizes[f"https://host/{epoch}?sig={KEY}"] = epoch

    with pytest.raises(InterruptedError):
        script(kill_at=1)
    assert "\n  sizes (in " in refusal(script)
    assert not any(KEY.encode() in each.read_bytes() for each in Path().rglob("*") if each.is_file())
