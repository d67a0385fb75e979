"""Say what a user may have meant."""

import difflib
from collections.abc import Iterable

_MOST_LISTED = 30


def reject_unknown(given: Iterable[str], known: Iterable[str], what: str, where: str = "") -> None:
    known = list(known)
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, 1)
            listed = ", ".join(known[:_MOST_LISTED]) + ", …" * (len(known) > _MOST_LISTED)
            choices = f"Choose from {listed}." if known else "It takes no others."
            hint = f"Did you mean {close[0]!r}?" if close else choices
            raise ValueError(f"Unknown {what} {name!r}{where}. {hint}")
