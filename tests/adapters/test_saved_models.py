"""A reference model's folder on the command line."""

import json

import pytest

import worldgauge as wg
from worldgauge.cli.targets import load_policy

pytest.importorskip("torch")
pytest.importorskip("safetensors")

QUICK = ("--checks", "prediction", "--episodes", 3, "--horizon", 2, "--json")


def test_a_trained_folder_brings_its_environment(command):
    assert command("train", "ensemble", "--env", "CartPole-v1", "--preset", "tiny", "--out", "m")[0] == 0
    assert "The adapter is sound" in command("check-model", "m")[1]
    wg.collect("CartPole-v1", 3).save("episodes.npz")
    for given, env in {(): "CartPole-v1", ("--env", "CartPole-v0"): "CartPole-v0"}.items():
        assert json.loads(command("evaluate", "m", *given, *QUICK)[1])["settings"]["env"] == env
    assert (
        json.loads(command("evaluate", "m", "--data", "episodes.npz", *QUICK)[1])["settings"]["env"] is None
    )


@pytest.mark.parametrize(
    ("target", "cause"),
    [("missing", "no object and no folder"), ("empty", "config.json"), ("logs", "Write it as sheeprl:logs")],
)
def test_other_folders_are_refused(command, tmp_path, target, cause):
    (tmp_path / "empty").mkdir()
    (tmp_path / "logs/checkpoint").mkdir(parents=True)
    (tmp_path / "logs/checkpoint/ckpt_8_0.ckpt").touch()
    code, _, err = command("evaluate", target)
    assert (code, cause in err) == (2, True)


def test_the_next_command_reads_a_table_and_leaves_out_the_training_episodes(command, tmp_path):
    rows = [f"{n},{n + t * t},{t - n},{t % 2}" for n in range(5) for t in range(4)]
    for name, kept in {"train.csv": rows[:8], "all.csv": rows}.items():
        (tmp_path / name).write_text("\n".join(["run,x,v,push", *kept]))
    line = "train ensemble --preset tiny --data train.csv --obs x --obs v --action push --episode run"
    hint = command(*line.split())[1].partition("Next: worldgauge ")[2]
    code, out, err = command(*hint.replace("HELD_OUT_EPISODES", "all.csv").split(), *QUICK)
    assert code == 0, err
    assert json.loads(out)["data"]["leaked"] == [0, 1]


def test_a_saved_agent_is_not_opened():
    with pytest.raises(wg.WorldgaugeError, match="Load it in a file of your own"):
        load_policy("ppo.zip")
