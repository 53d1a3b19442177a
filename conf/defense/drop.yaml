# Audit, evasion, inference, backdoor: the model is trained without some parties.
_target_: vfl_repro.evasion.Dropping
parties: ???  # by name or by number from 1: [shop]
