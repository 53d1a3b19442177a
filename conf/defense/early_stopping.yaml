# Inference, audit: for membership, keeps the epoch that is best on validation rows.
_target_: vfl_repro.inference.EarlyStopping
