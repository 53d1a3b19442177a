"""The recorder hears what crosses the cut, on the right side, and changes nothing."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from tests.inference.recorded.loops import Loop, noisy
from vfl_repro import Recorder, UserError
from vfl_repro.data.recording import read_recording

ROWS = torch.arange(40)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "training.safetensors"


class NoisyWayBack(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient + 1


def test_the_training_is_the_same_bit_for_bit(path):
    plain = Loop().train(protect=noisy)
    random_state = torch.get_rng_state()
    recorded = Loop().train(path, noisy)
    assert all(map(torch.equal, plain.weights, recorded.weights))
    assert torch.get_rng_state().equal(random_state)
    assert not nn.modules.module._global_forward_hooks


def test_the_modules_can_be_copied_and_saved_while_it_listens(path):
    loop = Loop()
    before = pickle.dumps(loop.top[0]), len(pickle.dumps(loop.bottoms))
    with loop.recorder(path) as recorder:
        assert (pickle.dumps(loop.top[0]), len(pickle.dumps(loop.bottoms))) == before
        loop.step(ROWS, recorder)
        copy.deepcopy(loop.bottoms)["shop"](torch.zeros(2, 4)).sum().backward()
    assert read_recording(path).complete


@pytest.mark.parametrize("style", ["hook before", "hook after", "detached"])
def test_both_messages_are_those_after_the_noise(path, style):
    loop = Loop()
    wire = {"embeddings": [], "gradients": []}

    def add_noise(gradient):
        wire["gradients"].append(gradient + torch.randn_like(gradient))
        return wire["gradients"][-1]

    batches = loop.batches()  # shuffled, and the last of each epoch is short
    with loop.recorder(path) as recorder:
        for rows in batches:
            sent = loop.embed(rows)
            sent["shop"] = shop = sent["shop"].clamp(-0.5, 0.5) + torch.randn(len(rows), 6)
            wire["embeddings"].append(shop.detach())
            if style == "hook before":
                shop.register_hook(add_noise)
            recorder.record(rows, loop.y[rows], sent)
            if style == "hook after":
                shop.register_hook(add_noise)
            if style == "detached":
                sent["shop"] = shop.detach().requires_grad_()
            loop.loss(sent, rows).backward()
            if style == "detached":
                shop.backward(add_noise(sent["shop"].grad))
    recording = read_recording(path)
    log = recording.parties["shop"]
    order = torch.cat(batches)
    assert np.array_equal(log.embeddings, torch.cat(wire["embeddings"]))
    assert np.array_equal(log.gradients, torch.cat(wire["gradients"]))
    assert np.array_equal(log.features[recording.rows], loop.x["shop"][order])
    assert np.array_equal(recording.labels, loop.y[order])
    assert np.bincount(recording.rounds).tolist() == list(map(len, batches))
    assert recording.complete


def before_the_noise(loop, sent):
    return sent, sent | {"shop": sent["shop"] + 0.01}


def noised_in_place_later(loop, sent):
    return sent, None


def the_servers_copy(loop, sent):
    copies = {name: tensor.detach().requires_grad_() for name, tensor in sent.items()}
    return copies, copies


def swapped(loop, sent):
    return {"bank": sent["shop"], "shop": sent["bank"]}, sent


def noise_in_a_function(loop, sent):
    sent = sent | {"shop": NoisyWayBack.apply(sent["shop"])}
    return sent, sent


def noise_in_an_earlier_hook(loop, sent):
    sent["shop"].register_hook(lambda gradient: gradient + 1)
    sent = sent | {"shop": 2 * sent["shop"]}
    return sent, sent


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (before_the_noise, "after any clipping or noise"),
        (noised_in_place_later, "after any clipping or noise"),
        (the_servers_copy, "detached copy"),
        (swapped, "another party's"),
        (noise_in_a_function, "gradients_at"),
        (noise_in_an_earlier_hook, "gradients_at"),
    ],
)
def test_the_wrong_side_is_refused_and_leaves_no_file(path, mistake, message):
    loop = Loop().train(path)

    def train():
        with loop.recorder(path) as recorder:
            recorded, taken = mistake(loop, loop.embed(ROWS))
            recorder.record(ROWS, loop.y[ROWS], recorded)
            if taken is None:
                recorded["shop"] += 0.01
            loop.loss(taken or recorded, ROWS).backward()

    with pytest.raises(UserError, match=message):
        train()
    assert not path.exists()


def test_gradients_at_says_where_a_gradient_arrives_or_that_none_does(path):
    loop = Loop()
    with loop.recorder(path) as recorder:
        outputs = loop.embed(ROWS)
        outputs["shop"].retain_grad()
        sent = {"bank": outputs["bank"].detach(), "shop": NoisyWayBack.apply(outputs["shop"])}
        recorder.record(ROWS, loop.y[ROWS], sent, gradients_at=outputs | {"bank": None})
        loop.loss(sent, ROWS).backward()
    parties = read_recording(path).parties
    assert np.array_equal(parties["shop"].gradients, outputs["shop"].grad)
    assert parties["bank"].gradients is None


def test_a_bottom_that_learns_is_never_taken_to_get_no_gradients(path):
    loop = Loop()
    recorder = loop.recorder(path)
    with torch.no_grad():
        sent = loop.embed(ROWS)
    with pytest.raises(UserError, match="No gradient leads"):
        recorder.record(ROWS, loop.y[ROWS], sent)


def test_places_in_the_batch_are_no_rows(path):
    loop = Loop()

    def train():
        with loop.recorder(path) as recorder:
            for rows in loop.batches():
                sent = loop.embed(rows)
                recorder.record(range(len(rows)), loop.y[rows], sent)
                loop.loss(sent, rows).backward()

    with pytest.raises(UserError, match="other features than before"):
        train()


def test_evaluation_passes_are_left_out_and_late_gradients_kept(path):
    loop = Loop()
    with loop.recorder(path) as recorder:
        losses = []
        for rows in (ROWS, ROWS + 40, ROWS + 80):  # the last is evaluated without no_grad
            sent = loop.embed(rows)
            losses.append(loop.loss(sent, rows))
            recorder.record([f"id{row}" for row in rows], loop.y[rows, None].float(), sent)
        with torch.no_grad():
            recorder.record(ROWS + 120, loop.y[ROWS + 120], loop.embed(ROWS + 120))
        (losses[0] + losses[1]).backward()
    recording = read_recording(path)
    assert np.array_equal(recording.parties["shop"].features, loop.x["shop"][:80])
    assert recording.complete


@pytest.mark.parametrize("join", [torch.sum, torch.mean])
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_half_precision_and_a_top_that_takes_the_sum(path, precision, join):
    loop = Loop()
    bottoms = [nn.Linear(3, 4), nn.Linear(4, 4)]
    top = nn.Linear(4, 2)
    with Recorder(path, bottoms, top) as recorder, torch.autocast("cpu", precision):
        sent = [bottom(x[ROWS]) for bottom, x in zip(bottoms, loop.x.values(), strict=True)]
        sent[1].retain_grad()
        recorder.record(ROWS, nn.functional.one_hot(loop.y[ROWS]), sent)
        nn.functional.cross_entropy(top(join(torch.stack(sent), 0)), loop.y[ROWS]).backward()
    log = read_recording(path).parties["client 2"]
    assert sent[1].dtype == precision
    assert np.array_equal(log.embeddings, sent[1].detach().float())
    assert np.array_equal(log.gradients, sent[1].grad.float())


def test_a_crash_a_kill_or_a_skipped_round_leaves_a_partial_file(path):
    loop = Loop().train(path)
    recorder = loop.recorder(path)
    assert not path.exists()  # the earlier training's
    for _ in range(66):
        loop.step(ROWS, recorder)
    assert not read_recording(path).complete  # as a kill would leave it
    recorder.__exit__(KeyboardInterrupt)
    crashed = read_recording(path)
    assert (crashed.rounds.max() + 1, crashed.complete) == (66, False)
    with loop.recorder(path) as recorder:
        loop.step(ROWS, recorder)
        loop.step(ROWS)
    assert not read_recording(path).complete


def test_at_the_size_limit_the_recording_ends_and_the_training_goes_on(path, monkeypatch, caplog):
    monkeypatch.setattr("vfl_repro.data.recording.MAX_BYTES", 50_000)
    plain = Loop().train()
    recorded = Loop().train(path)
    assert all(map(torch.equal, plain.weights, recorded.weights))
    assert not read_recording(path).complete
    assert "reached its limit" in caplog.text


def test_it_replaces_no_other_file(path):
    path.write_text("weights")
    with pytest.raises(UserError, match="did not write"):
        Loop().recorder(path)
    assert path.read_text() == "weights"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_mixed_precision_on_a_gpu(path):
    def train(recorder_of):
        loop = Loop(device="cuda")
        recorder = recorder_of(loop)
        scaler = torch.amp.GradScaler(init_scale=2.0**24)  # which overflows at first
        for rows in loop.batches(epochs=4):
            with torch.autocast("cuda", torch.float16):
                sent = loop.embed(rows)
                sent["shop"] = noisy(sent["shop"])
                if recorder:
                    recorder.record(rows.cuda(), loop.y[rows].cuda(), sent)
                loss = loop.loss(sent, rows)
            loop.optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(loop.optimizer)
            scaler.update()
        if recorder:
            recorder.close()
        return loop.weights

    assert all(map(torch.equal, train(lambda _: None), train(lambda loop: loop.recorder(path))))
    gradients = read_recording(path).parties["shop"].gradients
    assert len(gradients) == 4 * 300
    assert 0 < np.isfinite(gradients).all(1).mean() < 1
