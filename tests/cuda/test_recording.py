"""A training on a card is recorded, and its recording attacked there."""

from tests.inference.recorded.loops import Loop
from vfl_repro import audit_inference
from vfl_repro.inference import Direction


def test_a_training_on_a_card(card, tmp_path):
    path = tmp_path / "training.safetensors"
    with card():
        loop = Loop(device="cuda").train(path)
        record = audit_inference(
            *loop.model_and_data,
            party="shop",
            attacks={"direction": Direction()},
            messages=path,
            device="cuda",
        )
    assert record.device.startswith("cuda")
    assert record.metrics["leak_auc"] > 0.99
