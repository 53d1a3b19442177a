"""What the bounds cost and what they leave undecided, for every arm of the small model."""

from benchmarks.common import SMALL, Row, timed, victim
from vfl_repro.evasion import Nes, Server, Threat
from vfl_repro.evasion.certifier import Certifier
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.settings import RoundSettings
from vfl_repro.evasion.worst_case import Standing

BETAS = (0.05, 0.15)
POOL = 1000


def run() -> list[Row]:
    return [_measure(beta) for beta in BETAS]


def _measure(beta: float) -> Row:
    threat = Threat(corrupt=2, beta=beta)
    settings = RoundSettings(pool=POOL, store=False)
    attacker = Attacker(victim(SMALL), Server(), Nes(), threat, settings)
    right = attacker.attackable
    standing, crown_seconds = timed(lambda: Standing(attacker, threat, right, Certifier(attacker)))
    by_crown = standing.certified.mean()
    _, attack_seconds = timed(lambda: standing.attack("white_box", witnessed=False))
    _, tightening_seconds = timed(lambda: standing.prove(branch=True))
    robust = (right & ~standing.fallen).mean()
    certified = standing.certified.mean()
    shares = {"accuracy": right.mean(), "robust": robust, "certified": certified}
    shares |= {"undecided": robust - certified, "certified_by_crown": by_crown}
    seconds = {
        "crown_s": crown_seconds,
        "attack_s": attack_seconds,
        "alpha_and_branching_s": tightening_seconds,
    }
    return (
        {"beta": beta, "samples": len(right), "arms": attacker.arms.count}
        | {name: round(float(share), 3) for name, share in shares.items()}
        | {name: round(time, 1) for name, time in seconds.items()}
    )
