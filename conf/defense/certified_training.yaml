# Evasion, audit: trains on a bound of the worst case, so that certificates succeed.
_target_: vfl_repro.evasion.CertifiedTraining
crown: 1.0  # the share of CROWN in the bound once the threat is full; the rest is intervals
reach: null  # the threat to train for; null is threat.reach
beta: null  # its bound; null is threat.beta
corrupt: null  # its clients; null is threat.corrupt
clean: 0.5  # the share of the plain loss
ramp: 0.4  # the share of training over which the threat grows
length: 1.0  # times the model's epochs, unless model.epochs is set
batch_size: 256  # of training
learning_rate: 0.005  # at the start; it falls to 0
