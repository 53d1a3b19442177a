"""Each sample's worst case: broken by an attack, proved by a certificate, or undecided."""
