"""One point of a grid: a run, its folder's name, and its config."""

import contextlib
import dataclasses
import hashlib
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from cdt_fast.config import VARIANT_NAME, TrainConfig
from cdt_fast.config.limits import checked, within_limits
from cdt_fast.config.merge import value_text
from cdt_fast.errors import InputError
from cdt_fast.method.variants import VARIANTS
from cdt_fast.study.sweep.run_settings import (
    AXES,
    FIELDS,
    OF_THE_DATA,
    Values,
    applies,
    in_order,
    values_text,
)

LONGEST_SETTINGS = 100  # in a folder's name, which may have 255 bytes


@dataclass(frozen=True)
class Run:
    values: Values  # its place on each axis that applies to it, and on all of `AXES`
    folder: str = field(default="", compare=False)  # it stays when the sweep gains an axis
    objects: Mapping[str, Any] = field(default_factory=dict, compare=False)  # behind its names
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False)  # once in a sweep

    def __post_init__(self) -> None:
        values = dict(self.values)
        values |= {name: checked(name, FIELDS[name].type, values[name]) for name in AXES}
        within_limits("seed", values["seed"])  # it cannot be left open
        object.__setattr__(self, "values", in_order(values))
        if not re.fullmatch(VARIANT_NAME, self["variant"]):
            raise InputError(f"{self['variant']!r} is not a variant's name.")
        if not re.fullmatch(r"(\w[\w.=+-]*)?", self.folder):
            raise InputError(f"{self.folder!r} is not the name of a run's folder.")

    def __getitem__(self, axis: str) -> Any:
        return dict(self.values)[axis]

    @property
    def varied(self) -> Values:
        """Its place on the axes that only `--vary` gives."""
        return tuple(pair for pair in self.values if pair[0] not in AXES)

    @property
    def name(self) -> str:
        """Its folder. A hash keeps apart the names that would otherwise share one."""
        if self.folder:
            return self.folder
        env, dataset, variant, threshold, seed = (self[name] for name in AXES)
        threshold = None if threshold is None else f"ea{threshold!r}"
        varied = "-".join(f"{name}={_value_slug(value)}" for name, value in self.varied)
        if len(varied) > LONGEST_SETTINGS:
            varied = f"{varied[: LONGEST_SETTINGS - 9]}_{_digest(varied)}"
        parts = _slug(env), _slug(dataset), variant, threshold, varied
        return "-".join([*filter(None, parts), f"seed{seed}"])

    @property
    def data_key(self) -> str:
        """Runs with the same one train on the same data."""
        reading = [f"{name}={value!r}" for name, value in self.varied if name in OF_THE_DATA]
        return " ".join([self["env"] or "", self["dataset"], *reading])

    def takes(self, name: str) -> bool:
        variant = self.objects.get("variant", VARIANTS.get(self["variant"]))
        return applies(name, variant, self["dataset"])

    def varying(self, values: Mapping[str, Any]) -> "Run":
        """With a place on these axes too, where they apply to it."""
        taken = {name: value for name, value in values.items() if self.takes(name)}
        if name := next((name for name, value in taken.items() if callable(value)), None):
            raise InputError(f"a sweep writes down its values of {name}, so none can be code.")
        return dataclasses.replace(self, values=in_order(taken | dict(self.values)))

    @contextlib.contextmanager
    def blamed(self, among: Container[str] = FIELDS) -> Iterator[None]:
        """An error in here says which combination it is about."""
        try:
            yield
        except InputError as error:
            if not (varied := {name: x for name, x in self.varied if name in among}):
                raise
            raise InputError(f"with {values_text(varied)}: {error}") from error

    def config(self, shared: TrainConfig) -> TrainConfig:
        own = dict(self.values, **self.objects)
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
