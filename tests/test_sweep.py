import csv
import json
import statistics

import pytest
from PIL import Image

from comex_fast import preset
from comex_fast.cli import main
from comex_fast.evaluation.metrics_text import PROTOCOLS
from comex_fast.evaluation.summary import Row, write_summary
from comex_fast.jobs.sweep import variants
from comex_fast.methods.published import published
from helpers import photo, tiny_flags, write_tree


def test_a_grid_over_seeds_shares_pretraining_and_resumes(tmp_path, capsys):
    command = ["sweep", *tiny_flags(tmp_path, epochs=1), "--seeds", "3", "4", "--grid", "queue-size=0,24"]
    assert main(command) == 0
    assert [path.parent.name for path in tmp_path.glob("pretraining/**/pretrained.safetensors")] == ["seed3"]
    assert len({path.read_bytes() for path in tmp_path.rglob("pretrained.safetensors")}) == 1
    runs = [tmp_path / "queue_size=24" / f"seed{seed}" for seed in (3, 4)]
    scores = [json.loads((run / "metrics.json").read_text())["task_agnostic"]["all"] for run in runs]
    with (tmp_path / "summary.csv").open() as file:
        row = next(
            row
            for row in csv.DictReader(file)
            if (row["variant"], row["metric"]) == ("queue_size=24", "task_agnostic.all")
        )
    assert (float(row["mean"]), float(row["std"])) == pytest.approx((statistics.mean(scores), statistics.stdev(scores)))
    assert Image.open(tmp_path / "summary.png").width > 100

    table, finished = capsys.readouterr().out, (runs[0] / "model.safetensors").stat().st_mtime_ns
    for name in ("metrics.json", "model.safetensors"):
        (runs[1] / name).unlink()
    assert main(command) == 0
    assert (capsys.readouterr().out, (runs[0] / "model.safetensors").stat().st_mtime_ns) == (table, finished)


def test_a_setting_that_pretraining_uses_gets_a_pretraining_for_each_value(tmp_path):
    assert (
        main(
            [
                "sweep",
                *tiny_flags(tmp_path, epochs=0),
                "--seeds",
                "0",
                "--grid",
                "base-lr=0.1,0.2",
                "batch-experts=false",
            ]
        )
        == 0
    )
    assert sorted(path.name for path in (tmp_path / "pretraining").iterdir()) == ["base_lr=0.1", "base_lr=0.2"]
    assert "base_lr=0.2,batch_experts=False" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize(
    ("grid", "words"), [("queue=1", "is not SETTING=VALUE"), ("queue-alpha=0.5,7", "--queue-alpha must be")]
)
def test_a_bad_grid_is_refused_before_any_run(grid, words, tmp_path, capsys):
    assert main(["sweep", *tiny_flags(tmp_path), "--grid", grid]) == 2
    assert words in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_a_finished_sweep_notices_a_changed_image(tmp_path, capsys):
    data = write_tree(tmp_path / "data")
    flags = tiny_flags(tmp_path / "sweep", preset="digits", data_dir=data, num_base_classes=2, num_novel_classes=2)
    assert main(["sweep", *flags, "--seeds", "0"]) == 0
    changed = next((data / "train/cat").iterdir())
    photo(999).save(changed)
    assert main(["sweep", *flags, "--seeds", "0"]) == 2
    assert f"1 changed ({changed.name})" in capsys.readouterr().err


def test_the_ablation_is_the_papers_nine_rows():
    config = preset("cifar100-50")
    rows = variants(config, ablation=True, grid={})
    switches = [
        "".join(
            str(int(bool(row.settings[name])))
            for name in ("batch_experts", "reg_weight", "class_experts", "queue_size")
        )
        for row in rows
    ]
    assert switches == ["1000", "1100", "1001", "0010", "0011", "1010", "1110", "1011", "1111"]
    assert config.with_settings(**rows[-1].settings) == config
    assert [published(config, row.name)["task_agnostic_official.all"] for row in rows[::4]] == [61.8, 61.3, 64.4]


def test_published_figures_stand_beside_ours_only_for_the_papers_presets(tmp_path):
    metrics = {name: {} for name in PROTOCOLS} | {"task_aware": {"novel_train": 50.0}} | preset().made_by
    assert (
        "50.0 (92.6)"
        in write_summary(
            [Row("default", {0: metrics}, published(preset("cifar10", method="uno"), "default"))], tmp_path
        ).table
    )
    assert published(preset("small"), "default") == {}
