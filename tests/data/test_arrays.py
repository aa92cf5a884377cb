"""Files of named arrays, in each layout and time convention."""

import pickle

import numpy as np
import pytest

from tests.data.samples import Tripwire, assert_same, walks, without_last_step, write_hdf5
from worldgauge import DataError, Episode, Episodes, load_episodes

EPISODES = walks()


def joined(part, episodes=EPISODES):
    return np.concatenate([part(episode) for episode in episodes])


def at_last(count, flag):
    return (np.arange(count) == count - 1) & flag


def transitions(episodes=EPISODES):
    return {
        "obs": joined(lambda e: e.obs[:-1], episodes),
        "next_obs": joined(lambda e: e.obs[1:], episodes),
        "actions": joined(lambda e: e.action, episodes),
        "rewards": joined(lambda e: e.reward, episodes),
        "terminated": joined(lambda e: at_last(len(e), e.terminated), episodes),
        "truncated": joined(lambda e: at_last(len(e), e.truncated), episodes),
    }


def dreamer(action_leads, episodes=EPISODES, padding=0.0):
    pad = np.full((1, 2), padding)
    return {
        "vector": joined(lambda e: e.obs, episodes),
        "action": joined(lambda e: np.vstack([pad, e.action] if action_leads else [e.action, pad]), episodes),
        "reward": joined(lambda e: np.append(padding, e.reward), episodes),
        "is_first": joined(lambda e: np.arange(len(e) + 1) == 0, episodes),
        "is_last": joined(lambda e: at_last(len(e) + 1, True), episodes),
        "is_terminal": joined(lambda e: at_last(len(e) + 1, e.terminated), episodes),
    }


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


@pytest.fixture
def load(tmp_path):
    def save_and_load(arrays, **options):
        np.savez(tmp_path / "data.npz", **arrays)
        return load_episodes(tmp_path / "data.npz", **options)

    return save_and_load


IDS = {"ep_index": np.repeat([4, 9, 2], [5, 8, 6]), "step_index": joined(lambda e: np.arange(len(e)))}


def test_transitions_and_a_selection_of_them(load, tmp_path):
    wire = Tripwire(tmp_path / "tripped")
    assert_same(load(transitions() | {"infos": np.array([wire])}), EPISODES)
    assert_same(load(transitions(), select=[2, 1]), EPISODES[[2, 1]])
    assert not wire.path.exists()


def test_a_merged_flag_leaves_the_ending_unknown_and_seeds_are_kept(load):
    arrays = without(transitions(), "terminated", "truncated") | IDS
    loaded = load(arrays | {"dones": np.isin(np.arange(19), [4, 12]), "episode_seed": IDS["ep_index"] * 10})
    assert_same(loaded, EPISODES, endings=False)
    assert [(e.terminated, e.seed, e.name) for e in loaded] == [
        (None, 40, "4"),
        (None, 90, "9"),
        (False, 20, "2"),
    ]


def test_no_transition_crosses_an_unmarked_boundary(load):
    loaded = load({"obs": [0, 1, 10], "next_obs": [1, 2, 11], "action": [0, 0, 0]})
    assert [list(episode.obs) for episode in loaded] == [[0, 1, 2], [10, 11]]


def test_a_reset_stored_as_the_next_observation_is_left_out(load):
    arrays = transitions()
    arrays["next_obs"][:-1] = arrays["obs"][1:]
    assert_same(load(arrays), without_last_step(EPISODES), endings=False)
    counter = {"obs": np.arange(6), "next_obs": np.arange(1, 7), "action": np.ones(6), "done": [0, 0, 1] * 2}
    assert list(load(counter).lengths) == [3, 3]


def test_rows_in_any_order_are_put_back(load):
    order = np.random.default_rng(0).permutation(19)
    loaded = load({name: array[order] for name, array in (transitions() | IDS).items()})
    assert_same(Episodes(sorted(loaded, key=lambda episode: "492".index(episode.name))), EPISODES)


def test_a_missing_row_never_becomes_a_transition(load):
    arrays = {name: np.delete(array, 7, axis=0) for name, array in (transitions() | IDS).items()}
    assert list(load(arrays).lengths) == [5, 2, 5, 6]
    with pytest.raises(DataError, match="Episode '9': the next observation of step 1 is not"):
        load(without(arrays, "step_index"))


def test_nested_and_named_arrays(load):
    arrays = transitions()
    nested = without(arrays, "obs", "next_obs")
    nested |= {
        f"{key}/{field}": arrays[key][:, i] for key in ("obs", "next_obs") for i, field in enumerate("xy")
    }
    assert list(load(nested)[0].obs) == ["x", "y"]
    np.testing.assert_array_equal(load(nested, obs="y")[1].obs, EPISODES[1].obs[:, 1])
    renamed = {name.replace("obs", "pose").replace("actions", "u"): array for name, array in arrays.items()}
    assert_same(load(renamed, obs="pose", action="u"), EPISODES)
    with pytest.raises(DataError, match=r"Name it with action=.*'pose'"):
        load(renamed)


@pytest.mark.parametrize("has_next", [True, False])
def test_d4rl(tmp_path, has_next):
    names = {"obs": "observations", "next_obs": "next_observations", "terminated": "terminals"}
    arrays = {names.get(name, name): array for name, array in transitions().items()}
    arrays |= {
        "timeouts": arrays.pop("truncated"),
        "infos/qpos": np.ones((19, 3)),
        "metadata/algorithm": "SAC",
    }
    loaded = load_episodes(write_hdf5(tmp_path / "d.hdf5", without(arrays, has_next or "next_observations")))
    assert_same(loaded, EPISODES if has_next else without_last_step(EPISODES), endings=has_next)
    assert has_next or [episode.terminated for episode in loaded] == [None, False, None]


def test_t_observations_with_no_sign_of_a_convention_ask_for_one(load):
    arrays = without(transitions(), "next_obs")
    with pytest.raises(
        DataError, match=r"data\.npz: Episode 0 has 5 observations.*T\+1.*format='transitions'"
    ):
        load(arrays)
    assert_same(load(arrays, format="transitions"), without_last_step(EPISODES), endings=False)
    np.testing.assert_array_equal(load(arrays, format="dreamerv3-torch")[0].action, EPISODES[0].action[1:])


@pytest.mark.parametrize("action_leads", [True, False])
@pytest.mark.parametrize("padding", [0.0, np.nan])
def test_dreamer_layouts_are_told_apart_by_their_padding(load, action_leads, padding):
    arrays = dreamer(action_leads, padding=padding) | {"logprob": np.ones(22)}
    assert list(load(arrays)[0].obs) == ["vector"]
    assert_same(load(arrays, obs="vector"), EPISODES)


def test_dreamer_layouts_are_not_guessed(load):
    both = dreamer(True)
    both["action"][both["is_last"]] = 0
    by_chance = dreamer(True, EPISODES[:1]) | {"action": np.array([0, 1, 0, 1, 0, 1])}
    for arrays in (both, dreamer(True, padding=1.0), by_chance):
        with pytest.raises(DataError, match="more than one time convention"):
            load(arrays)
    assert_same(load(dreamer(False, padding=1.0), format="dreamerv3", obs="vector"), EPISODES)


def test_a_folder_of_dreamer_episodes(tmp_path):
    for index in range(3):
        arrays = without(dreamer(True, EPISODES[index : index + 1]), "is_first", "is_last")
        arrays["discount"] = 1.0 - arrays.pop("is_terminal")
        np.savez_compressed(
            tmp_path / f"20240101T00000{index}-abc{index}-{len(arrays['action'])}.npz", **arrays
        )
    assert_same(load_episodes(tmp_path, obs="vector"), EPISODES)
    assert_same(load_episodes(tmp_path, obs="vector", select=[1]), EPISODES[[1]])


def test_dreamerv3_chunks_are_chained_by_their_names(tmp_path):
    other = walks((4,), seed=1)
    for name, episodes, rows in [
        ("1-a-c-4", EPISODES, np.s_[:4]),
        ("2-b-0-5", other, np.s_[:]),
        ("3-c-0-2", EPISODES, np.s_[4:6]),
        ("3-c-d-13", EPISODES, np.s_[4:17]),
        ("4-d-0-5", EPISODES, np.s_[17:]),
    ]:
        chunk = {key: array[rows] for key, array in dreamer(False, episodes).items()}
        np.savez_compressed(tmp_path / name, **chunk, stepid=np.ones((len(chunk["action"]), 20), np.uint8))
    assert_same(load_episodes(tmp_path, obs="vector"), EPISODES + other)


EVEN = walks((6, 6, 6))


def stacked(episodes=EVEN):
    return {
        name: np.stack([getattr(e, name) for e in episodes])
        for name in ("obs", "action", "reward", "terminated")
    }


def test_arrays_with_an_episode_axis(load):
    assert_same(load(stacked()), EVEN)
    assert_same(load(stacked(), select=[2]), EVEN[2:])
    assert list(load(stacked() | {"lengths": [2, 6, 3]}).lengths) == [2, 6, 3]
    assert list(load(stacked() | {"terminated": np.tri(3, 6, 1) == 0}).lengths) == [3, 4, 5]
    with pytest.raises(DataError, match=r"T\+1"):
        load(stacked() | {"obs": stacked()["obs"][:, :-1]})


@pytest.mark.parametrize("time_first", [True, False])
def test_a_vector_environments_buffer(load, time_first):
    arrays = {name: array.reshape(3, 6, *array.shape[1:]) for name, array in transitions(EVEN).items()}
    assert_same(load({k: a.swapaxes(0, 1) if time_first else a for k, a in arrays.items()}), EVEN)
    arrays = {name: array.reshape(3, 7, -1) for name, array in dreamer(False, EVEN).items()}
    assert_same(
        load({k: a.swapaxes(0, 1) if time_first else a for k, a in arrays.items()}, obs="vector"), EVEN
    )


def test_frames_with_channels_first_are_not_taken_for_episodes(load):
    frames = np.arange(5 * 3 * 4 * 4).reshape(5, 3, 4, 4)
    for extra in ({"reward": np.ones(4)}, {"done": [0, 0, 0, 1]}, {}):
        loaded = load({"obs": frames[:-1], "next_obs": frames[1:], "action": np.ones((4, 2))} | extra)
        np.testing.assert_array_equal(loaded[0].obs, frames)


def test_single_episodes_alone_and_in_a_folder(tmp_path):
    for index, e in zip((1, 2, 10), EPISODES, strict=True):
        np.savez(
            tmp_path / f"run{index}", obs=e.obs, action=e.action, reward=e.reward, terminated=e.terminated
        )
    assert_same(load_episodes(tmp_path / "run2.npz"), EPISODES[1:2])
    assert_same(load_episodes(tmp_path), EPISODES)


def test_a_stream_with_resets_is_cut_at_them(load):
    arrays = without(transitions(), "next_obs")
    arrays["obs"] = np.vstack([arrays["obs"], EPISODES[2].obs[-1]])
    assert_same(load(arrays), without_last_step(EPISODES), endings=False)


def test_imitation(load, tmp_path):
    arrays = {"obs": joined(lambda e: e.obs), "acts": joined(lambda e: e.action), "indices": [5, 13]}
    arrays |= {"rews": joined(lambda e: e.reward), "terminal": [True, True, False]}
    loaded = load(arrays | {"infos": np.array([Tripwire(tmp_path / "tripped")])})
    assert_same(loaded, EPISODES, endings=False)
    assert [episode.terminated for episode in loaded] == [None, None, False]
    assert not (tmp_path / "tripped").exists()
    with pytest.raises(DataError, match=r"obs has 19 rows.*need 22, which is T\+1"):
        load(arrays | {"obs": arrays["obs"][:19]})


@pytest.mark.parametrize("has_next", [True, False])
def test_robomimic(tmp_path, has_next):
    arrays = {"mask/valid": np.array([b"demo_2"])}
    for index, e in zip((1, 2, 10), EPISODES, strict=True):
        demo = {"obs/eef": e.obs[:-1], "actions": e.action, "rewards": e.reward, "dones": np.ones(len(e))}
        demo |= {"next_obs/eef": e.obs[1:]} if has_next else {}
        arrays |= {f"data/demo_{index}/{name}": array for name, array in demo.items()}
    loaded = load_episodes(write_hdf5(tmp_path / "demo.hdf5", arrays))
    expected = EPISODES if has_next else without_last_step(EPISODES)
    assert_same(loaded, Episodes(Episode({"eef": e.obs}, e.action, e.reward, None) for e in expected))
    assert [episode.split for episode in loaded] == [None, "valid", None]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"rewards": np.ones(18)}, {}, "'rewards' has shape"),
        ({"obs": np.array([{}] * 19)}, {}, "'obs' holds pickled"),
        ({"terminated": np.arange(19)}, {}, "row 2 holds 2"),
        ({"actions": np.where(np.arange(19) == 7, np.inf, 1)}, {}, "Episode 1: action is infinite at step 2"),
        ({"ep_len": [5, 8, 9]}, {}, "do not fit its 19 rows"),
        ({}, {"format": "minari"}, "is not laid out that way"),
        ({}, {"format": "dreamerv3"}, "has next observations"),
        ({}, {"reward": "r"}, "reward= names 'r'"),
        ({name: array[:0] for name, array in transitions().items()}, {}, "no rows"),
    ],
)
def test_bad_arrays_name_the_file_and_the_cause(load, change, options, message):
    with pytest.raises(DataError, match=rf"data\.npz: .*{message}"):
        load(transitions() | change, **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not that of a .npz file"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PK\x03\x04 and no more", "cut off"),
        (pickle.dumps([1]), "pickle, which is never loaded"),
        (None, "No such file"),
    ],
)
def test_files_that_are_not_what_they_claim(tmp_path, content, message):
    if content is not None:
        (tmp_path / "data.npz").write_bytes(content)
    with pytest.raises(DataError, match=rf"data\.npz: .*{message}"):
        load_episodes(tmp_path / "data.npz")
