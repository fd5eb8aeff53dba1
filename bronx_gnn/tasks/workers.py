"""What a task needs of the workers among which its nodes are shared."""

from typing import Protocol, TypeVar

from torch import Tensor

T = TypeVar("T")


class Workers(Protocol):
    """`sum` and `gather` are collective calls."""

    @property
    def leads(self) -> bool:
        """Whether this worker is the one that draws the report."""

    def sum(self, local: Tensor) -> Tensor:
        """Sum over all workers."""

    def gather(self, local: T) -> list[T]:
        """Give every worker's value to every worker."""
