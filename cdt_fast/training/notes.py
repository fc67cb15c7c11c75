"""What a run tells its user about the data and the evaluation, before it starts."""

from typing import Any

import numpy as np

from cdt_fast.data.store import Dataset
from cdt_fast.envs.fields import describe_fields, listing
from cdt_fast.training.normalisation import Normalisation


def data_notes(data: Dataset, split: Dataset, holdout: float | None) -> list[str]:
    facts = data.describe()
    notes = [
        "{steps:,} steps in {episodes:,} episodes, mean return {return_mean:.6g}".format(**facts)
    ]
    for role in ("observation", "action"):
        if fields := data.fields(role):
            notes.append(f"{role}s, {describe_fields(fields, facts[f'{role}_dim'])}")
    notes += data.remarks()
    if split.first_steps is not None:
        steps = np.diff(split.episode_starts)[list(split.held_out)]
        notes.append(
            f"{len(steps):,} stretch(es) with {steps.sum():,} steps are held out of training, "
            "to test it"
        )
    elif split.held_out:
        notes.append(f"{len(split.held_out):,} episode(s) are held out of training, to test it")
    elif holdout:
        notes.append("there is only one episode, so none is held out. See --episode-steps")
    if facts["unfinished_steps"]:
        notes.append(f"the last {facts['unfinished_steps']:,} steps are an episode cut short")
    if not data.spread("rewards").any():
        notes.append(_equal_rewards_note(facts))
    return notes


def normalisation_notes(normalisation: Normalisation, target_return: float | None) -> list[str]:
    notes = list(normalisation.notes)
    for role, space in normalisation.scaling.spec._asdict().items():
        names = space.names(role)
        choices = [
            f"{listing([names[i] for i in columns], 3)} ({len(options)} options)"
            for columns, options in space.choices
        ]
        notes += [f"choices among the {role}s: {'; '.join(choices[:12])}"] * bool(choices)
    if clipped := normalisation.clipped_actions:
        notes.append(f"{clipped:,} logged action values are clipped to the task's bounds")
    if target_return is not None:
        origin = (
            f", {normalisation.target_origin}"
            if target_return == normalisation.target_return
            else ""
        )
        notes.append(f"target return {target_return:.6g}{origin}")
    return notes


def _equal_rewards_note(facts: dict[str, Any]) -> str:
    if facts["return_min"] == facts["return_max"]:
        return "all rewards are equal, so the policy can only imitate the logs"
    return "all rewards are equal, so episodes are better or worse by their length alone"
