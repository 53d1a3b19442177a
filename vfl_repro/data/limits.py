"""The stated size limits. Each is checked before the memory it guards is taken."""

from vfl_repro.errors import UserError

MAX_BYTES = 2**30  # of a file, and of what it unpacks to
MAX_VALUES = 500_000_000  # dense feature values or pixel values: 2 GB as float32
MAX_SPARSE_FEATURES = 2_000_000
MAX_CLASSES = 1_000
MAX_CATEGORIES = 1_000  # of one column


def require_bytes(count: int, source: object) -> None:
    if count > MAX_BYTES:
        raise UserError(
            f"{source} is past the size limit of {MAX_BYTES / 2**20:,.0f} MiB, which also holds "
            "for what a file unpacks to. Use a sample of the data."
        )


def require_values(count: int, source: object, fix: str = "Use a sample of the data.") -> None:
    if count > MAX_VALUES:
        raise UserError(f"{source} is past the size limit of {MAX_VALUES:,} values. {fix}")
