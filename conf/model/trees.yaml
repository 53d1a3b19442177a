# Evasion, audit: boosted trees, trained here or read from the file of XGBoost or LightGBM.
_target_: vfl_repro.models.TreeModel
weights: null  # your model.json or model.txt, or the folder of an export; null trains one
trees: 100  # how many to train, for each class where there are more than two
depth: 5  # the most splits from a root to a leaf
learning_rate: 0.1  # the factor on each tree's leaves
seed: 0  # draws the columns that each split chooses from
