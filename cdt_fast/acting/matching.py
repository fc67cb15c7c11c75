"""A dataset that a policy has not seen, with its columns as the policy reads them."""

import copy
import dataclasses

import numpy as np

from cdt_fast.acting.policy_file import PolicyFile
from cdt_fast.data.store import Dataset
from cdt_fast.envs.fields import Fields, describe_fields, listing
from cdt_fast.errors import InputError


def matched(contents: PolicyFile, data: Dataset) -> Dataset:
    """By name where both have names, leaving out the others; else by position."""
    for role in ("observation", "action"):
        wanted, found = getattr(contents, f"{role}_fields"), data.fields(role)
        width, array = getattr(contents.size, f"{role}_dim"), getattr(data, f"{role}s")
        if wanted and found and wanted != found:
            data = _picked(data, role, wanted)
        elif array.shape[1] != width:
            raise InputError(
                f"{data.source}: its {role}s are {describe_fields(found, array.shape[1])}, and "
                f"the policy's are {describe_fields(wanted, width)}."
            )
    return data


def _picked(data: Dataset, role: str, wanted: Fields) -> Dataset:
    widths, name = dict(data.fields(role)), f"{role}s"
    if missing := [part for part, _ in wanted if part not in widths]:
        raise InputError(
            f"{data.source}: the policy needs the {role}(s) {listing(missing)}, and those read "
            f"are {listing(list(widths))}. Choose with --{role}-columns, or rename them."
        )
    for part, width in wanted:
        if widths[part] != width:
            raise InputError(
                f"{data.source}: {part} has {widths[part]} number(s) a step, and the policy was "
                f"trained on {width}."
            )
    ends = dict(zip(widths, np.cumsum(list(widths.values())).tolist(), strict=True))
    columns = [i for part, width in wanted for i in range(ends[part] - width, ends[part])]

    manifest = copy.deepcopy(data.manifest)
    manifest[f"{role}_fields"] = wanted
    levels = [manifest["action_levels"]] if role == "action" else []
    for by_column in (*manifest["statistics"][name].values(), *levels):
        by_column[:] = [by_column[i] for i in columns]
    manifest["fingerprint"] += f" {name} {columns}"  # copies on a GPU are shared by it
    array = np.asarray(getattr(data, name)).take(columns, 1)
    return dataclasses.replace(data, manifest=manifest, **{name: array})  # type: ignore[arg-type]
