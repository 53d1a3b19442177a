"""How a report arranges groups of runs: the panel of each, and its name there."""

from collections.abc import Mapping, Sequence

from vfl_repro.analysis import names
from vfl_repro.analysis.grouping import Group, labels
from vfl_repro.errors import UserError, did_you_mean

ATTACKERS = ("bandit", "attack", "inversion", "label_attack", "feature_attack", "trigger")
METHODS = (*ATTACKERS, "defense", "model")
WORDS = ("threat.goal",)  # keys whose values need no key before them
MAX_DEFAULT_PANELS = 12


class Layout:
    """Each group is a *series* in a *panel*.

    Args:
        groups: The groups of runs.
        panels: The keys whose values each get a panel. By default, where the runs differ in a
            method, those of their other differences.
        renamed: The user's names for options, keys, `key=value` and metrics.
        baseline: The keys that pick a baseline, which stays in one panel with its rivals.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        panels: Sequence[str] | None = None,
        renamed: Mapping[str, str] | None = None,
        baseline: Sequence[str] = (),
    ) -> None:
        self.groups = groups
        self.renamed = dict(renamed or {})
        self.keys = list(dict.fromkeys(key for group in groups for key in group.differing))
        self.panel_keys = list(self._conditions(baseline) if panels is None else panels)
        self.require_keys("panels", self.panel_keys)
        self.panels = self._split(self.panel_keys)
        self.series_keys = [
            key
            for key in self.keys
            if any(len({group.settings.get(key) for group in own}) > 1 for own in self.panels)
        ]
        self._require_known_labels()
        self._names = self._named(self.keys)
        self._series = self._named(self.series_keys)
        self._panels = self._named(self.panel_keys)

    def name(self, group: Group) -> str:
        """What tells it from all the other groups: "E-TS, β=0.1"."""
        return self._names[group.label] or ("Other runs" if self.keys else "All runs")

    def series(self, group: Group) -> str:
        """What tells it from the others in its panel."""
        return self._series[group.label] or ("Other runs" if self.series_keys else "All runs")

    def panel(self, group: Group) -> str:
        return self._panels[group.label] or ("Other runs" if self.panel_keys else "")

    def key(self, key: str) -> str:
        return self.renamed.get(key, names.SYMBOLS.get(key, key))

    def metric(self, metric: str) -> str:
        return self.renamed.get(metric, names.metric_name(metric))

    def part(self, group: Group, keys: Sequence[str]) -> str:
        """The name of its values of these keys."""
        return self._named(keys)[group.label]

    @property
    def compares_attackers(self) -> bool:
        """Whether a panel's series attack the same victim, so that more harm is the better."""
        has_victim = any(_group_of(key) == "model" for key in self.groups[0].settings)
        varied = {_group_of(key) for key in self.series_keys}
        return has_victim and bool(varied) and varied <= {*ATTACKERS, "threat"}

    def require_keys(self, setting: str, keys: Sequence[str]) -> None:
        for key in keys:
            if not any(key in group.settings for group in self.groups):
                raise UserError(
                    f"{setting} names {key}, which no run has.{did_you_mean(key, self.keys)} "
                    f"The runs differ in: {', '.join(self.keys) or 'nothing but seeds'}."
                )

    def _conditions(self, baseline: Sequence[str]) -> list[str]:
        """The keys in which the runs differ besides the method, unless they make too many."""
        varied = {_group_of(key) for key in self.keys}
        method = {_group_of(key) for key in baseline}
        method = method or varied & set(ATTACKERS) or varied & set(METHODS)
        if not method:
            return []
        keys = [key for key in self.keys if _group_of(key) not in method]
        count = len(self._split(keys))
        return keys if count <= MAX_DEFAULT_PANELS and count < len(self.groups) else []

    def _split(self, keys: Sequence[str]) -> list[list[Group]]:
        panels: dict[tuple[str | None, ...], list[Group]] = {}
        for group in self.groups:
            panels.setdefault(tuple(map(group.settings.get, keys)), []).append(group)
        return list(panels.values())

    def _named(self, keys: Sequence[str]) -> dict[str, str]:
        """By each group's label. Groups that differ in these keys never get one name."""
        settings = [group.settings for group in self.groups]
        keys = [key for key in keys if key in self.renamed or not self._is_implied(key, keys)]
        spelt = {key: labels(settings, [key]) for key in keys}
        plain = labels(settings, keys)
        found = [
            ", ".join(self._piece(group, spelt[key][at]) for key in keys if key in group.settings)
            for at, group in enumerate(self.groups)
        ]
        meanings: dict[str, str] = {}
        for name, label in zip(found, plain, strict=True):
            if meanings.setdefault(name, label) == label:
                continue
            if self.renamed:
                raise UserError(
                    f"With these labels, {meanings[name]} and {label} are both called {name!r}. "
                    "Give them different ones."
                )
            found = plain
            break
        return {group.label: name for group, name in zip(self.groups, found, strict=True)}

    def _is_implied(self, key: str, keys: Sequence[str]) -> bool:
        """Whether the option says it all: E-TS needs no "t0=40" if it was run with no other."""
        option = _group_of(key)
        if option == key or option not in keys:
            return False
        return len(self._split([option, key])) == len(self._split([option]))

    def _piece(self, group: Group, setting: str) -> str:
        """The name of one `key=value`."""
        key, _, value = setting.partition("=")
        whole = group.settings[key]
        for given in (f"{key}={whole}", setting, whole, value):
            if given in self.renamed:
                return self.renamed[given]
        if key in self.renamed:
            return f"{self.key(key)}={value}"
        run = group.runs[0]
        if key in run.choices or key in METHODS:
            return names.replaced(names.option_name(value), names.stand_in_names(run.notes))
        if key.endswith("._target_"):
            return whole.rpartition(".")[2]
        return value if key in WORDS else f"{self.key(key)}={value}"

    def _require_known_labels(self) -> None:
        known = {name for group in self.groups for run in group.runs for name in run.metrics}
        settings = [group.settings for group in self.groups]
        for key in (*self.keys, *self.panel_keys):
            whole = [f"{key}={own[key]}" for own in settings if key in own]
            for setting in (*whole, *labels(settings, [key])):
                known |= {key, setting, setting.partition("=")[2]}
        for given in self.renamed:
            if given not in known:
                raise UserError(
                    f"labels names {given}, which is no metric, and no key or value in which the "
                    f"runs differ.{did_you_mean(given, known)} "
                    f"The groups are: {'; '.join(group.label for group in self.groups)}."
                )


def _group_of(key: str) -> str:
    return key.partition(".")[0]
