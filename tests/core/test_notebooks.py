"""Without a script file, the code is the running cell's, and that of the functions and classes that cells have made."""

import json
import sys
import textwrap

import pytest
from helpers import free_port, results, run

SETUP = """
import os, torch
from torch.utils.data import DataLoader
from common import Accelerator
from common.accelerator.display import report
report.draw_report = lambda *_: b""
SCALE = 1
def loss(outputs):
    return SCALE * outputs.square().mean()
class Net(torch.nn.Linear):
    def forward(self, rows):
        return super().forward(rows).tanh()
"""
TRAIN = """
accelerator = Accelerator(run_dir=os.environ.get("FOLDER"), config={})
torch.manual_seed(0)
net = Net(2, 1)
model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters()), DataLoader(torch.eye(2)))
for epoch in accelerator.epochs(loader, 3):
    if epoch == 2 and os.environ.get("STOP"):
        raise KeyboardInterrupt
    os.environ.setdefault("FIRST", str(epoch))
    for rows in loader:
        accelerator.backward(loss(model(rows)))
        optimizer.step()
accelerator.end_training()
"""
# What is run between the interruption and the second try, that try's cell, and its first epoch.
CASES = {
    "the same": ("", TRAIN, 2),
    "a comment": ("", f"# mine\n{TRAIN}", 2),
    "the same definitions, and a new one": (f"\n{SETUP}\ndef plot(): pass", TRAIN, 2),
    "the cell": ("", TRAIN.replace("loss(model", "-loss(model"), 0),
    "a function": ("def loss(outputs): return outputs.abs().mean()", TRAIN, 0),
    "a method": (SETUP.replace("tanh", "relu"), TRAIN, 0),
    "a constant": ("SCALE = 2", TRAIN, 0),
}
SESSION = """
import json, os, sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
setup, train, cases = json.loads(sys.argv[1])
first_epochs = {}
for folder in "", "named":
    for name, (between, again, _) in cases.items():
        os.makedirs(place := f"{os.environ['ROOT']}/{folder}/{name}")
        os.chdir(place)
        os.environ.update(STOP="1", FOLDER=folder)
        for cell in setup, train, between:
            shell.run_cell(cell, store_history=True)
        del os.environ["STOP"], os.environ["FIRST"]
        outcome = shell.run_cell(again, store_history=True)
        first_epochs[folder + name] = os.environ.pop("FIRST", None) or outcome.error_in_exec.message
open(os.environ["ROOT"] + "/first_epochs", "w").write(json.dumps(first_epochs))
os._exit(0)  # or the runs that were left unfinished would fail the session
"""


@pytest.fixture(scope="module")
def first_epochs(tmp_path_factory):
    root = tmp_path_factory.mktemp("notebook")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROOT", str(root))
        patch.setenv("IPYTHONDIR", str(root / "ipython"))
        run([sys.executable, "-c", SESSION, json.dumps([SETUP, TRAIN, CASES])], root / "log")
    return json.loads((root / "first_epochs").read_text())


@pytest.mark.parametrize("name", CASES)
def test_an_interrupted_cell_resumes_only_under_the_same_code(first_epochs, name):
    expected = CASES[name][2]
    assert first_epochs[name] == str(expected)
    assert first_epochs[f"named{name}"] == "2" if expected else "has been edited" in first_epochs[f"named{name}"]


def test_code_that_python_has_not_kept_does_not_resume_unasked(tmp_path, monkeypatch):
    (tmp_path / "input").write_text(SETUP + TRAIN)
    monkeypatch.setenv("FOLDER", "named")

    def from_standard_input(status):
        with (tmp_path / "input").open() as code:
            return run([sys.executable, "-"], tmp_path / "log", status, stdin=code, cwd=tmp_path)

    from_standard_input(0)
    assert "nothing says that the code is the same" in from_standard_input(1)


LAUNCHED = """
from accelerate import notebook_launcher
def train():
{body}
notebook_launcher(train, num_processes=2, master_addr="127.0.0.1", use_port="{port}")
"""


def test_notebook_launcher_trains_on_processes_that_are_forked_after_the_import(tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDER", "named")
    code = SETUP + LAUNCHED.format(body=textwrap.indent(TRAIN, "    "), port=free_port())
    run([sys.executable, "-c", code], tmp_path / "log", cwd=tmp_path)
    assert (results(tmp_path / "named")["world_size"], results(tmp_path / "named")["steps"]) == (2, 6)
