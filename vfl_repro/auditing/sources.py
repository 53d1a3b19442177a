"""On which training an audit measures the leaks at the cut: the user's own, or one here."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from vfl_repro.data.recording import Recording, read_recording
from vfl_repro.federation.check import Finding
from vfl_repro.federation.subject import Subject
from vfl_repro.inference.recorded.belonging import belonging_of
from vfl_repro.inference.study import AT_THE_CUT, RECORDED, RETRAINED
from vfl_repro.records.declaration import Check

UNDER_A_DEFENSE = (
    "The recording is of a training without this audit's defence, so the leaks of labels and "
    "features are measured on a retraining here. That has none of your own noise or clipping."
)


class Sources:
    """`messages` is the setting. A file of other data is refused before any work is done."""

    def __init__(
        self, messages: str | int | Path | None, subject: Subject, is_defended: bool
    ) -> None:
        self._has_trees = subject.has_trees
        self._recording = None
        self.notes: list[str] = []
        if messages is None:
            return
        recording = read_recording(str(messages))
        if is_defended:
            self.notes.append(UNDER_A_DEFENSE)
        else:
            belonging_of(recording, subject)
            self._recording = recording

    def recording_for(self, check: Check) -> Recording | None:
        return self._recording if check.name in AT_THE_CUT else None

    def of(self, findings: Mapping[str, Sequence[Finding]]) -> dict[str, str]:
        """For each check at the cut that has `findings`. That of trees uses no training."""
        source = RETRAINED if self._recording is None else RECORDED
        return {name: source for name in AT_THE_CUT if findings.get(name) and not self._has_trees}
