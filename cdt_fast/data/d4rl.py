"""The paper's nine D4RL files (Fu et al., 2020; CC BY 4.0): finding and downloading them."""

import os
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from cdt_fast.data.cache import cache_folder, file_digest
from cdt_fast.data.download_errors import root_cause
from cdt_fast.errors import InputError
from cdt_fast.reporter import Reporter

HUB = "https://huggingface.co"  # HF_ENDPOINT replaces it
# The mirror comes first, since the origin has had outages and has no TLS.
ADDRESSES = (
    "{hub}/datasets/imone/D4RL/resolve/main/",
    "http://rail.eecs.berkeley.edu/datasets/offline_rl/gym_mujoco_v2/",
)
TIMEOUT_SECONDS = 10, 30  # to connect, and between bytes
RETRIES = 2
BLOCK_BYTES = 1 << 16


class File(NamedTuple):
    size: int
    sha256: str


# As TensorFlow Datasets lists them.
FILES = {
    "hopper-medium-v2": File(
        152756557, "5bdf1bc4a713c82941de44633df669b36c89850b652a25985166796d25cf71a0"
    ),
    "hopper-medium-replay-v2": File(
        75854457, "e121c5f7c9857a307baa9edc6a2c3b48e85fedb9ac316ecddd0f48ca7ef4e39b"
    ),
    "hopper-medium-expert-v2": File(
        304537315, "9d51ad87f8c905be3880d84c6140bcdb7fbf39a19e046a237f238ba34fec9e26"
    ),
    "halfcheetah-medium-v2": File(
        237727262, "41324e8487a9556d8cfa4538827f8937f4d63dae3030825ebc9f3a726ed08ca0"
    ),
    "halfcheetah-medium-replay-v2": File(
        59448533, "48d494a4770c11f48260736dec090b78bdca8375647ed4d24bfa5b6610c7f683"
    ),
    "halfcheetah-medium-expert-v2": File(
        474567252, "015db75dae5bbe8e94029b71fa0bafc2073365df0c94744e71031189f3f79c06"
    ),
    "walker2d-medium-v2": File(
        232254996, "cf00f43add04c17fdfc2958dd581dea0851b2e5bedbe6fda073758a8f841aeda"
    ),
    "walker2d-medium-replay-v2": File(
        86323963, "e75de96a4f77acf7d4e0d6fdf0d7ccb177c26c44bb4388e4fd99f543ccfa18db"
    ),
    "walker2d-medium-expert-v2": File(
        462197079, "6b8d7f868c45bbaedf460be797fb7271b46dee6ebe45fe7a64319f2005b59a04"
    ),
}


def canonical(name: str) -> str:
    """Also takes the file's spelling, with underscores."""
    plain = name.lower().replace("_", "-")
    if plain not in FILES:
        raise InputError(
            f"there is no dataset d4rl:{name}. The names are d4rl:TASK-QUALITY-v2, for hopper, "
            "halfcheetah or walker2d, and medium, medium-replay or medium-expert. Give any other "
            "D4RL file by its path."
        )
    return plain


def fetch(name: str, reporter: Reporter) -> Path:
    """A path whose content has the file's hash."""
    file_name = f"{name.removesuffix('-v2').replace('-', '_')}-v2.hdf5"
    homes = filter(None, (os.environ.get("D4RL_DATASET_DIR"), "~/.d4rl/datasets"))
    usual, faults = [Path(home).expanduser() / file_name for home in homes], []
    for path in filter(Path.is_file, usual):
        if file_digest(path) == FILES[name].sha256:
            return path
        faults.append(f"{path}: cut off or changed, since its hash is wrong")
        reporter.line(f"{faults[-1]}; it is left alone")

    target = cache_folder() / "downloads" / file_name
    target.parent.mkdir(parents=True, exist_ok=True)
    hub = (os.environ.get("HF_ENDPOINT") or HUB).rstrip("/")
    with FileLock(target.with_suffix(".lock")):
        for address in (template.format(hub=hub) for template in ADDRESSES):
            fault = _download(address, target, FILES[name], reporter)
            if fault is None:
                return target
            faults.append(f"{address}{file_name}: {fault}")
    causes = "".join(f"\n  {fault}" for fault in faults)
    raise InputError(
        f"d4rl:{name} could not be downloaded. Get {file_name} ({FILES[name].size:,} bytes) on "
        f"another machine and put it in {usual[0].parent}.{causes}"
    )


def _download(address: str, target: Path, file: File, reporter: Reporter) -> str | None:
    """Returns what went wrong, if anything. Pooch keeps a file only if its hash is right."""
    import pooch
    import requests

    def attempt(url: str, *others: object) -> None:
        progress = _Progress(f"downloading {url}", file.size, reporter)
        pooch.HTTPDownloader(progress, BLOCK_BYTES, timeout=TIMEOUT_SECONDS)(url, *others)

    pooch.get_logger().setLevel("WARNING")
    files = pooch.Pooch(target.parent, address, {target.name: file.sha256}, retry_if_failed=RETRIES)
    try:
        files.fetch(target.name, downloader=attempt)
    except requests.HTTPError as error:
        return f"the server answered {error.response.status_code} {error.response.reason}"
    except requests.exceptions.ChunkedEncodingError:
        return "the connection was cut"
    except requests.exceptions.SSLError as error:
        return f"{root_cause(error)}. If a proxy signs your traffic, set REQUESTS_CA_BUNDLE"
    except requests.RequestException as error:
        proxy = " to the proxy" if isinstance(error, requests.exceptions.ProxyError) else ""
        return f"no connection{proxy} ({root_cause(error)})"
    except ValueError:
        return "what came has the wrong hash: an error page, or a damaged file"
    return None


class _Progress:
    """The part of tqdm's interface that Pooch calls."""

    def __init__(self, phase: str, size: int, reporter: Reporter) -> None:
        self._phase, self._size, self._reporter, self._done = phase, size, reporter, 0

    def update(self, count: int) -> None:
        self._done = min(self._done + count, self._size - 1)
        self._reporter.progress(self._phase, self._done // 1024, self._size // 1024 + 1, "KiB")

    def reset(self) -> None:
        """Pooch calls it at the end, before one last update."""

    def close(self) -> None:
        total = self._size // 1024 + 1
        self._reporter.progress(self._phase, total, total, "KiB")
