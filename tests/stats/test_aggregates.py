import numpy as np
import pytest
import scipy.stats

import worldgauge as wg
from worldgauge import stats
from worldgauge.stats import bootstrap

SCORES = np.random.default_rng(0).lognormal(size=(6, 7)).round(1) * np.arange(1, 8) / 4
BASELINE = np.random.default_rng(1).lognormal(size=(4, 7)).round(1) * np.arange(1, 8) / 4

DEFINITIONS = {
    stats.mean: lambda x: x.mean((-2, -1)),
    stats.median: lambda x: np.median(x.mean(-2), -1),
    stats.iqm: lambda x: scipy.stats.trim_mean(x.reshape(*x.shape[:-2], -1), 0.25, -1),
    stats.optimality_gap: lambda x: 1 - np.minimum(x, 1).mean((-2, -1)),
}


def resampled(table, seed):
    runs, tasks = table.shape
    return table[np.random.default_rng(seed).integers(runs, size=(20_000, runs, tasks)), np.arange(tasks)]


def assert_interval(low, high, values):
    assert [low, high] == pytest.approx(np.quantile(values, [0.025, 0.975]), abs=0.2 * values.std())


@pytest.mark.parametrize("aggregate", DEFINITIONS)
def test_against_a_plain_stratified_bootstrap(aggregate):
    value, low, high, n = aggregate(SCORES)
    assert (value, n) == (pytest.approx(DEFINITIONS[aggregate](SCORES), rel=1e-12), 6)
    assert_interval(low, high, DEFINITIONS[aggregate](resampled(SCORES, 5)))


def test_probability_of_improvement():
    def chance(x, y):
        return (np.sign(x[..., :, None, :] - y[..., None, :, :]).mean((-3, -2, -1)) + 1) / 2

    value, low, high, n = stats.probability_of_improvement(SCORES, BASELINE)
    assert (value, n) == (pytest.approx(chance(SCORES, BASELINE)), 4)
    assert_interval(low, high, chance(resampled(SCORES, 5), resampled(BASELINE, 6)))
    assert stats.probability_of_improvement(SCORES, SCORES).value == pytest.approx(0.5)


def test_performance_profile():
    profile = stats.performance_profile(SCORES, [-1, SCORES[0, 3], 99], resamples=9000)
    assert profile.value.tolist() == [1, (SCORES[0, 3] < SCORES).mean(), 0]
    drawn = (resampled(SCORES, 5) > SCORES[0, 3]).mean((1, 2))
    assert [profile.low[1], profile.high[1]] == pytest.approx(np.quantile(drawn, [0.025, 0.975]), abs=0.025)
    assert len(stats.performance_profile(SCORES).low) == 101


@pytest.mark.parametrize("shape", [(2, 1), (5, 1), (6, 7)])
def test_the_kernel_and_threads_give_the_same_interval(monkeypatch, shape):
    table = SCORES[: shape[0], : shape[1]]
    expected = stats.iqm(table, resamples=20_001)
    monkeypatch.setattr(bootstrap, "LARGE", 0)
    assert stats.iqm(table, resamples=20_001) == pytest.approx(expected, rel=1e-12)


def test_only_the_seed_decides_the_interval():
    first = stats.iqm(SCORES, seed=3)
    np.random.seed(1)  # noqa: NPY002
    assert stats.iqm(SCORES, seed=3) == first != stats.iqm(SCORES, seed=4)


def test_one_run_has_no_interval():
    for estimate in (stats.iqm(SCORES[:1]), stats.probability_of_improvement(SCORES, BASELINE[:1])):
        assert np.isnan(estimate[1:3]).all()
    assert np.isnan(stats.performance_profile(SCORES[:1]).low).all()


def test_a_flat_list_is_runs():
    assert stats.median([1, 2, 30]).value == 2
    assert stats.iqm([0, 1, 2, 30])[::3] == (1.5, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scores": [[1, 2], [3, np.nan]]}, "run 1, task 1"),
        ({"scores": []}, "runs, tasks"),
        ({"scores": SCORES, "confidence": 95}, "0.95"),
        ({"scores": SCORES, "resamples": 10**12}, "whole number"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(wg.WorldgaugeError, match=message):
        stats.iqm(**arguments)


def test_the_atari_table(shared_data):
    import pandas as pd

    rows = pd.read_csv(shared_data / "atari100k" / "scores.csv")
    rows["normalised"] = (rows.score - rows.random) / (rows.human - rows.random)
    tables = {
        name: each.pivot(index="run", columns="task", values="normalised")
        for name, each in rows.groupby("method")
    }
    published = {
        "dreamerv3": ([0.47097, 1.18267, 0.43659, 0.51036], (0.422, 0.525)),
        "ppo": ([0.02051, 0.10180, 0.01875, 0.91916], (0.017, 0.025)),
    }
    for name, (values, interval) in published.items():
        found = [
            each(tables[name]).value for each in (stats.iqm, stats.mean, stats.median, stats.optimality_gap)
        ]
        assert found == pytest.approx(values, abs=6e-6)
        assert stats.iqm(tables[name], resamples=20_000)[1:3] == pytest.approx(interval, abs=0.002)
    chance = stats.probability_of_improvement(tables["dreamerv3"], tables["ppo"])
    assert chance.value == pytest.approx(0.97308, abs=6e-6)
