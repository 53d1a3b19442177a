# Evasion: trains on a bound of the worst case, so that certificates succeed.
_target_: vfl_repro.evasion.CertifiedTraining
crown: 1.0  # the share of CROWN in the bound once the threat is full; the rest is intervals
reach: null  # the threat to train for; these three follow the run's threat if null
beta: null
corrupt: null
clean: 0.5  # the share of the plain loss
ramp: 0.4  # the share of training over which the threat grows
length: 1.0  # times the model's epochs, unless model.epochs is set
batch_size: 256
learning_rate: 0.005  # at the start; it falls to 0
