"""Cheaper imports, by means that suit a command's own process and no host program."""

import gc
import importlib
import sys
import types


def import_torch() -> None:
    """Hides its objects from the garbage collector, whose passes take a fifth of a short command.

    Later objects are collected as usual. Triton's bindings would otherwise report leaks at exit.
    """
    if "torch" not in sys.modules:
        gc.disable()
        importlib.import_module("torch")
        gc.freeze()
        gc.enable()


def skip_envpools_other_tasks(env: object) -> None:
    """EnvPool's import registers every family of tasks, and `EnvPoolSimulator` needs one."""
    if ":" not in str(env):  # the module of a MODULE:ID may want any of them
        sys.modules.setdefault("envpool.entry", types.ModuleType("envpool.entry"))
