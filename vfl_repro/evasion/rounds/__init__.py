"""The rounds of an evasion run: a bandit directs an attack, and the outcomes are counted."""
