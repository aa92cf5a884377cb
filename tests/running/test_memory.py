import os

import numpy as np
import pytest

import worldgauge as wg
from tests.running.test_resuming import SETTINGS, numbers
from tests.simulators import LinearEnv, linear
from tests.worlds import Kalman
from worldgauge.running.memory import is_out_of_memory


class Cramped(Kalman):
    def __init__(self, room=np.inf, after=np.inf, fault=KeyboardInterrupt):
        super().__init__(0.3)
        self.room, self.after, self.fault, self.rows = room, after, fault, 0

    def imagine(self, state, action, rng):
        if len(action) > self.room:
            rng.random(), state[0].fill(0)  # what a call that fails halfway leaves behind
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        self.rows += len(action)
        if self.rows > self.after:
            raise self.fault
        return super().imagine(state, action, rng)


@pytest.fixture(scope="module")
def small():
    model = Cramped()
    return numbers(wg.evaluate(model, batch=1024, **SETTINGS)), model.rows


@pytest.mark.parametrize("workers", [1, 2])
def test_batches_shrink_to_the_numbers_of_asking_for_that_batch(small, workers):
    with pytest.warns(RuntimeWarning, match="Give batch=1024"):
        report = wg.evaluate(Cramped(1100), batch=2048, workers=workers, **SETTINGS)
    assert report.settings["batch"] == 1024
    assert numbers(report) == small[0]


def test_a_run_resumes_in_the_batches_that_fitted(small, tmp_path):
    with pytest.raises(wg.ModelError, match="finished work is kept"):
        wg.evaluate(Cramped(1100, 0.7 * small[1], MemoryError), out=tmp_path, **SETTINGS)
    model = Cramped()
    with pytest.warns(RuntimeWarning, match="Give batch=1024"):
        assert numbers(wg.evaluate(model, out=tmp_path, **SETTINGS)) == small[0]
    assert model.rows < 0.6 * small[1]


def test_a_model_that_never_fits_is_told_what_to_lower(tmp_path):
    with pytest.raises(wg.ModelError, match=r"batches of 20 rows.*particles="):
        wg.evaluate(Cramped(10), out=tmp_path, **SETTINGS)
    assert not os.listdir(tmp_path)


def test_a_check_with_larger_calls_shrinks_its_own():
    def step(obs, action):
        if len(obs) > 300:
            raise MemoryError
        following, reward, _ = linear(obs, action)
        return wg.Prediction(obs=following.mean, reward=reward)

    control = wg.planning.Control(
        wg.planning.RandomShooting(horizon=3, candidates=400), episodes=5, max_steps=3
    )
    report = wg.evaluate(wg.from_step(step), LinearEnv, episodes=6, horizon=3, control=control, batch=1024)
    assert not report.run["failed"]
    assert report.settings["batch"] == 1024
    assert "this check's own calls had 256" in report.notes["control"][-1]


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_the_libraries_own_errors_are_recognised(library):
    with pytest.raises((MemoryError, RuntimeError)) as raised:
        pytest.importorskip(library).empty(2**58)
    assert is_out_of_memory(raised.value)
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))
