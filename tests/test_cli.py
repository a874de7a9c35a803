"""Mistakes end with status 2 and their cause."""

import subprocess
import sys

import pytest

from comex_fast.cli import main
from comex_fast.jobs import doctor


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("trian", "no command 'trian'"),
        ("--preset cifar", "no preset 'cifar'"),
        ("--preset cifar10", "needs --data-dir"),
        ("--data-dir nowhere", "nowhere is not a folder"),
        ("--data-dir .", "holds neither train/<class>/"),
        ("--num-novel-classes 6", "need 11 classes, but digits has 10"),
        ("--num-base-classes 0", "--num-base-classes must be at least 1"),
        ("--temperature 0", "--temperature must be above 0"),
        ("--base-lr nan", "--base-lr must be above 0"),
        ("--queue-size 2000000", "at most 1,000,000"),
        ("--no-class-experts --no-batch-experts", "nothing to train"),
        ("--image-size 224", "--rotate need --image-size 64 or less"),
        ("--device cuda:99", "cuda:99 is not there"),
        ("--device gpu", "is not a device"),
        ("--encoder resnet", "--encoder resnet is none of"),
        ("--out file", "a file is in its way"),
        ("--out file/run", "a file is in its way"),
        ("--pretrained nowhere.cp", "there is no file"),
        ("--pretrained file", "file is damaged"),
        ("evaluate .", "is not a run folder"),
        ("prepare nowhere copy", "is not a folder"),
    ],
)
def test_bad_input(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    assert main(arguments.split()) == 2
    assert words in capsys.readouterr().err
    assert (tmp_path / "file").read_text() == "mine"
    assert not list(tmp_path.rglob("config.json")), "a refused run must not claim its folder"


def test_an_unknown_flag():
    with pytest.raises(SystemExit) as stop:
        main(["--epoch-count", "3"])
    assert stop.value.code == 2


def test_help_loads_no_torch():
    code = "import sys, atexit; atexit.register(lambda: print('torch loaded:', 'torch' in sys.modules)); "
    code += "from comex_fast.cli import main; main(['--help']); main(['train', '-h'])"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "imagenet-a" in run.stdout and "--pretrain-epochs" in run.stdout and "torch loaded: False" in run.stdout


def test_doctor_reports_every_check_even_after_a_failure(monkeypatch, capsys):
    monkeypatch.setitem(doctor.CHECKS, "compilation", lambda runtime: 1 / 0)
    assert main(["doctor", "--device", "cpu"]) == 1
    verdicts = {line[:14].strip(): line[14:].split()[0] for line in capsys.readouterr().out.splitlines()[-4:]}
    assert (verdicts.pop("compilation"), verdicts.pop("graph capture")) == ("FAILED", "skipped")
    assert verdicts.keys() == {"kernels", "DALI"} and "FAILED" not in verdicts.values()
