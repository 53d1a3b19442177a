# Evasion, audit: for trees, fits the leaves again so that corrupted clients' splits move the score little.
_target_: vfl_repro.evasion.RobustLeaves
clean: 0.8  # the share of the loss that keeps the scores as they were; the rest is the worst case's
steps: 150  # of Adam
learning_rate: 0.01  # at the start, for 100 trees; it falls to 0
reach: null  # the threat to fit for; null is threat.reach, and features is fitted as any
beta: null  # the bound to fit for; null is threat.beta
corrupt: null  # the clients to withstand; null is threat.corrupt
