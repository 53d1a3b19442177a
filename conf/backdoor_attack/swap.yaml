# For hard rows of the target class, sends another row's values with the trigger.
_target_: vfl_repro.backdoor.Swap
listen: 2  # honest epochs, in which it finds the class from the gradients
central: 0.8  # the share of the known row's cluster that it trusts
size: 1.0  # of a trigger in the embedding, in standard deviations
columns: null  # that a trigger in the features sets; null is 2, or a tenth of the pixels
