"""One point of a grid: a run, its folder's name, and its config."""

import contextlib
import dataclasses
import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from cdt_fast.config import VARIANT_NAME, TrainConfig
from cdt_fast.errors import InputError
from cdt_fast.method.variants import VARIANTS
from cdt_fast.study.sweep.run_settings import (
    AXES,
    FIELDS,
    OF_THE_DATA,
    Values,
    applies,
    in_order,
    value_text,
    values_text,
)

LONGEST_SETTINGS = 100  # in a folder's name, which may have 255 bytes


@dataclass(frozen=True)
class Run:
    env: str | None
    dataset: str
    variant: str
    threshold: float | None
    seed: int
    varied: Values = ()  # of the sweep's varied settings, those that apply to it
    folder: str = field(default="", compare=False)  # it stays when the sweep gains an axis
    objects: Mapping[str, Any] = field(default_factory=dict, compare=False)  # behind its names

    def __post_init__(self) -> None:
        if not re.fullmatch(VARIANT_NAME, self.variant):
            raise InputError(f"{self.variant!r} is not a variant's name.")
        if not re.fullmatch(r"(\w[\w.=+-]*)?", self.folder):
            raise InputError(f"{self.folder!r} is not the name of a run's folder.")
        checked = TrainConfig(
            env=self.env,
            dataset=self.dataset,
            action_error_threshold=self.threshold,
            seed=self.seed,
        )
        object.__setattr__(self, "seed", checked.seed)
        object.__setattr__(self, "threshold", checked.action_error_threshold)

    @property
    def name(self) -> str:
        """Its folder. A hash keeps apart the names that would otherwise share one."""
        if self.folder:
            return self.folder
        threshold = None if self.threshold is None else f"ea{self.threshold!r}"
        varied = "-".join(f"{name}={_value_slug(value)}" for name, value in self.varied)
        if len(varied) > LONGEST_SETTINGS:
            varied = f"{varied[: LONGEST_SETTINGS - 9]}_{_digest(varied)}"
        parts = _slug(self.env), _slug(self.dataset), self.variant, threshold, varied
        return "-".join([*filter(None, parts), f"seed{self.seed}"])

    @property
    def data_key(self) -> str:
        """Runs with the same one train on the same data."""
        reading = [f"{name}={value!r}" for name, value in self.varied if name in OF_THE_DATA]
        return " ".join([self.env or "", self.dataset, *reading])

    def takes(self, name: str) -> bool:
        return applies(name, self.objects.get("variant", VARIANTS.get(self.variant)), self.dataset)

    def varying(self, values: Mapping[str, Any]) -> "Run":
        """With these as further varied settings."""
        taken = {name: value for name, value in values.items() if self.takes(name)}
        if name := next((name for name, value in taken.items() if callable(value)), None):
            raise InputError(f"a sweep writes down its values of {name}, so none can be code.")
        return dataclasses.replace(self, varied=in_order(taken | dict(self.varied)))

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """An error in here says which combination it is about."""
        try:
            yield
        except InputError as error:
            if not self.varied:
                raise
            raise InputError(f"with {values_text(self.varied)}: {error}") from error

    def config(self, shared: TrainConfig) -> TrainConfig:
        values = self.env, self.dataset, self.variant, self.threshold, self.seed
        own: dict[str, Any] = dict((*zip(AXES, values, strict=True), *self.varied), **self.objects)
        own |= {x: FIELDS[x].default for x in (*OF_THE_DATA, "target_return") if not self.takes(x)}
        return dataclasses.replace(shared, **own)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _slug(text: str | None) -> str | None:
    if text is None or re.fullmatch(r"(builtin:|d4rl:)?[A-Za-z0-9][A-Za-z0-9-]{0,40}", text):
        return text and text.replace(":", "_")
    stem = re.sub(r"[^A-Za-z0-9]+", "_", PurePath(text).stem)[:40].strip("_")
    return f"{stem}_{_digest(text)}"


def _value_slug(value: Any) -> str:
    """Text is kept only in lower case, since some file systems know no other."""
    text = value_text(value)
    if not isinstance(value, str | tuple) or re.fullmatch(r"[a-z0-9_]{1,30}", text):
        return text
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', text)[-20:].strip('_')}_{_digest(repr(value))}"
