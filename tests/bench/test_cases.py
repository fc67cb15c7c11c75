import pytest
import torch

from bench.cases import GROUPS
from bench.common import UnavailableError


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_without_a_gpu_each_of_its_cases_says_so():
    for cases in GROUPS["gpu"].values():
        for build in cases.values():
            with pytest.raises(UnavailableError, match="CUDA GPU"):
                build()
