"""Mistakes end with status 2 and their cause."""

import subprocess
import sys

import pytest

from comex_fast.cli import main
from comex_fast.jobs import doctor
from helpers import photo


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
        ("--mean nan nan nan", "--mean must be"),
        ("--num-heads 1000 --hidden-dim 65536", "lower --num-heads"),
        ("--encoder resnet18 --image-size 2048 --batch-size 1000", "lower --image-size"),
        ("--out a\0b", "NUL"),
        ("--base-classes 1 eleven", "has no class eleven"),
        ("--config file", "is damaged"),
        ("--device cuda:99", "cuda:99 is not there"),
        ("--device gpu", "is not a device"),
        ("--encoder resnet", "--encoder resnet is none of"),
        ("--out file", "a file is in its way"),
        ("--out file/run", "a file is in its way"),
        ("--pretrained nowhere.cp", "there is no file"),
        ("--pretrained file", "file is damaged"),
        ("evaluate .", "is not a run folder"),
        ("report .", "is not a run folder"),
        ("export . --format onnx --out model.onnx", "is not a run folder"),
        ("export . --format onnx --out empty", "is a folder; name a file"),
        ("export . --format official --out model.safetensors", "one of the run's own files"),
        ("predict . known --out file/labels.csv", "a file is in its way"),
        ("pack nowhere copy", "is not a folder"),
        ("--num-novel-classes 100001", "at most 100,000"),
        ("--image-size 4096", "at most 2,048"),
        ("--queue-size 1000000 --proj-dim 65536", "lower --queue-size"),
        ("--out known", "a run would replace its report.html"),
        ("--labelled known", "must be given together"),
        ("--labelled known --unlabelled known --data-dir .", "either --data-dir"),
        ("--labelled nowhere --unlabelled known", "does not exist"),
        ("--labelled empty --unlabelled known", "has no class folders"),
        ("--labelled file --unlabelled known", "needs a header row"),
        ("--labelled known --unlabelled nowhere", "nowhere is not a folder"),
        ("--labelled known --unlabelled empty", "needs at least 2 readable images"),
        ("--labelled known --unlabelled known", "beside 1 labelled"),
        ("--labelled known --unlabelled phone", "raw files are not supported"),
        ("--labelled known --unlabelled pile --num-novel-classes 3", "more than the 2 unlabelled images"),
        ("--labelled known --unlabelled pile --num-base-classes 2", "but known has 1"),
        ("--labelled known --unlabelled pile --truth known", "labels none of the files"),
        ("--labelled known --unlabelled pile --tune-blocks 2", "add --recipe last-blocks"),
        ("--encoder resnet18 --tune-blocks 9", "resnet18 has 8 blocks"),
    ],
)
def test_bad_input(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    (tmp_path / "empty").mkdir()
    for name in "known/cat/a.png", "known/report.html", "pile/b.png", "pile/c.png", "phone/d.DNG":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        photo(sum(name.encode()), (8, 8)).save(tmp_path / name, "png") if name.endswith("png") else (
            tmp_path / name
        ).touch()
    assert main(arguments.split()) == 2
    assert words in capsys.readouterr().err
    assert (tmp_path / "file").read_text() == "mine"
    assert not list(tmp_path.rglob("config.json")), "a refused run must not claim its folder"


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [
        ("timm", "--encoder timm/resnet18.a1_in1k", "encoders"),
        ("transformers", "--encoder facebook/dinov2-small", "encoders"),
        ("nvidia.dali", "--loader dali", "dali-cuda1"),
        ("tensorboard", "--tensorboard", "tensorboard"),
        ("wandb", "--wandb ncd", "wandb"),
        ("onnxruntime", "export {run} --format onnx --out model.onnx", "export"),
    ],
)
def test_a_missing_extra_gives_its_install_command(module, arguments, extra, album, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    assert main(arguments.format(run=album / "run").split()) == 2
    assert f'pip install "comex-fast[{extra}' in capsys.readouterr().err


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
    verdicts = {line[:15].strip(): line[15:].split()[0] for line in capsys.readouterr().out.splitlines()[-6:]}
    assert [verdicts.pop(name) for name in ("compilation", "graph capture", "nvJPEG")] == ["FAILED", *["skipped"] * 2]
    assert verdicts.keys() == {"kernels", "image kernels", "DALI"} and "FAILED" not in verdicts.values()
