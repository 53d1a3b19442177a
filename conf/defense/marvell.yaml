# Inference, audit: for labels of two classes, noise that makes their gradients alike. Its authors filed a patent.
_target_: vfl_repro.inference.Marvell
strength: 4.0  # the noise's power over the squared gap between the classes' mean gradients
