"""How an evasion run is carried out, apart from what is attacked and by what."""

from collections.abc import Sequence
from dataclasses import dataclass

from vfl_repro.errors import require_choice, require_flag, require_int

CROSS_CHECKS = ("white_box", "nes", "square", "sign_hunter", "corner", "label_search")
MAX_ROUNDS = 1_000_000
MAX_SEED = 2**32
MAX_RESAMPLED = 1_000_000  # in a round; without replacement the pool is the limit


@dataclass(frozen=True)
class Settings:
    """The fields are the config keys of the same names; see docs/configuration.md."""

    rounds: int = 750
    batch_size: int = 32
    seed: int = 0
    attack_seed: int = 0
    pool: int | None = None
    resample: bool = False
    pool_seed: int = 0
    measure_arms: bool | None = None
    store: bool = True
    fast: bool = True
    chunk: int | None = None
    asr_over: str = "attacked"
    certify: bool = False
    cross_check: Sequence[str] = ()
    bracket: int = 100

    def __post_init__(self) -> None:
        limits = {"rounds": (1, MAX_ROUNDS), "batch_size": (1, 2**31), "bracket": (0, 2**31)}
        limits |= dict.fromkeys(("seed", "attack_seed", "pool_seed"), (0, MAX_SEED))
        limits |= {
            name: (1, 2**31) for name in ("pool", "chunk") if getattr(self, name) is not None
        }
        for name, (low, high) in limits.items():
            object.__setattr__(self, name, require_int(name, getattr(self, name), low, high))
        require_choice("asr_over", self.asr_over, ("attacked", "batch"))
        for name in ("resample", "store", "fast", "certify"):
            require_flag(name, getattr(self, name))
        given = () if self.cross_check is None else self.cross_check
        names = given if isinstance(given, list | tuple) else [given]
        checked = (require_choice("cross_check", name, CROSS_CHECKS) for name in names)
        object.__setattr__(self, "cross_check", tuple(dict.fromkeys(checked)))
        if self.resample:
            require_int("batch_size", self.batch_size, 1, MAX_RESAMPLED)
        if self.measure_arms is not None:
            require_flag("measure_arms", self.measure_arms)
