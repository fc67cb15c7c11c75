"""Versioned safetensors files, which hold no code."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from cdt_fast.errors import InputError
from cdt_fast.files import write_atomically


def save_tensors(
    path: Path, kind: str, version: int, tensors: Mapping[str, Tensor], header: dict[str, Any]
) -> None:
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    header = {"kind": kind, "version": version, **header}
    header["sha256"] = {"header": _header_digest(header), "tensors": _tensors_digest(copies)}
    metadata = {"cdt_fast": json.dumps(header)}
    write_atomically(path, safetensors.torch.save(copies, metadata))


def load_header(path: Path, kind: str, version: int) -> dict[str, Any]:
    with _opened(path, kind, version) as (_, header):
        _check_digest(path, header, "header", _header_digest(header))
        return header


def load_tensors(path: Path, kind: str, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with _opened(path, kind, version) as (file, header):
        names = file.keys()
        # Copies: the file may be mapped, and must not change under a policy that is running.
        return {name: file.get_tensor(name).clone() for name in names}, header


@contextlib.contextmanager
def _opened(path: Path, kind: str, version: int) -> Iterator[tuple[Any, dict[str, Any]]]:
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("cdt_fast", "{}"))
            if not isinstance(header, dict) or header.get("kind") != kind:
                raise InputError(f"{path}: this is not a cdt_fast {kind}.")
            if header.get("version") not in range(1, version + 1):
                raise InputError(
                    f"{path}: this {kind} has format version {header.get('version')}, and this "
                    f"release reads up to version {version}. Upgrade cdt_fast."
                )
            yield file, header
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise InputError(f"{path}: this is not a whole safetensors file ({error}).") from error


def check_sum(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    _check_digest(path, header, "header", _header_digest(header))
    _check_digest(path, header, "tensors", _tensors_digest(tensors))


def _check_digest(path: Path, header: Mapping[str, Any], part: str, digest: str) -> None:
    recorded = header.get("sha256", {part: digest})  # the format leaves it optional
    if not isinstance(recorded, dict) or recorded.get(part) != digest:
        raise InputError(
            f"{path}: damaged; it does not match its checksum. Restore it from a copy."
        )


def _header_digest(header: Mapping[str, Any]) -> str:
    facts = {name: x for name, x in header.items() if name != "sha256"}
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def check_shapes(
    path: Path, tensors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    for name in sorted(shapes.keys() | tensors.keys()):
        if name not in tensors or tensors[name].shape != shapes.get(name):
            raise InputError(f"{path}: damaged; {name} is missing, extra or of the wrong shape.")
        if not (name.startswith("buffers.") or tensors[name].isfinite().all()):  # as in a mask
            raise InputError(f"{path}: damaged; {name} is not finite.")
