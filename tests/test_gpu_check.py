"""`bench.gpu_check` keeps whatever has finished, and never files a rehearsal as a result."""

import json
import sys

import pytest

from bench import gpu_check
from bench.timed.stages import Part


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Runs the program on one stage whose parts are these lines of Python. Returns its status and its file."""

    monkeypatch.setattr(gpu_check, "ON_GPU", True)

    def run(stage, *flags, **programs):
        parts = {name: Part(["-c", program]) for name, program in programs.items()}
        monkeypatch.setattr(gpu_check, "parts_of", lambda *_: parts)
        monkeypatch.setattr(sys, "argv", ["gpu_check", stage, "--out", str(tmp_path / "card.json"), *flags])
        return gpu_check.main(), json.loads((tmp_path / "card.json").read_text())

    return run


def statuses(record, stage):
    return {name: part["status"] for name, part in record["stages"][stage]["parts"].items()}


def test_a_stage_is_added_to_the_earlier_ones_even_if_it_fails(check):
    assert check("step", only="print('fine')")[0] == 0
    status, record = check("tests", good="pass", bad="raise SystemExit('the cause')")
    assert status == 1
    assert statuses(record, "step") == {"only": "passed"}
    assert statuses(record, "tests") == {"good": "passed", "bad": "failed"}
    assert "the cause" in record["stages"]["tests"]["parts"]["bad"]["output"]


def test_without_a_card_it_fails_and_writes_nothing(check, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "ON_GPU", False)
    with pytest.raises(SystemExit, match="2"):
        check("step", only="pass")
    assert "GPU" in capsys.readouterr().err and not (tmp_path / "card.json").exists()


def test_a_part_is_stopped_at_the_limit(check):
    status, record = check("step", "--minutes", "0.01", endless="import time; time.sleep(600)")
    assert (status, statuses(record, "step")) == (1, {"endless": "timed out"})


def test_another_cards_file_is_left_alone(check, tmp_path, capsys):
    (tmp_path / "card.json").write_text('{"hardware": "another"}')
    with pytest.raises(SystemExit):
        check("step", only="pass")
    assert "other hardware" in capsys.readouterr().err
    assert (tmp_path / "card.json").read_text() == '{"hardware": "another"}'


def test_the_null_gpu_gives_no_result(check, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "hardware_name", lambda _: "Null GPU")
    assert check("step", only="pass")[1]["is_result"] is False
    monkeypatch.setattr(gpu_check, "RESULTS", tmp_path)
    with pytest.raises(SystemExit):
        check("step", only="pass")
    assert "must not go to bench/results" in capsys.readouterr().err
