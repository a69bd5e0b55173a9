"""What the compiler is told of the update, in a whole training step."""

from dataclasses import dataclass, field, replace

ACCUMULATED = "they are accumulated"


@dataclass(frozen=True)
class UpdateSpec:
    needs_norm: bool  # clipping or a loss scaler must see all gradients before any weight changes
    elementwise: frozenset[str] = frozenset()  # the weights that the optimizer can update a few rows at a time
    holds_gradients: bool = False  # they go to `.grad` and the optimizer steps afterwards, as in eager
    reason: str = field(default="", compare=False)  # for holding them
    by_weight: bool = True  # whether the optimizer can step one weight at a time, as it must if they are offloaded

    def holding(self, reason: str, by_weight: bool = True) -> "UpdateSpec":
        held = self if self.holds_gradients else UpdateSpec(False, holds_gradients=True, reason=reason)
        return held if by_weight else replace(held, by_weight=False)
