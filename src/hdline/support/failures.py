"""Tell a failure of the moment from one that the input would cause every time."""

import re

_INTERRUPTED = re.compile("query interrupted", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile("resource_exhausted|out of memory", re.IGNORECASE)


def is_interrupt(error: BaseException) -> bool:
    """DuckDB reports Ctrl-C as an ordinary error."""
    return isinstance(error, KeyboardInterrupt) or bool(_INTERRUPTED.match(str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    """JAX and DuckDB report it with error types of their own."""
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.match(str(error)))


def is_transient(error: BaseException) -> bool:
    """Whether trying again might succeed, so that the error must not be kept as a result."""
    return isinstance(error, OSError) or is_interrupt(error) or is_out_of_memory(error)
