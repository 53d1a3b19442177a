"""Tiny runs of every study, Python call and kind of defence."""

import numpy as np
import pandas as pd
import torch
from torch import nn

import vfl_repro
from vfl_repro import evasion, inference
from vfl_repro.leakage.defenses import Pruning
from vfl_repro.leakage.solve import Solve

DIGITS = "dataset.samples=400 model.epochs=2"
EVASION = f"{DIGITS} rounds=6 pool=16 threat.queries=44"
TABLE = "dataset=table dataset.path=table.csv dataset.label=y dataset.clients=2"
INFERENCE = f"study=inference {TABLE} model.epochs=2"
FEATURES = f"{INFERENCE} secret=features scored_rows=20 feature_attack=[decoder]"
TILES = "study=leakage images=8 batch_size=4"
SHARES = f"study=leakage {TABLE} model=small images=8 batch_size=4 inversion.steps=5 peer=false"
AUDIT = f"study=audit {TABLE} model.epochs=3 threat.trusted=[1] pool=10 threat.queries=8 betas=[]"

COMMANDS = {
    "simulation": "study=simulation arms=10 rounds=60",
    "simulation_linear": "study=simulation bandit=linear_ts clients=6 corrupt=2 rounds=40",
    "evasion": EVASION,
    "evasion_authors": f"{EVASION} protocol=authors threat.goal=targeted threat.queries=200",
    "evasion_certified": f"{EVASION} attack=square threat.corrupt=1 threat.beta=0.05 certify=true"
    " bracket=2",
    "evasion_features": f"{TABLE} model.epochs=2 rounds=3 pool=8 threat.queries=20 attack=corner"
    " threat.reach=features threat.corrupt=1 cross_check=[square]",
    "evasion_smoothing": f"{EVASION} defense=smoothing defense.votes=3 bandit=ts",
    "evasion_label_only": f"{EVASION} defense=label_only attack=label_search",
    "evasion_vote": f"{EVASION} defense=bounded_vote threat.reach=any threat.corrupt=1"
    " certify=true bracket=0",
    "evasion_adversarial": f"{EVASION} defense=adversarial_training attack=sign_hunter",
    "inference_labels": INFERENCE,
    "inference_marvell": f"{INFERENCE} defense=marvell label_attack=[norm,direction]",
    "inference_label_dp": f"{INFERENCE} defense=label_dp model=summed label_attack=[sign]",
    "inference_pruning": f"{INFERENCE} defense=pruning label_attack=[norm,clusters]",
    "inference_features": f"{FEATURES} defense=embedding_noise",
    "inference_quantization": f"{FEATURES} defense=quantization",
    "leakage_solve": f"{TILES} federation=horizontal rounds=8",
    "leakage_cafe": f"{TILES} inversion=cafe rounds=6 defense=clipped_noise trained_rounds=2"
    " accuracy_rounds=2",
    "leakage_dlg": f"{TILES} inversion=dlg inversion.steps=3 model=lenet federation=horizontal"
    " defense=sample_clipping",
    "leakage_table": f"{SHARES} accuracy_rounds=2",
    "leakage_table_private": f"{SHARES} defense=sample_clipping batch_statistics=false",
    "leakage_tableak": f"{SHARES} inversion=tableak defense=hidden_indices",
    "audit_evasion": f"{AUDIT} checks=[evasion] threat.beta=0.001",
    "audit_labels": f"{AUDIT} checks=[labels]",
    "audit_hardened": f"{AUDIT} checks=[evasion,labels] defense=certified_training examples=0",
    "audit_weights": f"{AUDIT} checks=[gradients] defense=clipped_noise",
}


def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(400, 4)).round(3), columns=list("abcd"))
    frame["town"] = rng.choice(["north", "south", "west"], len(frame))
    return frame.assign(y=np.where(frame["a"] + frame["d"] > 0.4, "late", "paid"))


def own():
    """A user's bottoms, top, features and labels."""
    torch.manual_seed(0)
    bottoms = {name: nn.Sequential(nn.Linear(3, 12), nn.ReLU()) for name in ("bank", "shop")}
    top = nn.Linear(24, 2)
    features = {name: torch.randn(300, 3) for name in bottoms}
    scores = top(torch.cat([bottoms[name](features[name]) for name in bottoms], 1)).detach()
    lead = scores[:, 1] - scores[:, 0]
    top.bias.data[1] -= lead.quantile(0.5)
    return bottoms, top, features, (lead > lead.quantile(0.5)).long()


def split_call(call, **options):
    bottoms, top, features, labels = own()
    return call(
        bottoms,
        top,
        {name: share[:40] for name, share in features.items()},
        labels[:40],
        training_features={name: share[40:] for name, share in features.items()},
        training_labels=labels[40:],
        **options,
    )


def audit(**options):
    threat = vfl_repro.Threat(corrupt=1, queries=44, reach="any", clip=True)
    return split_call(vfl_repro.audit, threat=threat, rounds=4, certify=True, bracket=0, **options)


def audit_federation(checks):
    threat = {"trusted": ["bank"], "queries": 8}
    return split_call(
        vfl_repro.audit_federation, threat=threat, checks=checks, betas=[], pool=10, fixes=False
    )


CALLS = {
    "call_audit": audit,
    "call_audit_hardened": lambda: audit(defense=evasion.CertifiedTraining(length=0.1)),
    "call_inference": lambda: vfl_repro.audit_inference(
        *own(), party="shop", defense=inference.MaxNorm(), epochs=2
    ),
    "call_leakage": lambda: vfl_repro.audit_leakage(
        *own(), images=8, batch_size=4, inversion=Solve(steps=5), defense=Pruning(0.5)
    ),
    "call_federation": lambda: audit_federation(["evasion", "labels"]),
    "call_federation_secrets": lambda: audit_federation(["features", "gradients"]),
}
