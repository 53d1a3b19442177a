# Vero et al. 2023, for tables.
_target_: vfl_repro.leakage.tableak.TabLeak
steps: 300
restarts: 8  # attempts on each batch, whose median is the answer
step_size: 0.2
signed: true  # Adam steps along the signs of the slopes
