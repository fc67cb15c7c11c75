import itertools

import pytest

from cdt_fast.runs import plots

pytest.importorskip("matplotlib")

LOSSES = {name: name for name in ("action_error", "reward_loss", "hinge")}


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("ends", [(3.601e-5, 3.609e-5), (1e-9, 1e7), (120_000, 900_000)])
def test_curves_have_plain_labels_that_fit_their_margins(count, ends, tmp_path, monkeypatch):
    figures, names = [], ["return_mean", *LOSSES, "alpha"][:count]
    monkeypatch.setattr(plots, "save_figure", lambda _, figure: figures.append(figure))
    rows = [dict.fromkeys(names, y) | {"step": x} for x, y in zip((1, 10**6), ends, strict=True)]
    plots.plot_curves(tmp_path / "a.png", rows, "a run\nits data", LOSSES, {}, (0, 1000))
    (figure,) = figures
    figure.draw_without_rendering()
    boxes = [x.get_tightbbox() for x in (*figure.axes, *figure.texts)]
    assert len(boxes) == count + 1
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    for axes in figure.axes:
        labels = [x.get_text() for x in axes.get_yticklabels(which="both") if x.get_text()]
        assert len(set(labels)) > 1 and "$" not in "".join(labels)
