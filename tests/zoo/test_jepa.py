"""The JEPA."""

import numpy as np
import pytest

import worldgauge as wg
from tests.zoo.families import Corridor, recorded, trained_and_reloaded
from worldgauge import zoo
from worldgauge.planning import CEM, Goal, play
from worldgauge.zoo.arena import Arena

torch = pytest.importorskip("torch")
pytest.importorskip("safetensors")

from worldgauge.zoo.jepa import vicreg_terms  # noqa: E402


@pytest.mark.parametrize(("env", "settings"), [("CartPole-v1", {}), (Arena, {"frame_skip": 2})])
def test_it_conforms_and_survives_a_checkpoint(env, settings, tmp_path):
    summary = wg.check_model(trained_and_reloaded("jepa", tmp_path, env, **settings), env)
    assert (summary.imagine, summary.stochastic) == (("latent",), False)


def test_it_trains_on_recorded_data_without_rewards(tmp_path):
    assert trained_and_reloaded("jepa", tmp_path, data=recorded("Pendulum-v1", rewards=False)).env is None


def test_vicreg_terms_agree_with_numpy():
    values = np.random.default_rng(0).normal(size=(50, 3)) @ [[2, 0.3, 0], [0, 0.4, 0.1], [0, 0, 0.2]]
    covariance = np.cov(values.T)
    variance_term, covariance_term = vicreg_terms(torch.tensor(values))
    assert variance_term.item() == pytest.approx(np.maximum(1 - values.std(0, ddof=1), 0).mean(), abs=1e-3)
    assert covariance_term.item() == pytest.approx(np.square(covariance[~np.eye(3, dtype=bool)]).sum() / 3)


def test_it_reaches_a_goal_and_collapses_without_its_anti_collapse_term():
    settings = {"episodes": 50, "steps": 200, "batch": 24, "embedding": 2, "learning_rate": 0.01}
    healthy, collapsed = (
        zoo.train("jepa", Corridor, preset="tiny", anti_collapse=weight, **settings).cpu()
        for weight in (1, 0)
    )
    cells = torch.arange(4.0)[:, None]
    spreads = [m.observe(None, None, cells, None)[1].latent.std(0).max().item() for m in (healthy, collapsed)]
    assert spreads[0] > 0.5
    assert spreads[1] < 0.05
    played = play(healthy, Corridor, CEM(horizon=3, candidates=16), seeds=range(10), objective=Goal([3.0]))
    assert played.returns.mean() == 1
