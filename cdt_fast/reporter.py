"""How long jobs tell a front end what they are doing."""


class Reporter:
    """Silent. The command line subclasses it to print."""

    def line(self, text: str) -> None:
        """Something that the user should read."""

    def progress(self, phase: str, done: int, total: int, unit: str = "steps") -> None:
        """`done` of the phase's `total` units are finished."""


SILENT = Reporter()
