_target_: vfl_repro.records.tracking.Tracker
