"""The process that `video.py` starts: replays the actions that it is sent, and films them."""

import contextlib
import math
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import gymnasium
import imageio.v2 as imageio
import numpy as np

FRAMES_A_SECOND = 25


def follow_the_robot(env: gymnasium.Env[Any, Any]) -> None:
    """Gymnasium's default camera stands still, and a runner leaves its view within a second."""
    if renderer := getattr(env.unwrapped, "mujoco_renderer", None):
        with contextlib.suppress(KeyError):
            renderer.camera_id = renderer.model.camera("track").id


def film(spec: Any, seed: int, actions: list[np.ndarray], earned: float, path: Path) -> None:
    with gymnasium.make(spec, render_mode="rgb_array") as env:
        follow_the_robot(env)
        rate = env.metadata.get("render_fps", FRAMES_A_SECOND)
        stride = max(round(rate / FRAMES_A_SECOND), 1)
        pace = (
            {"fps": rate / stride} if path.suffix == ".mp4" else {"duration": 1e3 * stride / rate}
        )
        env.reset(seed=seed)
        env.reset()  # as `GymnasiumSimulator` begins
        again = 0.0
        with imageio.get_writer(path, **pace) as writer:
            for step, action in enumerate(actions):
                if step % stride == 0:
                    writer.append_data(np.asarray(env.render()))
                again += float(env.step(action)[1])
    if not math.isclose(again, earned, rel_tol=1e-4, abs_tol=1e-6):
        sys.exit("the same seed and actions gave another episode")


if __name__ == "__main__":
    try:
        film(*pickle.load(sys.stdin.buffer))
    except Exception as error:
        print(repr(error), file=sys.stderr, flush=True)
        os._exit(1)  # a failed renderer's destructors would bury the cause in errors of their own
