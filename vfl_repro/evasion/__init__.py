"""Evasion: attacks on embeddings, defences, and the rounds in which a bandit directs them.

Names load on first use, so that checking a threat model does not import torch.
"""

from typing import TYPE_CHECKING

from vfl_repro.support.lazy import lazy_exports

if TYPE_CHECKING:
    from vfl_repro.evasion.attacks.base import Attack as Attack
    from vfl_repro.evasion.oracle import Oracle as Oracle
    from vfl_repro.evasion.server import Server as Server
    from vfl_repro.evasion.threat import Threat as Threat

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "attacks.base": ["Attack"],
        "attacks.corner": ["Corner"],
        "attacks.label_search": ["LabelSearch"],
        "attacks.nes": ["Nes"],
        "attacks.sign_hunter": ["SignHunter"],
        "attacks.square": ["Square"],
        "attacks.white_box": ["WhiteBox"],
        "defenses.dropping": ["Dropping"],
        "defenses.leaves": ["RobustLeaves"],
        "defenses.manifold": ["ManifoldProjection"],
        "defenses.replies": [
            "InferenceDropout",
            "LabelOnly",
            "RepeatGuard",
            "ReplyNoise",
            "Smoothing",
        ],
        "defenses.training": [
            "AdversarialTraining",
            "BoundedVote",
            "CertifiedTraining",
            "Clipping",
        ],
        "oracle": ["Oracle"],
        "server": ["Server"],
        "threat": ["Threat"],
    },
)
