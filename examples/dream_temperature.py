"""A controller that evolves in a cold dream scores far higher there than in the game.

This is Table 2 of Ha and Schmidhuber's World Models (2018), on ViZDoom's Take Cover. One world model dreams at
two temperatures, a controller evolves in each dream, and each then plays the real game. The score is the
frames survived, of at most 2,100.

    pip install 'worldgauge[zoo]' vizdoom
    python examples/dream_temperature.py runs/take-cover

The model is trained into that folder unless it is there already, which takes about 2 CPU minutes. Each
temperature takes under one more.
"""

import sys
from pathlib import Path

import gymnasium
import vizdoom
import vizdoom.gymnasium_wrapper

import worldgauge as wg
from worldgauge import zoo
from worldgauge.planning import OwnPolicy, play
from worldgauge.zoo.mdn_rnn import dream_scores, with_new_controller

TEMPERATURES = (0.1, 1.15)
EPISODES = 40
SKIP = 4
STEPS = 2100 // SKIP


def take_cover():
    """The screen alone, without the health counter. An action lasts four frames."""
    game = gymnasium.make(
        "VizdoomTakeCover-v1",
        frame_skip=SKIP,
        screen_resolution=vizdoom.ScreenResolution.RES_160X120,
        max_episode_steps=STEPS,
        disable_env_checker=True,
    )
    return gymnasium.wrappers.TransformObservation(
        game, lambda obs: obs["screen"], game.observation_space["screen"]
    )


def shown(estimate):
    return f"{estimate.value:.0f} [{estimate.low:.0f}, {estimate.high:.0f}]"


def main(folder):
    if not (folder / "config.json").exists():
        zoo.train("mdn-rnn", take_cover, out=folder, preset="take-cover")
    model = zoo.load(folder)
    random = wg.collect(take_cover, EPISODES)
    print(f"{'temperature':<13}{'in its dream':<20}in the game")
    print(f"{'random play':<33}{shown(wg.stats.mean([episode.reward.sum() for episode in random]))}")
    for temperature in TEMPERATURES:
        dreamer = with_new_controller(model, random, temperature=temperature)
        dream = wg.stats.mean(dream_scores(dreamer, random, STEPS))
        game = wg.stats.mean(play(dreamer, take_cover, OwnPolicy(), seeds=range(EPISODES)).returns)
        print(f"{temperature:<13}{shown(dream):<20}{shown(game)}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/take-cover"))
