# Evasion: a query near an earlier one for the same sample gets the earlier reply.
defaults:
  - refuse_repeats
  - _self_

refuse: false  # false repeats the earlier reply, and true refuses
