"""A Jinja template that renders to pieces, and goes on from where its last render still holds."""

from sys import getsizeof
from typing import Any

from jinja2 import nodes

from .....core.fast_paths import StepAside
from .....core.requests import Json
from ....upstream.encoders.jinja import sandbox_for
from .loops import rewrite
from .passes import LoopRun, Passes
from .sandbox import add_short_cuts
from .searches import end_finished_searches

LoopRuns = dict[int, LoopRun]


class ResumableTemplate:
    def __init__(self, source: str) -> None:
        sandbox: Any = sandbox_for(source)
        add_short_cuts(sandbox)
        methods: tuple[Any, ...] = Passes.run, Passes.item, Passes.whole, Passes.compare_length
        methods += Passes.compare_to_bound, Passes.indexes_to_the_end
        sandbox.filters = sandbox.filters | {f"passes.{one.__name__}": one for one in methods}
        tree = sandbox.parse(source)
        if any(isinstance(one.target, nodes.NSRef) for one in tree.find_all(nodes.AssignBlock)):
            # For a block, Jinja does not check that the target is a namespace.
            raise StepAside("the template could change the messages that it is given")
        end_finished_searches(tree)
        self._plan = rewrite(tree)
        tree.set_environment(sandbox)
        self._sandbox, self._template = sandbox, sandbox.from_string(tree)
        self._globals = dict(self._template.globals)

    def render(
        self, variables: Json, last: LoopRuns
    ) -> tuple[list[str], LoopRuns, tuple[int, int]]:
        """Takes the runs that its last render gave, for variables that have not changed since.

        Also gives how many passes of its outermost loops were skipped, and how many ran.
        """
        passes = self._sandbox.passes = Passes(self._sandbox, self._plan, last)
        write = passes.output.append
        context = self._template.new_context(self._globals | variables, shared=True)
        try:
            for text in self._template.root_render_func(context):
                write(text)
        finally:
            self._sandbox.passes = None
        return passes.pieces(), passes.runs, (passes.skipped, passes.ran)


def weight_of(pieces: list[str], runs: LoopRuns) -> int:
    checkpoints = sum([one.weight for run in runs.values() for one in run.checkpoints])
    return sum(map(getsizeof, pieces)) + checkpoints
