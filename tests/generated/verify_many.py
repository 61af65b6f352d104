"""python verify_many.py COUNT [FIRST_SEED]: verify.py on generated loops. Those of odd seeds have a planted fault."""

import contextlib
import io
import os
import sys
from pathlib import Path
from unittest import mock

os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")

from common.scripts import verify  # noqa: E402
from loop import FAULTS  # noqa: E402


def passes(seed, fault):
    arguments = [str(Path(__file__).with_name("loop.py")), str(seed), *filter(None, [fault])]
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.redirect_stderr(io.StringIO()):
        try:
            verify.main(verify.parse_args(arguments))
        except SystemExit as ending:
            assert ending.code == 1 and "FAILS" in said.getvalue(), ending
            return False, said.getvalue()
    return True, said.getvalue()


def main(count, first=0):
    wrong_passed = sound_failed = 0
    for seed in range(first, first + count):
        fault = list(FAULTS)[seed // 2 % len(FAULTS)] if seed % 2 else None
        passed, said = passes(seed, fault)
        wrong_passed += bool(fault) and passed
        sound_failed += not (fault or passed)
        print(f"seed {seed}, {fault or 'sound'}: {'passed' if passed else 'failed'}", flush=True)
        if passed == bool(fault):
            print(said, flush=True)
    print(f"{count} loops: {wrong_passed} wrong ones passed, and {sound_failed} sound ones failed")
    sys.exit(wrong_passed + sound_failed > 0)


if __name__ == "__main__":
    with mock.patch("common.accelerator.display.report.draw_report", return_value=b""):
        main(*map(int, sys.argv[1:]))
