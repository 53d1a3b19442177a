# Logs nothing. The run's record and report are still written.
_target_: vfl_repro.records.tracking.Tracker
