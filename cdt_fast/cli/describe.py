import json
from dataclasses import dataclass
from typing import Annotated, Any

import tyro

from cdt_fast.cli.console import ConsoleReporter
from cdt_fast.cli.imports import skip_envpools_other_tasks
from cdt_fast.cli.outputs import output_path
from cdt_fast.config import Layout
from cdt_fast.errors import InputError

MOST_ACTIONS_LISTED = 32


@dataclass(frozen=True)
class Options:
    """Print a dataset's figures."""

    source: tyro.conf.Positional[tuple[str, ...]]
    """What train's --dataset takes."""
    layout: Annotated[Layout, tyro.conf.OmitArgPrefixes]
    env: str | None = None
    """The task of a built-in source."""
    dataset_steps: int | None = None
    """Size of built-in data."""
    plot: str | None = None
    """A .png file for histograms of the returns and lengths, and the actions' ranges."""
    json: bool = False
    """Print one JSON object."""


def run(options: Options) -> None:
    from cdt_fast.data.sources import load_dataset

    if not options.source:
        raise InputError("describe needs a dataset: a path, d4rl:NAME, minari:ID or builtin:NAME.")
    skip_envpools_other_tasks(options.env)
    plot = options.plot and output_path("--plot", options.plot, ".png")
    with ConsoleReporter(stdout_is_json=options.json) as reporter:
        layout = options.layout.layout()
        data = load_dataset(options.source, options.env, options.dataset_steps, reporter, **layout)
    if plot:
        from cdt_fast.runs.plots import plot_dataset

        plot_dataset(plot, data)
    facts = data.describe()
    print(json.dumps(facts) if options.json else "\n".join(_lines(facts, data.remarks())))


def _lines(facts: dict[str, Any], remarks: list[str]) -> list[str]:
    from cdt_fast.envs.fields import column_names, describe_fields

    rows = {
        "source": facts["source"],
        "recorded in": facts["env"],
        "steps": f"{facts['steps']:,}",
        "episodes": f"{facts['episodes']:,}",
        "observations": describe_fields(facts["observation_fields"], facts["observation_dim"]),
        "actions": describe_fields(facts["action_fields"], facts["action_dim"]),
        "return": "min {return_min:.7g}, mean {return_mean:.7g}, max {return_max:.7g}".format(
            **facts
        ),
        "return spread": "deviation {:.4g}, quartiles {:.5g}, {:.5g}, {:.5g}".format(
            facts["return_std"], *facts["return_quartiles"]
        ),
        "length": "min {length_min:,}, mean {length_mean:,.1f}, max {length_max:,}".format(**facts),
    }
    lines = [f"{label:15}{text}" for label, text in rows.items() if text is not None]
    names = column_names(facts["action_fields"], facts["action_dim"], "action")
    ranges = list(zip(names, facts["action_min"], facts["action_max"], strict=True))
    choices = {x["column"]: f"one of {x['values']:,} choices" for x in facts["action_categories"]}
    lines += [
        f"{name:14} {choices.get(i, f'from {low:.4g} to {high:.4g}')}"
        for i, (name, low, high) in enumerate(ranges[:MOST_ACTIONS_LISTED])
    ]
    if len(ranges) > MOST_ACTIONS_LISTED:
        lines.append("--json has the other actions' ranges.")
    if constant := facts["constant_observations"]:
        names = column_names(facts["observation_fields"], facts["observation_dim"], "observation")
        lines.append(f"These never move, and are ignored: {', '.join(names[i] for i in constant)}.")
    if facts["unfinished_steps"]:
        lines.append(f"The last {facts['unfinished_steps']:,} steps are an episode cut short.")
    return lines + [f"{remark[0].upper()}{remark[1:]}." for remark in remarks]
