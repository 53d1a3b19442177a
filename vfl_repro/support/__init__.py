"""Caches, fingerprints, atomic files, progress and the runtime. Nothing about federations."""
