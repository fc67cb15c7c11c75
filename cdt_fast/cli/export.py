import json
from dataclasses import dataclass
from pathlib import Path

import tyro

from cdt_fast.cli.imports import import_torch
from cdt_fast.cli.outputs import output_path
from cdt_fast.method.declaration import reward_sources


@dataclass(frozen=True)
class Options:
    """Write a policy as one ONNX file that holds the whole acting step."""

    run: tyro.conf.Positional[str]
    """A run's folder, or a policy.safetensors file."""
    out: str
    """The .onnx file to write."""
    named: bool = False
    """Take the input `applied`, and give the output `unfamiliar`, in place of the state's end."""


def run(options: Options) -> None:
    import_torch()
    from cdt_fast.acting.export import export_onnx
    from cdt_fast.acting.policy_file import load_policy_file

    contents = load_policy_file(Path(options.run).expanduser())
    out = output_path("--out", options.out, ".onnx")
    export_onnx(contents, out, options.named)

    if note := contents.training_note():
        print(note)
    print(f"Wrote {out}, a {contents.variant} policy. To act:\n")
    inputs = ['"observation": np.float32(observation)', '"state": state']
    lines = [
        "import numpy as np, onnxruntime",
        f"session = onnxruntime.InferenceSession({str(out)!r})",
        "state = np.zeros(session.get_inputs()[1].shape)  # at each episode's start",
    ]
    if contents.takes_target:
        lines.append(f"target = np.float32([{contents.target_return!r}])")
        inputs.append('"target_return": target')
    if reward_sources(contents.networks)[0] == "true":
        inputs.append('"last_reward": np.float32([reward])')
    (seen, done), outputs = contents.spec, {"action": "action", "state": "next_state"}
    if options.named:
        lines.append(f"applied = np.zeros({done.width})  # then the action really taken last")
        inputs.append('"applied": np.float32(applied)')
        outputs["unfamiliar"] = "unfamiliar"
    if done.words:
        outputs["words"] = "action_words"
    lines.append(f"inputs = {{{', '.join(inputs)}}}")
    lines.append(f"{', '.join(outputs)} = session.run({json.dumps([*outputs.values()])}, inputs)")
    if done.form != "box":
        lines.append("action = action.astype(int)" + "[0]" * (done.form == "discrete"))
    print("\n".join(f"    {line}" for line in lines))
    if seen.words:
        print("\nGive a word as its place in the file's metadata, observation_words.")
