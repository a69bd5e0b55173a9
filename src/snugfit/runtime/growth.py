"""The sizes to plan for when a call needs a new plan, so that the calls after it need none."""

import math
from collections.abc import Mapping, Sequence

from snugfit.capture.tape.tape import Tape
from snugfit.graph.sizes import evaluate
from snugfit.runtime.guards import Guarded

# A plan for far larger inputs than have been seen would recompute more than they need.
_MOST_EXCESS = 2


def roomier(tape: Tape, earlier: Sequence[Guarded]) -> dict[int, int]:
    """By site, the sizes to enlarge. Each is at least its bounds in the plans for earlier tapes like this one.

    A length that has outgrown two plans goes on to a power of two. So does a count, such as that of the rows which a
    mask selects, as soon as it has outgrown one.
    """
    if not earlier:
        return {}
    seen = list(map(_bounds, earlier))
    inputs = [tape.sites_of_source(at) for at, source in enumerate(tape.sources) if source.slot.kind == "input"]
    dims = {site: dim for sites in inputs for dim, site in enumerate(sites)}
    sizes = {site: abs(number) for site, number in enumerate(tape.numbers) if isinstance(number, int)}

    def bound(site: int, size: int) -> int:
        most = max(each[site] for each in seen)
        leaps = site not in dims or (dims[site] and len(seen) > 1)
        return size if size < 2 else 1 << (size - 1).bit_length() if size > most and leaps else max(size, most)

    def elements(bounds: Mapping[int, int]) -> int:
        return sum(math.prod(bounds[site] for site in sites) for sites in inputs)

    wider = {site: bound(site, size) for site, size in sizes.items()}
    is_modest = elements(wider) <= _MOST_EXCESS * max(map(elements, [sizes, *seen]))
    return {site: size for site, size in wider.items() if size > sizes[site] and (is_modest or site not in dims)}


def _bounds(guarded: Guarded) -> dict[int, int]:
    capture = guarded.program.capture
    bounds = {site: abs(number) for site, number in enumerate(guarded.tape.numbers) if isinstance(number, int)}
    for size, sites in capture.formulas.sizes.items():
        bounds |= dict.fromkeys(sites, abs(evaluate(size, capture.step.sizes)))
    return bounds
