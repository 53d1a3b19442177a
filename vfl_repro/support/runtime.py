"""Where and how torch runs: the device, seeds, threads, precision and a quiet Lightning."""

import logging
import signal
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch import Tensor

from vfl_repro.errors import UserError

CUDNN_FLAGS = {"allow_tf32": False, "deterministic": True, "benchmark": False}
LIGHTNING = ("pytorch_lightning", "lightning_fabric")


def choose_device(name: str = "auto") -> torch.device:
    """The device called `name`, once it is seen to work. "auto" prefers CUDA to the CPU."""
    advice = "Use device=auto, cpu or cuda:N."
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        advice = "torch finds a card, but cannot compute on it. Use device=cpu."
    try:
        device = torch.device(str(name))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"device={name} is not available here. {advice}") from error
    return device


@contextmanager
def without_cudnn() -> Iterator[None]:
    """cuDNN gives no gradient of a recurrent layer in evaluation mode, and no second derivative."""
    before = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def set_seed(seed: int) -> None:
    """As `torch.manual_seed`, without the cost of queueing it for each absent kind of device."""
    if torch.accelerator.is_available():
        torch.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(int(seed))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the layers that take no generator, and restore the global state afterwards."""
    # With a driver that is too old, torch counts cards whose generators it cannot read.
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    with torch.random.fork_rng(devices=range(cards), device_type="cuda"):
        set_seed(seed)
        yield


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Compute on `count` threads of the CPU."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32 and autocast, whose rounding would swamp finite differences."""
    cudnn = torch.backends.cudnn
    mkldnn = torch.backends.mkldnn
    kernels: list[Any] = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    kernels += [mkldnn.matmul, mkldnn.conv, mkldnn.rnn]  # type: ignore[attr-defined]
    with ExitStack() as undo:
        for kernel in kernels:
            undo.callback(setattr, kernel, "fp32_precision", kernel.fp32_precision)
        # torch has older flags for the same thing, and reading one raises while the two disagree.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        for name, value in CUDNN_FLAGS.items():
            with suppress(RuntimeError):
                undo.callback(setattr, cudnn, name, getattr(cudnn, name))
                setattr(cudnn, name, value)
        for kernel in kernels:
            kernel.fp32_precision = "ieee"
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                undo.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def _silent_lightning() -> Iterator[None]:
    with warnings.catch_warnings(), ExitStack() as undo:
        for package in LIGHTNING:
            warnings.filterwarnings("ignore", module=package)
            logger = logging.getLogger(package)
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


@contextmanager
def quiet_trainer(logger: Logger | bool = False, **options: Any) -> Iterator[Trainer]:
    """A single-process trainer that prints nothing and writes no files. It moves no tensor."""
    try:
        with _silent_lightning(), full_precision():
            trainer = Trainer(
                accelerator="cpu",
                devices=1,
                # Without this, Lightning takes a Slurm job for a multi-node run of its own.
                plugins=[LightningEnvironment()],
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                logger=logger,
                **options,
            )
            yield trainer
            if trainer.received_sigterm:
                raise SIGTERMException
    except SIGTERMException:
        # Lightning would end the process with status 0, or go on if the signal came late.
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as error:
        # Lightning turns Ctrl-C into an exit.
        if isinstance(error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise


class Alarms:
    """Checks on tensors that can wait, since reading a GPU's tensor stalls its queue of work.

    While `deferred`, a failed requirement raises at the next `check` and not at once.
    """

    def __init__(self) -> None:
        self.deferred = False
        self._pending: dict[tuple[type[Exception], str], Tensor] = {}

    def require(self, holds: Tensor, kind: type[Exception], message: str) -> None:
        if self.deferred:
            self._pending[kind, message] = self._pending.get((kind, message), holds) & holds
        elif not holds:
            raise kind(message)

    def check(self) -> None:
        pending = self._pending
        self._pending = {}
        for (kind, message), holds in pending.items():
            if not holds:
                raise kind(message)


class RowLogger(Logger):
    """Hands each row to `log`, whatever the process's rank.

    Lightning's own loggers are silent where SLURM_PROCID is above 0, also in a lone job.
    """

    def __init__(self, log: Callable[[Mapping[str, Any]], None]) -> None:
        super().__init__()
        self._log = log

    @property
    def name(self) -> str:
        return "vfl-repro"

    @property
    def version(self) -> int:
        return 0

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._log(metrics)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The tracker has the whole config already."""
