import pytest

from cdt_fast.runs.board import Board

accumulators = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")


def shown(board):
    return [(x.step, x.tensor_proto.float_val[0]) for x in board.Reload().Tensors("loss")]


def released_file(folder, rows):
    """As version 0.2 wrote it, with no mark of a start."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    with (folder / "events.out.tfevents.1.cdt_fast").open("wb") as file:
        RecordWriter(file).write(Event(file_version="brain.Event:2").SerializeToString())
        for row in rows:
            event = Event(step=row["step"])
            event.summary.value.add(tag="loss", simple_value=row["loss"])
            RecordWriter(file).write(event.SerializeToString())


@pytest.mark.parametrize("write", [released_file, lambda folder, rows: Board(folder).add(rows)])
@pytest.mark.parametrize("torn", [False, True])
def test_an_open_board_and_a_new_one_follow_each_resume(write, torn, tmp_path):
    write(tmp_path, [{"step": step, "loss": 9} for step in (10, 20, 30)])
    if torn:
        (file,) = tmp_path.iterdir()
        file.write_bytes(file.read_bytes()[:-7])
    board = accumulators.EventAccumulator(str(tmp_path))
    assert len(shown(board)) == 3 - torn
    for expected in ([(10, 9), (20, 5)], [(10, 9), (20, 4), (30, 3), (40, 2)]):
        Board(tmp_path).add({"step": step, "loss": loss} for step, loss in expected)
        assert shown(board) == shown(accumulators.EventAccumulator(str(tmp_path))) == expected
