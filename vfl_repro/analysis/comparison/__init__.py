"""Runs of one study side by side: their groups, paired differences, and a pivot."""
