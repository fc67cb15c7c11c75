"""The command line: a file for each command, which parses, calls and prints."""

import gc
import importlib
import importlib.metadata
import sys
from types import ModuleType
from typing import Any, NoReturn

import tyro

from cdt_fast.errors import CdtError
from cdt_fast.training.interrupts import Interrupted

COMMANDS = {
    "train": "train a policy",
    "evaluate": "run a trained policy in its task, or judge it from logs",
    "describe": "print a dataset's figures",
    "export": "write a policy as one ONNX file",
    "sweep": "train a grid of runs, on this machine or a Ray cluster",
    "report": "turn a sweep into a table, a figure and a web page",
}
OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main(argv: list[str] | None = None) -> None:
    name, *args = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print("usage: cdt-fast COMMAND [--help] | --version\n")
        print("\n".join(f"  {command:10}{purpose}" for command, purpose in COMMANDS.items()))
    elif name == "--version":
        from cdt_fast import _C

        cuda = "with" if _C.HAS_CUDA else "without"
        print(f"cdt-fast {importlib.metadata.version('cdt-fast')}, built {cuda} the CUDA sampler")
    elif name not in COMMANDS:
        _fail(f"there is no command {name!r}. Use one of: {', '.join(COMMANDS)}.", 2)
    else:
        _run(name, args)


def _run(name: str, args: list[str]) -> None:
    # Imports make objects that last, and searching them for garbage is a tenth of a short command.
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    command = importlib.import_module(f"cdt_fast.cli.{name}")
    try:
        command.run(_parse(command, _with_formula_bound(args), f"cdt-fast {name}"))
    except CdtError as error:
        _fail(str(error), error.status)
    except BrokenPipeError:  # as under `| head`
        sys.stdout = sys.stderr  # or Python would try to flush it once more
        raise SystemExit(141) from None
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error), 2)
    except Interrupted as stop:
        _fail(f"{stop}.", stop.status)
    except KeyboardInterrupt:
        _fail("interrupted.", 130)


def _with_formula_bound(args: list[str]) -> list[str]:
    """Most formulas begin with a minus, which the parser would take for the next flag."""
    bound: list[str] = []
    for arg in args:
        if bound[-1:] in (["--reward-formula"], ["--reward_formula"]) and arg[:2] != "--":
            arg = f"{bound.pop()}={arg}"
        bound.append(arg)
    return bound


def _parse(command: ModuleType, args: list[str], prog: str) -> Any:
    if hasattr(command, "parse"):  # it takes a file of settings too
        return command.parse(args, prog)
    return tyro.cli(command.Options, args=args, prog=prog, config=(tyro.conf.FlagCreatePairsOff,))


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(status)
