"""How a public result displays itself."""

from abc import ABC, abstractmethod

from ..results.summary import Summary


class Summarized(ABC):
    """A result that shows its summary: as text at a prompt, and as tables in a notebook."""

    @abstractmethod
    def summary(self) -> Summary: ...

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().html
