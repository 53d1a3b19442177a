# Backdoor, audit: an embedding that most other clients fail to predict is replaced by their prediction.
_target_: vfl_repro.backdoor.Vflip
deviations: 2.0  # a prediction fails if its error is this many standard deviations above the mean
steps: 600  # training batches of the masked autoencoder
seed: 0  # of its weights, batches and masks
