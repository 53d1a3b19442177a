# Vero et al. 2023, for tables.
_target_: vfl_repro.leakage.inversions.rows.tableak.TabLeak
steps: 400
restarts: 8  # attempts on each batch, whose median is the answer
step_size: 0.1
signed: true  # Adam steps along the signs of the slopes
