"""Errors that are not our bugs, each as one message with its fix."""

import errno
import re

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from vfl_repro.errors import UserError, did_you_mean

NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# torch raises a RuntimeError for memory, on a CPU and on a GPU.
NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|bad_alloc")
UNKNOWN_KEY = re.compile(r"Could not override '([^']+)'")


class JobFailedError(Exception):
    """A job of a sweep failed and has already said why."""


class NoObjectiveError(Exception):
    """A job of a sweep finished without a value for its objective, and has already said why."""


class UnmetError(Exception):
    """A job of a sweep missed a requirement and has already said which."""


def explain(error: BaseException) -> str | None:
    """The message for `error`, or None for an error that deserves its traceback."""
    if _is_lack_of_memory(error):
        return (
            "The memory ran out. Lower chunk or model.batch_size (in leakage: images or "
            "batch_size), take fewer dataset.samples, or run fewer jobs at once."
        )
    # Hydra's error for a missing option is an OSError too, so it comes first.
    if isinstance(error, HydraException | OmegaConfBaseException):
        return _explain_config_error(error)
    if isinstance(error, OSError):
        return _explain_file_error(error)
    if isinstance(error, UserError):
        return str(error).strip()
    return None


def _is_lack_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return bool(NO_MEMORY.search(str(error)))
    return isinstance(error, MemoryError)


def _explain_file_error(error: OSError) -> str:
    if error.errno in NO_SPACE:
        return (
            f"There is no room to write the run's files ({error.strerror}). Free some space, or "
            "choose another disk with hydra.run.dir or hydra.sweep.dir, and run it again."
        )
    if error.filename:
        return f"{error.strerror}: {error.filename}. Check the path and its permissions."
    return str(error).strip()


def _explain_config_error(error: Exception) -> str:
    text = str(error).strip()
    if getattr(error, "missing_cfg_file", None) == "hydra/sweeper/optuna":
        return "Optuna's sweeper is not installed. Run: pip install hydra-optuna-sweeper"
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        options = [option for option in error.options if option]
        hint = did_you_mean(name, options)
        return f"{group}={name} is not known. Use one of: {', '.join(options)}.{hint}"
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read the argument {error.override!r}. Write KEY=VALUE, and put a value with "
            "commas, brackets or other symbols in inner quotes: \"KEY='VALUE'\"."
        )
    if unknown := UNKNOWN_KEY.match(text):  # Hydra would advise +KEY, which nothing may read
        return f"{unknown[1]} is not a setting of this study. Its --help lists the settings."
    return text.partition("\n\nConfig search path")[0]
