"""The speeds that the engine aims for, as ratios within one group of one run."""

PAPER, DEFAULT = "paper step", "+ the chosen matrix library (default)"
BEST_RATES = ["its arithmetic at mm's best rate", "its arithmetic at oneDNN's best rate"]
BEST_BF16_RATE = "its arithmetic at the best bf16 rate"
COMPILER, COMPILED = "paper step, against the compiler", "plain, torch.compile and a CUDA graph"

# A group, then: the fastest of these cases, over the fastest of those, should be at least so much.
# A number stands for a case of that many seconds.
TARGETS = {
    "cpu": {
        "sampler against a loop": ("sampler", ["NumPy loop"], ["C++, 1M steps"], 20),
        "sampler against a gather": ("sampler", ["NumPy gather"], ["C++, 1M steps"], 2),
        "sampler at 10M steps": ("sampler", ["C++, 1M steps"], ["C++, 10M steps"], 0.7),
        "share of the best matrix rate": (PAPER, BEST_RATES, [DEFAULT], 0.8),
        "share of the best bf16 rate": (PAPER, [BEST_BF16_RATE], ["default, bf16"], 0.8),
        "the same at quick": ("quick step", [BEST_BF16_RATE], ["default"], 0.8),
        "paper step against plain": (PAPER, ["plain eager"], [DEFAULT], 1.5),
        "a tenth of the speed at 10× the batch": (
            PAPER,
            [DEFAULT],
            ["default, 10× the batch"],
            0.1,
        ),
        "quick step against plain": ("quick step", ["plain eager"], ["default"], 2),
        "DT against d3rlpy": ("paper step, DT alone", ["d3rlpy"], ["default"], 2),
        "acting against d3rlpy": ("one action", ["d3rlpy, policy alone"], ["Policy.act"], 2),
        **{
            f"acting against its export, {x}": (
                f"`Policy.act`, by preset: {x}",
                ["its export in onnxruntime"],
                ["default"],
                1,
            )
            for x in ("quick", "paper")
        },
        "evaluation": ("100 episodes of 40 steps", ["plain loop"], ["side by side"], 3),
    },
    "gpu": {
        "steps in half a millisecond": (PAPER, [5e-4], ["default"], 1),
        "against plain eager": (PAPER, ["plain eager"], ["default"], 8),
        "whole layers against parts": (PAPER, ["by parts"], ["default"], 1),
        "against compile": (COMPILER, [COMPILED], ["default"], 4),
        "a sweep's steps in 1/5,000 s": ("a sweep's step", [2e-4], ["4 at once"], 1),
    },
}


def _fastest(rows, cases):
    times = [x if isinstance(x, float) else rows.get(x, {}).get("seconds") for x in cases]
    return min(filter(None, times), default=None)


def check_targets(kind, groups):
    verdicts = {}
    for name, (group, slow, fast, goal) in TARGETS.get(kind, {}).items():
        if group in groups:
            slow, fast = _fastest(groups[group], slow), _fastest(groups[group], fast)
            if slow and fast:
                verdict = "met" if slow / fast >= goal else "MISSED"
                verdicts[name] = f"{slow / fast:.3g}, target {goal}: {verdict}"
            else:
                verdicts[name] = "not measured"
    return verdicts
