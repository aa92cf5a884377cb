"""robomimic's HDF5 files of demonstrations."""

import numpy as np

from worldgauge.data.access import natural_order
from worldgauge.data.episodes import Episode, as_observation
from worldgauge.data.formats.nodes import Node
from worldgauge.data.formats.recording import LAST_ACTION_NOTE, Recording, Request, side_by_side


def is_robomimic(root: Node) -> bool:
    return "data" in root and any("actions" in root["data"][name] for name in root["data"].names())


def read(root: Node, request: Request) -> Recording:
    request.allow_only("robomimic", "obs", "action", "reward")
    data = root["data"]
    names = sorted((name for name in data.names() if data[name].is_group), key=natural_order)
    masks = [split for split in ("train", "valid", "test") if f"mask/{split}" in root]
    splits = {name.decode(): split for split in masks for name in root["mask"][split].values()}
    episodes, notes = [], set()
    for index in request.chosen(len(names)):
        group = data[names[index]]
        # A raw demonstration has simulator states and no observations yet.
        seen = request.observed(group["obs" if "obs" in group else "states"].datasets())
        obs = {key: part.values() for key, part in seen.items()}
        action = side_by_side([group[key].values() for key in request.action or ["actions"]])
        reward = group[request.reward or "rewards"].values() if request.reward or "rewards" in group else None
        if last := _last_observation(group, request, obs):
            obs = {key: np.concatenate([part, last[key]]) for key, part in obs.items()}
        else:
            action, reward = action[:-1], None if reward is None else reward[:-1]
            notes.add(LAST_ACTION_NOTE)
        # `dones` marks success, the end of the recording or both, and the file does not say which.
        ending = False if "dones" in group and not group["dones"].values()[-1] else None
        name = names[index]
        episodes.append(
            Episode(as_observation(obs), action, reward, ending, name=name, split=splits.get(name))
        )
    return Recording("robomimic", episodes, list(notes))


def _last_observation(
    group: Node, request: Request, obs: dict[str, np.ndarray]
) -> dict[str, np.ndarray] | None:
    """What the last action led to, where that was recorded."""
    if "next_obs" not in group:
        return None
    after = request.observed(group["next_obs"].datasets())
    last = {key: after[key].values()[-1:] for key in obs}
    # robomimic's converter of D4RL files has none, and repeats the observation before in its place.
    return None if obs.keys() == {"flat"} and np.array_equal(last["flat"], obs["flat"][-1:]) else last
