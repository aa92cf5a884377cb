from dataclasses import replace

import numpy as np
import pytest

from tests.data.samples import walks
from worldgauge import DataError, Episode, Episodes

OBS, ACTION = np.arange(8.0).reshape(4, 2), np.ones((3, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"obs": OBS[:3]}, r"obs has 3 steps, but 3 actions need 4. Give T\+1"),
        ({"obs": {"arm": {"x": OBS[:2]}}}, r"obs\['arm/x'\] has 2 steps"),
        ({"reward": np.ones(4)}, "reward has 4 steps"),
        ({"reward": np.ones((3, 2))}, r"reward has shape \(3, 2\)"),
        ({"state": OBS[:3], "name": "demo"}, "Episode 'demo': state has 3 steps"),
        ({"policy": np.ones(3)}, r"\[steps, actions\]"),
        ({"action": ["a", "b", "c"]}, "action holds text"),
        ({"action": [None, 1, 2]}, "action holds Python objects"),
        ({"action": {"u": ACTION}}, "only obs may be"),
        ({"action": 1.0}, "single number"),
        ({"obs": [[1, 2], [1, 2], [1], [1, 2]]}, r"step 2 has shape \(1,\)"),
        ({"obs": [{"x": 1}, {"x": 1}, {"y": 1}, {"x": 1}]}, r"\['y'\] at step 2"),
        ({"obs": {"a/b": OBS, "a": {"b": OBS}}}, "both called 'a/b'"),
        ({"obs": OBS[:1], "action": []}, "no action"),
        ({"terminated": [False, False, True]}, "True, False or None"),
        ({"seed": 1.5}, "whole number"),
    ],
)
def test_a_bad_episode_is_refused_with_the_cause(arguments, message):
    with pytest.raises(DataError, match=message):
        Episode(**{"obs": OBS, "action": ACTION, **arguments})


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (Episode(OBS[:, :1], ACTION), r"Episode 1: each step of obs .*\(1,\).*\(2,\)"),
        (Episode(OBS, ACTION, np.ones(3)), "Episode 1 has reward, unlike episode 0"),
        (Episode({"x": OBS}, ACTION), "Episode 1 has no obs"),
        (Episode(np.where(OBS == 5, np.nan, OBS), ACTION), "Episode 1: obs is NaN at step 2, element 1"),
        (Episode(OBS, ACTION * np.inf, name="b"), r"Episode 1 \('b'\): action is infinite at step 0"),
        ((OBS, ACTION), "Item 1 is a tuple"),
    ],
)
def test_a_bad_set_names_the_episode(second, message):
    with pytest.raises(DataError, match=message):
        Episodes([Episode(OBS, ACTION), second])


def test_an_empty_set_is_refused():
    with pytest.raises(DataError, match="no episodes"):
        Episodes([])


def test_dtypes_are_promoted_but_frames_on_two_scales_are_refused():
    mixed = Episodes(
        [Episode({"a": OBS, "b": OBS + 1}, [0, 1, 2]), Episode({"b": OBS, "a": -OBS}, [0.5] * 3)]
    )
    assert [episode.action.dtype for episode in mixed] == [np.float64] * 2
    assert list(mixed[1].obs) == ["a", "b"]
    np.testing.assert_array_equal(mixed[1].obs["a"], -OBS)
    frames = np.zeros((4, 2, 2, 3), np.uint8)
    with pytest.raises(DataError, match="same layout"):
        Episodes([Episode(frames, ACTION), Episode(frames / 255, ACTION)])


def test_lists_of_dicts_and_column_rewards_are_converted():
    episode = Episode([{"arm": {"x": [t, t]}, "lit": t > 1} for t in range(4)], [0, 1, 0], ACTION, np.True_)
    assert {key: part.shape for key, part in episode.obs.items()} == {"arm/x": (4, 2), "lit": (4,)}
    assert episode.reward.shape == (3,)
    assert (episode.terminated, episode.truncated) == (True, False)
    assert replace(episode, terminated=None).truncated is None


def test_tensors_are_converted():
    torch = pytest.importorskip("torch")
    obs = torch.tensor(OBS, requires_grad=True)
    episode = Episode(list(obs), torch.ones(3, 1, dtype=torch.bfloat16), obs[1:, 0], torch.tensor(True))
    np.testing.assert_array_equal(episode.obs, OBS)
    assert (episode.action.dtype, episode.terminated) == (np.float32, True)


def test_selecting_tagging_and_joining_keep_the_description():
    episodes = Episodes(walks(), True, names=["x", "Theta"], angles=["theta"])
    assert list(episodes[episodes.lengths > 5].lengths) == [8, 6]
    joined = episodes[[2, 0]].tagged(task="a") + episodes[1:2].tagged(task="b", split="test")
    assert [(len(e), e.task, e.split) for e in joined] == [(6, "a", None), (5, "a", None), (8, "b", "test")]
    assert (joined.open_loop, joined.names, joined.angles) == (True, ("x", "Theta"), (1,))
    assert not (episodes + walks()).open_loop
    assert "3 of 5 to 8 steps, 19 transitions, obs float64[2]" in repr(episodes)
    with pytest.raises(DataError, match="index from 0 to 1"):
        Episodes(episodes, angles=[2])
    with pytest.raises(DataError, match="1 names for 2"):
        Episodes(episodes, names=["x"])


def test_the_fingerprint_covers_what_a_report_uses_and_not_the_source():
    episodes = walks()
    first = episodes[0]
    changes = [{"terminated": None}, {"task": "a"}, {"split": "a"}, {"seed": 1}, {"reward": first.reward + 1}]
    others = [Episodes([replace(first, **change), *episodes[1:]]) for change in changes]
    others += [Episodes(episodes, True), Episodes(episodes, angles=[0]), Episodes(episodes, names="ab")]
    assert len({other.fingerprint() for other in [episodes, episodes[::-1], *others]}) == len(others) + 2
    moved = Episodes([replace(episode, name="demo") for episode in episodes], source="elsewhere")
    assert moved.fingerprint() == episodes.fingerprint()
