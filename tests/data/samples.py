"""Small episodes for the tests of the data layer."""

import shutil

import numpy as np
import pytest

from worldgauge.data.episodes import Episode, Episodes, fields_of


def walks(lengths=(5, 8, 6), seed=0, dtype=np.float64, **tags):
    """x' = x + a from a random start; the reward is the sum of x'. Even episodes terminate."""
    rng = np.random.default_rng(seed)
    episodes = []
    for index, steps in enumerate(lengths):
        action = rng.normal(size=(steps, 2))
        obs = np.cumsum(np.concatenate([10 * rng.normal(size=(1, 2)), action]), axis=0).astype(dtype)
        episodes.append(Episode(obs, action.astype(dtype), obs[1:].sum(1), index % 2 == 0, **tags))
    return Episodes(episodes)


def cut(episode, start, stop):
    return Episode(episode.obs[start : stop + 1], episode.action[start:stop], episode.reward[start:stop])


def without_last_step(episodes):
    return Episodes(cut(episode, 0, len(episode) - 1) for episode in episodes)


def assert_same(loaded, expected, endings=True):
    assert list(loaded.lengths) == list(expected.lengths)
    for ours, theirs in zip(loaded, expected, strict=True):
        assert fields_of(ours.obs).keys() == fields_of(theirs.obs).keys()
        for key, part in fields_of(theirs.obs).items():
            np.testing.assert_array_equal(fields_of(ours.obs)[key], part)
        np.testing.assert_array_equal(ours.action, theirs.action)
        np.testing.assert_array_equal(ours.reward, theirs.reward)
        assert not endings or ours.terminated is theirs.terminated


class Tripwire:
    """Makes a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copyfile, (__file__, str(self.path))


def write_hdf5(path, arrays):
    with pytest.importorskip("h5py").File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array
    return path


def write_video(path, frames, fps=10):
    """Lossless H.264, with a key frame every five frames and its index at the front."""
    path.parent.mkdir(parents=True, exist_ok=True)
    av = pytest.importorskip("av")
    with av.open(str(path), "w", options={"movflags": "faststart"}) as video:
        stream = video.add_stream("libx264rgb", rate=fps, options={"crf": "0", "g": "5"})
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "rgb24"
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        video.mux(stream.encode())
