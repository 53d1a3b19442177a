# Matches one batch's gradient by squared distance (Zhu, Liu and Han 2019).
_target_: vfl_repro.leakage.single_batch.Dlg
steps: 1000  # evaluations by L-BFGS, per attempt
restarts: 2  # further attempts on a batch that stays unmatched
