# Evasion, audit: trains on the worst perturbation that a few gradient steps find.
_target_: vfl_repro.evasion.AdversarialTraining
steps: 3  # of the search for that perturbation
reach: null  # the threat to train for; null is threat.reach
beta: null  # its bound; null is threat.beta
corrupt: null  # its clients; null is threat.corrupt
clean: 0.5  # the share of the plain loss
ramp: 0.2  # the share of training over which the threat grows
length: 1.0  # times the model's epochs, unless model.epochs is set
batch_size: 256  # of training
learning_rate: 0.005  # at the start; it falls to 0
