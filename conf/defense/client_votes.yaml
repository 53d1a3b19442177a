# Inference, audit: for features, each client sends only class probabilities, which the server averages.
_target_: vfl_repro.inference.ClientVotes
width: 64  # of a client's head
