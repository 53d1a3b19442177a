_target_: vfl_repro.evasion.SignHunter
