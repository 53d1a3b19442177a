# Inference, audit: for labels, Gaussian noise on the gradients that go down.
_target_: vfl_repro.inference.IsotropicNoise
ratio: 2.0  # the noise's norm over that of the batch's largest gradient
