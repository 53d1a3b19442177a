# A reference outside the threat model: it reads the server's gradients.
_target_: vfl_repro.evasion.WhiteBox
steps: 30  # for each restart; a gradient counts as a query
restarts: null  # null restarts until the budget ends
