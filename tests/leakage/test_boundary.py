"""An inversion holds only what the server sees."""

import gc
import types
from pathlib import Path

import pytest
import torch

from vfl_repro.leakage.defenses import ClippedNoise
from vfl_repro.leakage.inversion import Inversion, Recovery
from vfl_repro.leakage.layouts import Horizontal
from vfl_repro.leakage.network import first_linears
from vfl_repro.leakage.scores import psnr
from vfl_repro.leakage.solve import Solve
from vfl_repro.leakage.trial import Trial
from vfl_repro.leakage.workers import Workers
from vfl_repro.studies.configs import CONF, compose
from vfl_repro.studies.job import instantiate

CONFIGS = {
    path.stem: compose(["study=leakage", f"inversion={path.stem}"])[0]["inversion"]
    for path in Path(CONF, "inversion").iterdir()
}
EVERY_INVERSION = pytest.mark.parametrize("name", sorted(CONFIGS))


def quick(name):
    config = CONFIGS[name]
    return instantiate("inversion", config | ({"steps": 2} if "steps" in config else {}))


def reachable(*roots):
    """Every object behind the roots' attributes, containers, closures and gradients."""
    seen = {}
    stack = list(roots)
    while stack:
        item = stack.pop()
        if id(item) in seen or isinstance(item, type | types.ModuleType):
            continue
        seen[id(item)] = item
        if isinstance(item, types.FunctionType):
            stack += item.__closure__ or ()
        else:
            stack += gc.get_referents(item)
        if isinstance(item, torch.Tensor) and item.is_leaf:
            stack += [item.grad, item._base]
    return list(seen.values())


def leaks(side, *roots):
    """What of the workers, their images or their true H can be reached from the roots."""
    features = first_linears(side.model)[0].encoder(side.images / 255).detach()
    secrets = [*side.images.flatten(1), *(side.images / 255).flatten(1), *features]
    found = []
    for item in reachable(*roots):
        if isinstance(item, Workers | Trial):
            found.append(item)
        elif isinstance(item, torch.Tensor):
            # A graph would lead back to the activations that it saved.
            found += [item] if item.grad_fn is not None else []
            for secret in secrets:
                if item.dtype == secret.dtype and item.numel() % len(secret) == 0:
                    found += [row for row in item.reshape(-1, len(secret)) if row.equal(secret)]
    return found


@EVERY_INVERSION
def test_nothing_handed_to_an_inversion_leads_to_the_secrets(workers, name):
    side = workers(Horizontal(2), count=8, learning_rate=0.01)
    inversion = quick(name)
    handed = []
    observe = type(inversion).observe

    def spy(observation):
        handed.append(leaks(side, observation, inversion.model, inversion.setting))
        observe(inversion, observation)

    inversion.observe = spy
    Trial(side, inversion, 2).run()
    del inversion.observe
    assert handed == [[], []]
    assert leaks(side, inversion) == []


def test_the_search_finds_a_planted_leak(workers):
    side = workers(Horizontal(2))
    side.model.planted = {"h": first_linears(side.model)[0].encoder(side.images / 255).detach()}
    assert leaks(side, side.model)
    assert leaks(side, lambda: side)


@EVERY_INVERSION
def test_a_recovery_is_a_function_of_the_observations(workers, photos, name):
    """Workers that hold other images but replay the same rounds get the same answer."""
    side, other = (workers(Horizontal(2), images=photos(4, seed=n), batch_size=2) for n in (0, 1))
    recorded = [side.respond(number) for number in range(12)]
    answers = []
    for holder in (side, other):
        holder.respond = lambda number, watched: recorded[number]
        answers.append(Trial(holder, quick(name), 12).run().images)
    assert answers[0].equal(answers[1])


def test_gradients_of_other_images_recover_nothing(workers, photos):
    own = photos(8)
    unseen = photos(8, seed=1).roll(1, 0)
    recovered = Trial(workers(Horizontal(2), images=own), Solve(60), 20).run().images
    assert psnr(recovered, own / 255).mean() > 35
    assert psnr(recovered, unseen / 255).mean() < 15


class Cheat(Inversion):
    """Searches all that it is handed for the images, and returns them if they are there."""

    def default_rounds(self, setting):
        return 2

    def observe(self, observation):
        shape = (self.setting.images, *self.setting.shape)
        self.state.setdefault("images", torch.zeros(shape))
        for item in reachable(observation, self.model, self.setting):
            if isinstance(item, torch.Tensor) and item.shape == shape:
                self.state["images"] = item / item.max()

    def recovery(self):
        return Recovery(self.state["images"], ordered=True)


def test_a_cheating_inversion_finds_the_images_only_where_they_are_planted(workers, attack):
    side = workers(Horizontal(2), count=8, learning_rate=0.01)
    assert attack(side, Cheat()).metrics["psnr"] < 10
    side.model.careless = side.respond
    assert attack(side, Cheat()).metrics["psnr"] > 25


def test_an_inversion_s_seed_replays_neither_batches_nor_noise(workers):
    side = workers(Horizontal(1), defense=ClippedNoise(sigma=1))
    inversion = Cheat()
    Trial(side, inversion, 1).run()

    def replay(setting):
        return Workers(side.model, setting, side.images, side.labels, side.defense).respond(0)[0]

    true = side.respond(0)[0]
    own = replay(side.setting)
    handed = replay(inversion.setting)
    name = "top.net.weight"
    assert own.indices.equal(true.indices)
    assert own.gradients[name].equal(true.gradients[name])
    assert not handed.indices.equal(true.indices)
    assert (handed.gradients[name] - true.gradients[name]).std() > 1
