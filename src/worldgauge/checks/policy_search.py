"""The policy head against a search in the model itself, where no recording is a standard for it.

A small search often picks another action that is as good, so the verdict rests on real returns.
"""

import numpy as np

from worldgauge.checks import policy_head
from worldgauge.checks.arena import Arena
from worldgauge.checks.judging import CLEARING_TAIL, Claim, evidence, judge
from worldgauge.checks.policy_head import WRONG_POLICY
from worldgauge.checks.results import Finding, Outcome
from worldgauge.checks.units import Slice
from worldgauge.planning import CEM, Planner, RandomShooting, TreeSearch
from worldgauge.planning.playing import Played
from worldgauge.stats.statistic import Statistic

SHARE_MARGIN = 0.25
"""The head must earn this share of what the search gains over random actions."""
SIZE_MARGIN = 0.1
"""A shortfall under this share of the returns' size never matters."""
BEATING_TAIL = 0.005
SHORT_EPISODES, SHORT_STEPS = 10, 50
"""Where the search is only measured against."""
MOST_SEARCH_BYTES = 2**32
"""Imagined steps × the size of a row."""


def conclude(outcome: Outcome, arena: Arena, measured: bool) -> None:
    """With `measured`, the head already has its measures, against a recording."""
    random = _mean(arena, arena.play(None))
    tried = []
    for planner in arena.own_policies:
        if (played := arena.play(planner)).blind.any():
            outcome.verdicts.append(
                WRONG_POLICY.verdict("withheld", "Some of the model's predictions are not finite.")
            )
            return
        tried.append(_mean(arena, played))
        if beats_random := bool(((tried[-1] - random).bounds(BEATING_TAIL)[0] > 0).any()):
            break
    own = max(tried, key=lambda mean: mean.value[0, 0])
    settled = beats_random or arena.cuts_short
    searched = None if settled and measured else _search(outcome, arena, short=settled)
    if searched is not None and not measured:
        sample = arena.sample(searched.episodes)
        if sample is not None and (standard := policy_head.standard_of(sample)) is not None:
            policy_head.record(outcome, standard, "a small search in the model")
    if beats_random:
        reason = "It earns more than random actions. That does not make it a good policy."
        outcome.verdicts.append(WRONG_POLICY.verdict("clear", reason))
    elif arena.cuts_short:
        reason = f"It does not beat random actions in {arena.steps} steps, and whole episodes are too long."
        outcome.verdicts.append(WRONG_POLICY.verdict("withheld", reason))
    else:
        _judge(outcome, own, random, None if searched is None else _mean(arena, searched))


def _search(outcome: Outcome, arena: Arena, short: bool) -> Played | None:
    """None where the model has no reward head, or is too large to search with here."""
    study, space = arena.study, arena.space
    episodes, steps = (
        (SHORT_EPISODES, SHORT_STEPS * study.frame_skip) if short else (arena.episodes, arena.steps)
    )
    planner: Planner
    if short and space.choices and study.traits.prior.value is not None and arena.runner.can_step:
        planner, imagined = TreeSearch(max(25, 2 * space.choices)), max(25, 2 * space.choices)
    else:
        horizon = study.schedule.horizon if arena.runner.takes_clips else 12
        replan = 1 if short or space.discrete else min(3, horizon)
        if space.discrete or space.continuous:
            # It must not start from the head that it is to judge.
            planner = CEM(horizon=horizon, candidates=24, iterations=2, replan=replan, warm_start=False)
        else:
            planner = RandomShooting(horizon=horizon, candidates=48, replan=replan)
        imagined = 48 * horizon // replan
    cost = imagined * episodes * steps // study.frame_skip * study.traits.row_bytes
    if study.traits.prior.reward is None or cost > MOST_SEARCH_BYTES:
        return None
    outcome.settings["search"] = {"planner": repr(planner), "episodes": episodes, "steps": steps}
    played = arena.play(planner, episodes, steps)
    return None if played.blind.any() else played


def _mean(arena: Arena, played: Played) -> Statistic:
    """[1, 2]. All players start from the same resets, so differences are paired."""
    returns = arena.returns(played.episodes)
    return Statistic.mean_of(returns, np.ones_like(returns))


def _judge(outcome: Outcome, own: Statistic, random: Statistic, searched: Statistic | None) -> None:
    gains = searched is not None and searched.value[0, 0] > random.value[0, 0]
    best = searched if searched is not None and gains else random
    size = max(abs(best.value[0, 0]), abs(own.value[0, 0]))

    def describe(step: int, dimension: int) -> Finding:
        players = {"its own policy": own, "random actions": random} | ({"the search": best} if gains else {})
        search = f", and a small search in the model itself {best.value[0, 0]:.4g}" if gains else ""
        return WRONG_POLICY.finding(
            f"Its policy is {'little or no better' if gains else 'worse'} than chance: in the environment "
            f"it earns {own.value[0, 0]:.4g}, where random actions earn {random.value[0, 0]:.4g}{search}.",
            [evidence(f"the real return of {name}", mean.intervals()) for name, mean in players.items()],
        )

    gain, shortfall = (best - random)[:, :1], (best - own)[:, :1]
    conditions = [shortfall - gain * (1 - SHARE_MARGIN), shortfall - SIZE_MARGIN * size]
    worse_discounted = bool(own.value[0, 1] < best.value[0, 1])
    claim = Claim(
        Slice(None, None, np.arange(len(own.influence))), conditions, describe, material=worse_discounted
    )
    if judge(outcome, WRONG_POLICY, [claim]) != "found" and not gain.bounds(CLEARING_TAIL)[0].item() > 0:
        reason = "It is not shown to beat random actions, but neither is a search, so there is no standard."
        outcome.verdicts[-1] = WRONG_POLICY.verdict("withheld", reason)
