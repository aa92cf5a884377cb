"""Are reward, termination, value and policy right when unrolled?"""

from worldgauge.checks.check import Check
from worldgauge.checks.gathering import Gathered, Tallier
from worldgauge.checks.judging import NOT_FINITE
from worldgauge.checks.results import Outcome
from worldgauge.checks.rewards import RewardErrors, has_rewards
from worldgauge.checks.study import Study
from worldgauge.checks.utility import (
    arena,
    plan_ranking,
    policy_head,
    policy_ranking,
    policy_search,
    reward_head,
    termination,
    value_head,
)
from worldgauge.checks.utility.arena import Arena
from worldgauge.checks.utility.contenders import require_policies
from worldgauge.checks.utility.policy_head import WRONG_POLICY
from worldgauge.checks.utility.reward_head import WRONG_REWARD
from worldgauge.checks.utility.termination import WRONG_TERMINATION
from worldgauge.checks.utility.unrolled import UTILITY_HEADS, Sample
from worldgauge.checks.utility.value_head import WRONG_VALUE
from worldgauge.envs.branching import NotReproducible

CODES = (WRONG_REWARD, WRONG_TERMINATION, WRONG_VALUE, WRONG_POLICY)
MEANINGS = {
    name: meaning
    for module in (reward_head, termination, value_head, policy_head, plan_ranking, policy_ranking)
    for name, meaning in module.MEANINGS.items()
}


def _lacks(study: Study) -> str | None:
    require_policies(study.world.policies)
    prior, posterior = study.traits.prior, study.traits.posterior
    heads = [getattr(prior, name) for name in UTILITY_HEADS] + [posterior.value, posterior.policy]
    if any(head is not None for head in heads):
        return None
    return "The model predicts no reward, termination, value or policy."


def _talliers(study: Study) -> list[type[Tallier]]:
    return [*arena.talliers(study), *([RewardErrors] if has_rewards(study) else [])]


def _conclude(study: Study, gathered: Gathered) -> Outcome:
    outcome, sample, prior = Outcome(), Sample(study, gathered), study.traits.prior
    live = _arena(outcome, study, gathered)
    if has_rewards(study):
        reward_head.conclude(outcome, sample)
    else:
        reason = (
            "The model predicts no reward." if prior.reward is None else "The episodes record no rewards."
        )
        outcome.verdicts.append(WRONG_REWARD.verdict("withheld", reason))
    if prior.terminated is not None:
        termination.conclude(outcome, sample)
    else:
        outcome.verdicts.append(WRONG_TERMINATION.verdict("withheld", "The model predicts no termination."))
    _conclude_policy(outcome, sample, live)
    if any(value_head.value_head(study, name) is not None for name in ("value", "q")):
        value_head.conclude(outcome, sample, live)
    else:
        outcome.verdicts.append(WRONG_VALUE.verdict("withheld", "The model predicts no value."))
    order = [code.code for code in CODES]
    for records in (outcome.findings, outcome.verdicts):
        records.sort(key=lambda record: order.index(record.code))
    if live is not None and prior.reward is not None:
        try:
            plan_ranking.conclude(outcome, study)
        except NotReproducible as error:
            outcome.notes.append(f"Plans are not ranked. {error.reason}")
        policy_ranking.conclude(outcome, live)
    elif study.world.policies is not None:
        outcome.notes.append("policies= is not used: ranking them needs an environment and a reward head.")
    return outcome


def _arena(outcome: Outcome, study: Study, gathered: Gathered) -> Arena | None:
    if study.world.env is None or study.runner is None:
        return None
    live = Arena(study, gathered)
    if live.mismatch:
        outcome.notes.append(
            f"The environment is not used, as it is not the episodes' world: {live.mismatch}."
        )
        return None
    if live.own_policies:
        outcome.settings["own_play"] = {"episodes": live.episodes, "steps": live.steps}
    return live


def _conclude_policy(outcome: Outcome, sample: Sample, live: Arena | None) -> None:
    if policy_head.policy_head(sample.study) is None:
        outcome.verdicts.append(WRONG_POLICY.verdict("withheld", "The model predicts no policy."))
        return
    before = len(outcome.series)
    if (reason := policy_head.on_recorded(outcome, sample, live)) is None:
        return
    if not policy_head.is_finite(sample):
        outcome.verdicts.append(WRONG_POLICY.verdict("withheld", NOT_FINITE))
    elif live is not None and live.own_policies:
        policy_search.conclude(outcome, live, measured=len(outcome.series) > before)
    else:
        remedy = (
            "Give env=, so that it can be played."
            if live is None
            else "Fill the policy head in observe, so that it can be played: the one from imagine is for a "
            "state that is not shown to be the real one."
        )
        outcome.verdicts.append(WRONG_POLICY.verdict("withheld", f"{reason} {remedy}"))


CHECK = Check("utility", CODES, MEANINGS, _lacks, _talliers, _conclude)
