"""Trains with `--precision bf16`'s rounding on a processor that has no bf16. Takes train's flags.

    python -m bench.bf16_learning --env walker2d

Inputs and results are rounded as the hardware does, and products summed in fp32 as it does. This
shows how bf16 learns, and nothing about its speed.
"""

import sys
from unittest import mock

from cdt_fast.cli import main


def rounded(a, b, out, add):
    product = (a.bfloat16().float() @ b.bfloat16().float()).bfloat16()
    (out.add_ if add else out.copy_)(product)


if __name__ == "__main__":
    with (
        mock.patch("cdt_fast.ops.cpu.matmul._bf16", rounded),
        mock.patch("cdt_fast.engine.runtime.has_bf16", lambda: True),
    ):
        main(["train", "--device", "cpu", "--precision", "bf16", *sys.argv[1:]])
