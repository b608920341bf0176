"""A very short soak passes, and each of its checks fails when it should."""

import re
import sys
from pathlib import Path

import pytest
from graphs import run_script

from soak import resources
from soak.ledger import Ledger
from soak.report import Report

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the soak reads /proc")


def soak(tmp_path, options):
    """Return the exit code, the kinds of fault and the output."""
    output = run_script(f"""
        import sys, tempfile
        sys.path.insert(0, {str(Path(__file__).parent.parent)!r})
        tempfile.tempdir = {str(tmp_path)!r}
        from soak.__main__ import main
        print(main({f"--minutes 0 --torch-workers 0 {options}".split()!r}))
    """)
    return int(output.split()[-1]), set(re.findall(r"^FAULT \((.*?)\)", output, re.M)), output


def test_a_short_soak_passes(tmp_path):
    code, faults, output = soak(tmp_path, "--jobs remote_text")
    assert (code, faults) == (0, set()), output
    assert re.search(r"[1-9]\d* trainers killed and resumed", output)


def test_wrong_samples_and_leaks_are_found(tmp_path):
    sabotage = "lose repeat corrupt overwrite raise leak"
    code, faults, output = soak(tmp_path, f"--jobs beton --grace-seconds 0.2 --sabotage {sabotage}")
    leaks = {f"leak of {name}" for name in resources.BOUNDS}
    samples = {"lost", "repeated", "wrong contents", "changed batch", "error"}
    remains = {"left after closing", "orphan", "left in /dev/shm"}
    assert (code, faults) == (1, samples | leaks | remains), output


@pytest.mark.parametrize(
    ("sabotage", "fault", "evidence"),
    [
        ("hang --hang-seconds 1", "hang", "most recent call first"),
        ("crash", "crash", "exit code 7"),
    ],
)
def test_a_trainer_in_trouble_is_found(tmp_path, sabotage, fault, evidence):
    code, faults, output = soak(tmp_path, f"--jobs drop_in --sabotage {sabotage}")
    assert code == 1 and fault in faults and evidence in output, output


def test_a_step_that_comes_differently_after_a_resume_is_found():
    ledger = Ledger(report := Report())
    ledger.begin("killed", "merged", epoch=0, step=0)
    ledger.batch("killed", [], checksum=1)
    ledger.batch("killed", [], checksum=2)
    ledger.begin("killed", "merged", epoch=0, step=1)
    ledger.batch("killed", [], checksum=2)
    assert not report.faults
    ledger.begin("killed", "merged", epoch=0, step=1)
    ledger.batch("killed", [], checksum=3)
    assert report.faults == {"not repeatable": 1}


def test_an_epoch_that_differs_between_trainers_is_found():
    ledger = Ledger(report := Report())
    for trainer, checksum in ("steady", 1), ("killed", 2):
        ledger.begin(trainer, "merged", epoch=0, step=0)
        ledger.batch(trainer, [], checksum)
        ledger.end(trainer)
    assert report.faults["not repeatable"] == 1
