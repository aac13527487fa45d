"""A failed comparison. The plugin has it diagnosed, as a step of its own."""

from qualify.cases.case import Case
from qualify.comparison.recorder import Recorder
from qualify.errors import MISMATCH, Failure
from qualify.portable.judge.result import Result


def title_of(result: Result, precision: str) -> str:
    """The first line of a failed result's message."""
    if result.fault == "crash":
        return f"The file crashes at {result.where}"
    title = f"The file differs from PyTorch at {result.where}"
    # A quantised file was also run without its Q/DQ pairs, which tells its graph from its rounding.
    if result.graph_is_wrong:
        return f"{title}: its graph is wrong, rounding apart"
    if result.without_qdq:  # That run passed.
        return f"{title}: its {precision.upper()} rounding is too coarse"
    return title


class Mismatch(Failure):
    """The file crashed or differed on a case. It keeps what a diagnosis will need."""

    def __init__(self, recorder: Recorder, case: Case) -> None:
        result = recorder.result(case)
        cause = "crash" if result.fault == "crash" else MISMATCH
        title = title_of(result, recorder.comparator.candidate.precision)
        super().__init__(title, [result.worst.summary], cause=cause)
        self.recorder, self.case = recorder, case
