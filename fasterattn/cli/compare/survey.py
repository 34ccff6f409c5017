"""What `compare` tries: what the flags ask for, or else all that applies to the model."""

from collections.abc import Sequence

from fasterattn._bench.errors import CommandError
from fasterattn._bench.models.comparison import Comparison, Progress
from fasterattn._bench.models.loading import Checkpoint
from fasterattn._bench.models.report import Report
from fasterattn._bench.models.request import TEXTS, Request
from fasterattn._bench.models.variants import Variant, on_each_cache
from fasterattn._core.settings import EXACT, TOLERANCES, Settings


def as_asked(
    checkpoint: Checkpoint, request: Request, tried: Sequence[Settings], rounds: int, show: Progress
) -> Report:
    task = checkpoint.task(request)
    variants = [Variant(), *[Variant(unpad=True)] * request.unpad, *map(Variant, tried)]
    variants += on_each_cache(request, task) if request.tokens_to_generate else []
    return Comparison(request, task, {str(x): x for x in variants}, show).timed(rounds)


def of_everything(
    checkpoint: Checkpoint, request: Request, texts: int | None, rounds: int, show: Progress
) -> list[Report]:
    """A forward pass at each precision; then, if they apply, a padded batch and generation."""
    precisions = TOLERANCES if request.device.type == "cpu" else ()  # a GPU stays exact
    rounded = [EXACT._replace(precision=precision) for precision in precisions]
    reports = [as_asked(checkpoint, request, rounded, rounds, show)]
    others = {}
    if reports[0].input == "text":
        others["unpad=True"] = request._replace(unpad=True, batch=texts or TEXTS)
    if on_each_cache(request, checkpoint.task(request)):
        others["Our cache"] = request._replace(mode="generate")
    for name, other in others.items():
        try:
            reports.append(as_asked(checkpoint, other, (), rounds, show))
        except CommandError as error:
            reports[0] = reports[0].noting(f"{name} was not tried: {error}")
    return reports
