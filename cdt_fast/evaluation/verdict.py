"""Off-policy evaluation: would a policy earn more than a log did, and can the log tell?"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from cdt_fast.acting.policy import Policy
from cdt_fast.data.spec import Spec
from cdt_fast.data.store import Dataset
from cdt_fast.data.stretches import cut, even_cuts
from cdt_fast.data.termination import Cause
from cdt_fast.engine import memory
from cdt_fast.envs.fields import listing
from cdt_fast.errors import InputError
from cdt_fast.evaluation import off_policy
from cdt_fast.evaluation.dynamics import DynamicsModel, Sample

FEWEST_STEPS, FEWEST_EPISODES, MOST_INPUTS = 1_000, 3, 100
LEAST_FREEDOM, LEAST_REWARD_EXPLAINED, LEAST_ENDS_EXPLAINED = 1e-3, 0.3, 0.5
MOST_MISFIT, MOST_STRANGE, MOST_ENDS_IGNORED = 0.01, 0.5, 0.1
MOST_FACTOR = 20
BEST_SHARE, BEST_STRETCH_STEPS = 0.1, 200
WORDS = {
    "better": "better than the log",
    "worse": "worse than the log",
    "unclear": "it cannot be told apart from the log",
}
_ON_ALL = "`cdt-fast evaluate RUN --dataset LOGS` draws on all of a log."
_CUTS = "If they were only cut off, give --true-ends none."


class _UnsupportedError(Exception):
    """Why the log cannot support an estimate."""


def verdict(
    policy: Policy,
    log: Dataset,
    split: Dataset | None = None,
    target_return: float | None = None,
    check: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """From all of `log`, or from what its `split` for training holds out. It must be `matched`.

    `check` is called before each step, and may raise to stop.
    """
    policy = copy.copy(policy)
    policy.reset(target_return)  # every rollout begins from here
    facts = {
        "verdict": "none",
        "estimated_reward_mean": None,
        "estimated_reward_interval": None,
        "logged_reward_mean": _logged_mean(log),
        "logged_best_reward_mean": _best_mean(log),
    }
    try:
        sample = _checked_sample(log, split, policy.contents.spec)
        from threadpoolctl import threadpool_limits  # the engine itself runs without it

        # NumPy's threads would spin while the policy's work, and the other way round.
        with threadpool_limits(1, "blas"):
            return facts | _estimate(policy, log, sample, split is not None, check)
    except _UnsupportedError as error:
        return facts | {"verdict_reason": str(error)}


def describe_verdict(facts: dict[str, Any]) -> str:
    mean, best = facts["logged_reward_mean"], facts["logged_best_reward_mean"]
    reason = facts["verdict_reason"]
    if facts["verdict"] == "none":
        return (
            f"Verdict: no estimate. {reason}\n"
            f"The log earned {mean:.4g} a step, and its best tenth {best:.4g}."
        )
    estimate, (low, high) = facts["estimated_reward_mean"], facts["estimated_reward_interval"]
    # Rewards may differ by little beside their size.
    digits = int(np.clip(np.log10(abs(mean) / (high - low + 1e-30) + 1) + 3, 3, 8))
    text = (
        "Verdict: {words}. The policy would earn about {:.{n}g} a step ({:.{n}g} to {:.{n}g}). "
        "The log earned {:.{n}g}, and its best tenth {:.{n}g}.\n{reason}"
    )
    words = WORDS[facts["verdict"]]
    return text.format(estimate, low, high, mean, best, n=digits, words=words, reason=reason)


def _estimate(
    policy: Policy, log: Dataset, sample: Sample, held_out: bool, check: Callable[[], None]
) -> dict[str, Any]:
    spec, rollouts = policy.contents.spec, off_policy.rollouts_of(log, sample)
    _check_model(spec, model := DynamicsModel(log, sample, spec.action))
    may_fail = np.isin(log.end_causes, (Cause.FAILURE, Cause.GOAL_OR_FAILURE)).any()
    if may_fail and sample.terminated.any():
        raise _UnsupportedError(
            "An episode that fails early saves its costs, so the mean reward would favour "
            "failing. If those ends are wanted, give --ends-are goals."
        )
    try:
        needed = memory.acting_bytes(policy.contents.size, 2 * len(rollouts.steps), policy.runtime)
        memory.check_fits(needed, policy.runtime.device, "")
        rolled = off_policy.roll_out(policy, model, rollouts, check)
    except InputError as error:
        raise _UnsupportedError(f"The policy cannot be played on this log: {error}") from error

    mean = _logged_mean(log)
    gain, reach, luck = _gain(rolled, rollouts, mean, len(log.rewards))
    low, high = _interval(
        mean + gain, reach, None if sample.terminated.any() else model.best_reward
    )
    word = "better" if low > mean else "worse" if high < mean else "unclear"
    steps = f"{len(sample.rows):,} {'held-out' if held_out else 'logged'} steps"
    said = [
        f"That is from {len(rollouts.steps):,} rollouts of up to {rollouts.steps.max():,} steps, "
        f"in a model of the plant that is fitted to {steps}."
    ]
    if word != "unclear" and np.hypot((low if gain > 0 else high) - mean - gain, luck) > abs(gain):
        word = "unclear"
        said.append("The log's own mean varies too much between rollouts to tell.")
    if rolled.strange_share > MOST_STRANGE:
        strange = (
            f"On {rolled.strange_share:.0%} of its steps, the policy acts or takes the plant far "
            "from all that the log shows"
        )
        if word != "worse":  # a warning may rest on less than a blessing does
            raise _UnsupportedError(f"{strange}, so the log cannot say what would follow.")
        said.append(f"{strange}, so it may do much worse than that.")
    if sample.terminated.any():
        said.append("Episodes can end early, so a return is divided by the log's mean length.")
    elif count := log.terminated_early.sum():
        said.append(f"It does not foresee true ends, of which the log has {count:,}.")
    return {
        "verdict": word,
        "estimated_reward_mean": mean + gain,
        "estimated_reward_interval": [low, high],
        "verdict_reason": " ".join(said),
    }


def _checked_sample(log: Dataset, split: Dataset | None, spec: Spec) -> Sample:
    if choices := spec.observation.choices:
        name = spec.observation.names("observation")[choices[0].columns[0]]
        raise _UnsupportedError(f"The plant's model predicts only amounts, and {name} is a choice.")
    if split is not None and not split.held_out:
        raise _UnsupportedError(f"Nothing was held out of training. {_ON_ALL}")
    sample, held_out = off_policy.sample_of(log, split or log), split is not None
    steps, episodes, is_long = len(sample.rows), len(sample.starts) - 1, off_policy.is_long(log)
    if steps < FEWEST_STEPS or (episodes < FEWEST_EPISODES and not is_long):
        found = f"{steps:,} step(s)" + ("" if is_long else f" in {episodes:,} episode(s)")
        needed = f"{FEWEST_STEPS:,}" + ("" if is_long else f" in {FEWEST_EPISODES}")
        has_more = held_out and len(log.rewards) >= FEWEST_STEPS
        advice = f" --holdout sets the share, and {_ON_ALL}" if has_more else ""
        raise _UnsupportedError(
            f"{'Training held out' if held_out else 'The log has'} only {found}, and it takes "
            f"{needed}.{advice}"
        )
    if (inputs := spec.observation.dim + spec.action.dim) > MOST_INPUTS:
        raise _UnsupportedError(
            f"A step has {inputs:,} readings and actions, and the model takes {MOST_INPUTS}."
        )
    if sample.terminated.any():
        return sample
    if not is_long and log.terminated_early.mean() > MOST_ENDS_IGNORED:
        raise _UnsupportedError(
            f"Episodes end early, and it takes {off_policy.FEWEST_ENDS} such ends to learn why. "
            + _CUTS
        )
    if not np.ptp(log.rewards[sample.rows]):
        raise _UnsupportedError("The rewards are all equal, so they show no effect of any action.")
    return sample


def _check_model(spec: Spec, model: DynamicsModel) -> None:
    readings, names = spec.observation.names("observation"), spec.action.names("action")
    actions = np.array(names, object)[[*spec.action.amounts, *spec.action.matches[0][:, :1].flat]]
    dictated, fixed = model.action_freedom < LEAST_FREEDOM, np.isnan(model.action_freedom)
    if dictated.any() or fixed.all():
        names = list(dict.fromkeys(actions[dictated | fixed]))
        raise _UnsupportedError(
            f"For given readings, the log always has the same {listing(names)}, so the effect of "
            "acting otherwise cannot be known. Log some steps with a little noise on the actions."
        )
    if model.ends_explained < LEAST_ENDS_EXPLAINED:
        raise _UnsupportedError(f"The plant's model cannot foresee when an episode ends. {_CUTS}")
    if model.reward_explained < LEAST_REWARD_EXPLAINED:
        raise _UnsupportedError(
            f"The readings and actions explain only {max(model.reward_explained, 0):.0%} of the "
            "rewards' variance. The rest is chance, or hangs on something that the log lacks."
        )
    if model.misfit.sum() > MOST_MISFIT:
        raise _UnsupportedError(
            f"The plant is too intricate for the model, which keeps mistaking how "
            f"{readings[model.misfit.argmax()]} moves."
        )


def _gain(
    rolled: off_policy.Returns, rollouts: off_policy.Rollouts, logged_mean: float, all_steps: int
) -> tuple[float, float, float]:
    """What the policy earns beyond the log for a step, and two half-widths of 95% intervals.

    The first is for the policy's mean. The second is what the log's own luck adds to a comparison.
    """
    from scipy.special import stdtrit  # Student's t; scipy.stats is far slower to import

    count, steps, returns = (
        rollouts.apart,
        rollouts.logged_steps,
        (rolled.returns, rolled.logged_returns),
    )
    gains, luck = ((x - logged_mean * steps) / steps.mean() for x in returns)
    # Where the log fared worse than it usually does, the policy probably did too.
    slope = 0.0
    if fits_slope := count >= off_policy.FEWEST_APART and luck.var() > 0:
        slope = np.clip(np.cov(gains, luck)[0, 1] / luck.var(ddof=1), 0, 1)
    gains, freedom = gains - slope * luck, count - 1 - fits_slope
    of_log = luck.var() / (count - 1) * count * steps.mean() / all_steps
    of_rollouts = gains.var() / freedom + slope**2 * of_log
    of_model = np.square(rolled.doubts).mean()
    t, t_of_model = stdtrit([freedom, len(rolled.doubts)], 0.975)
    squares = t**2 * of_rollouts + t_of_model**2 * of_model
    reach = squares**0.5 + 1e-6 * abs(logged_mean)  # float32 rounds
    added = t * (max(1 - 2 * slope, 0) * of_log) ** 0.5
    return float(gains.mean()), float(reach), float(added)


def _interval(estimate: float, reach: float, ceiling: float | None) -> tuple[float, float]:
    """Below the best reward, a shortfall is in doubt by a factor, and may be far greater."""
    if ceiling is None or (shortfall := ceiling - estimate) <= 0:
        return estimate - reach, estimate + reach
    factor = float(np.exp(min(reach / shortfall, np.log(MOST_FACTOR))))
    return min(ceiling - shortfall * factor, estimate - reach), ceiling - shortfall / factor


def _logged_mean(log: Dataset) -> float:
    return float(log.manifest["statistics"]["rewards"]["mean"][0])


def _best_mean(log: Dataset) -> float:
    """Of the best episodes, or stretches of long ones, in the estimate's units."""
    by_return = not off_policy.is_long(log) and log.terminated_early.any()
    if off_policy.is_long(log):
        log = cut(log, even_cuts(log, BEST_STRETCH_STEPS, BEST_STRETCH_STEPS))
    returns, lengths = log.episode_returns, np.diff(log.episode_starts)
    lengths = np.full(len(lengths), lengths.mean()) if by_return else lengths
    order = np.argsort(-returns / lengths, kind="stable")
    best = order[: np.searchsorted(np.cumsum(lengths[order]), BEST_SHARE * len(log.rewards)) + 1]
    return float(returns[best].sum() / lengths[best].sum())
