# Ours: the features by linear algebra, then the pixels by inverting the convolutions.
_target_: vfl_repro.leakage.solve.Solve
steps: 600  # per image, at most
