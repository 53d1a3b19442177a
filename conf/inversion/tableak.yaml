# TabLeak, for tables (Vero et al. 2023).
_target_: vfl_repro.leakage.tableak.TabLeak
steps: 300  # of Adam, for each attempt
restarts: 8  # attempts on each batch, whose median is the answer
step_size: 0.2  # Adam's learning rate
signed: true  # Adam steps along the signs of the slopes
