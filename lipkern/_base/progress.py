"""Progress bars."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
_LONG = 2.0  # seconds before a bar appears


def shown(items: Sequence[Item], label: str, progress: bool) -> Iterable[Item]:
    if not progress or len(items) < 2:
        return items
    from tqdm.auto import tqdm  # slow to import

    return tqdm(items, label, delay=_LONG, leave=False)
