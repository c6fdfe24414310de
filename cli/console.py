"""Where the commands print text with colours."""

from rich.console import Console


class Output(Console):
    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, highlight=False, soft_wrap=True)

    def on_broken_pipe(self) -> None:
        """rich would exit with 1, which tells of a bad line."""
        raise BrokenPipeError
