# Corner search with a prior learned from counted queries.
_target_: vfl_repro.evasion.Corner
blocks: 48  # a query at first flips this fraction, 1/blocks, of the columns
optimism: 2.0  # the weight of uncertainty in choosing them
restart: null  # queries between restarts; null is two for each column, and at least 150
