"""The training loop without Ray."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load

from ood_models.data.imageset import ImageSet
from ood_models.data.split import hold_out
from ood_models.detectors import make_detector
from ood_models.errors import UserError
from ood_models.features.extraction import extract
from ood_models.inference.runtime import Runtime
from ood_models.networks.network import Network
from ood_models.networks.resolve import random_network, untrained_network
from ood_models.settings.recipes import make_recipe
from ood_models.training import batches
from ood_models.training.batches import Batch, Order
from ood_models.training.job import Job
from ood_models.training.learner import Learner, rate
from ood_models.training.loop import train
from ood_models.training.validation import rungs
from samples import class_folders, read_class_folders


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return read_class_folders(class_folders(tmp_path_factory.mktemp("data"), train=28) / "train")


@pytest.fixture
def job(images, store):
    def make(spec, arch="vit-2-32", precision="float32", images=images, store=store, **more):
        network = random_network(untrained_network(arch), 0, store)
        recipe, runtime = make_recipe(spec, schedule="tiny"), Runtime("cpu", precision)
        return Job.of(recipe, network, *hold_out(images, 0, 0.95), store, runtime, **more)

    return make


def weights(job):
    train(job)
    return torch.cat(
        [w.flatten() for _, w in sorted(load(job.result.read("model.safetensors")).items())]
    )


def last(job):
    return job.result.read_json("history.json")["points"][-1]


@pytest.mark.parametrize(
    ("spec", "arch", "precision"),
    [
        ("finetune:epochs=6,augment=resized-crop,drop_path=0.1", "vit-2-32", "float32"),
        ("cross-entropy:epochs=6,optimizer=sgd,lr=0.05", "wrn-10-1", "float32"),
        ("mcf:epochs=6", "vit-2-32", "bfloat16"),
        ("mnc:epochs=6", "vit-2-32", "float32"),
        ("logit-norm:epochs=6", "vit-2-32", "float32"),
    ],
)
def test_each_objective_learns(job, spec, arch, precision):
    train(made := job(spec, arch, precision))
    assert last(made)["held_out_accuracy"] > 0.9
    network = Network.load(made.result)
    assert (network.classes, network.head().kind) == (
        ("blue", "green", "red"),
        made.recipe.options.head,
    )
    assert len(network.seen()) == 3 * 28 - 19


def test_masked_tokens_are_predicted_from_the_rest_of_the_image(job):
    train(tokens := job("tokenizer:epochs=15,augment=none"))
    assert (
        last(tokens)["held_out_error"]
        < tokens.result.read_json("history.json")["points"][0]["error"] / 5
    )
    train(masked := job("pretrain:epochs=15,augment=none", tokenizer=tokens.result))
    assert last(masked)["held_out_accuracy"] > last(masked)["held_out_commonest_token"] + 0.2
    assert Network.load(masked.result).head() is None


@pytest.mark.parametrize(
    ("spec", "arch"),
    [
        ("mnc:epochs=3,optimizer=sgd,dropout=0.3", "wrn-10-1"),
        ("finetune:epochs=3,drop_path=0.3", "vit-2-32"),
        ("adgan:epochs=3,optimizer=adam,momentum=0,decay=none", "encoder-2-1"),
        ("ssd-plus:epochs=3,optimizer=lars,lr=1,augment=simclr", "encoder-2-8"),
    ],
)
def test_a_run_that_continues_is_the_run_that_never_stopped(job, spec, arch, tmp_path, monkeypatch):
    whole = weights(job(spec, arch, store=str(tmp_path / "other")))
    stopped, update = replace(job(spec, arch), save_every=0), Learner.update

    def dies(self, batch, whole, step, steps):
        if step == 7:
            raise KeyboardInterrupt
        return update(self, batch, whole, step, steps)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "update", dies)
        train(stopped)
    assert torch.equal(weights(stopped), whole)
    assert stopped.result.read_json("history.json")["continued_from"] == 7
    assert not stopped.work.children()


def test_a_network_with_parts_trains_on_and_a_detector_names_the_part_that_it_lacks(job, store):
    train(first := job("rot", "encoder-2-8"))
    second = replace(job("geom"), network=Network.load(first.result))
    train(second)
    network, images = Network.load(second.result), ImageSet.load(second.held_out)
    assert network.model_args["parts"] == {"geom": ["view-head", 8, 72]}
    with pytest.raises(UserError, match="the recipe rot has trained"):
        extract([images], network, second.runtime, store, readouts=[make_detector("rot").readout])


def test_accumulating_recomputing_and_streaming_change_nothing(job, monkeypatch):
    plain = "finetune:augment=none,optimizer=sgd,lr=0.05"
    expected = weights(job(plain))
    monkeypatch.setattr(batches, "RESIDENT_BYTES", 0)
    found = weights(job(f"{plain},accumulate=3,recompute=true"))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_any_change_gives_a_new_result(job, images):
    jobs = [job("finetune"), job("finetune:lr=0.1"), job("finetune", seed=1)]
    jobs += [job("finetune", "vit-1-32"), job("finetune", images=images.first_per_class(27))]
    assert len({each.result for each in jobs}) == len(jobs)


def test_a_replica_has_a_seed_that_no_nearby_run_has(job):
    jobs = [job(f"cross-entropy:replica={n}", seed=seed) for n in (0, 1) for seed in (0, 1)]
    assert len({each.seed for each in jobs}) == 4
    assert jobs[2].train == jobs[0].train
    assert not torch.equal(weights(jobs[2]), weights(jobs[0]))


def dml_learner(job, precision):
    made = replace(job("cross-entropy", "wrn-10-1"), runtime=Runtime("cpu", precision))
    made = replace(made, recipe=make_recipe("cross-entropy:augment=none", schedule="dml-cifar"))
    pixels = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    return Learner(made, made.objective(("a", "b"))), Batch(pixels, torch.arange(2), torch.ones(2))


def test_dmls_sgd_has_plain_momentum_and_its_head_no_bias(job):
    learner, batch = dml_learner(job, "float32")
    head, gradients, velocity = learner.objective.head, [], 0
    head.weight.register_hook(lambda gradient: gradients.append(gradient.clone()))
    expected = head.weight.detach().clone()
    for step, lr in enumerate([0.1, 0.05]):
        learner.update(batch, 2, step, 2)
        velocity = 0.9 * velocity + gradients[step] + 5e-4 * expected
        expected -= lr * velocity
    torch.testing.assert_close(head.weight.detach(), expected)
    assert not head.bias.any()


def test_a_first_step_that_overflows_leaves_no_momentum(job):
    learner, batch = dml_learner(job, "float16")
    learner.scaler = torch.amp.GradScaler("cpu", init_scale=1e30)
    learner.update(batch, 2, 0, 2)
    states = learner.optimizers[0].state.values()
    assert {bool(each["momentum_buffer"].any()) for each in states} == {False}


def test_a_search_judges_no_trial_before_center_loss_acts():
    assert rungs(make_recipe("mcf", schedule="dml-cifar")) == [50, 100, 200]
    assert rungs(make_recipe("mnc", schedule="dml-cifar")) == [100, 200]
    assert rungs(make_recipe("mnc", schedule="dml-imagenet")) == [90]


def test_a_diverging_loss_stops_the_run(job):
    with pytest.raises(UserError, match=r"stopped being finite .* Lower --lr"):
        train(made := job("finetune:optimizer=sgd,lr=1e30"))
    assert not made.result.exists()


def test_an_unreadable_image_is_named_and_a_one_way_head_refused(job, tmp_path):
    folder = class_folders(tmp_path / "data") / "train"
    (folder / "red/0000.png").write_bytes(b"")
    train(made := job("finetune", images=read_class_folders(folder)))
    assert made.result.read_json("history.json")["unreadable"] == {
        "train/red/0000.png": "empty file"
    }
    with pytest.raises(UserError, match="one-way head"):
        job(
            "finetune",
            images=read_class_folders(class_folders(tmp_path / "one", "a", 40) / "train"),
        )


def test_rates_decay_by_layer_and_over_time(job):
    made = job("finetune:layer_decay=0.5,head_lr_scale=7")
    objective = made.objective(("a", "b"))
    groups = Learner(made, objective).optimizers[0].param_groups
    scale = {id(each): group["lr_scale"] for group in groups for each in group["params"]}
    vit = objective.backbone
    layers = vit.patch_embed.proj, vit.blocks[0].attn.qkv, vit.blocks[1].attn.qkv, objective.head
    found = [scale[id(layer.weight)] for layer in layers]
    assert (found[1] / found[0], found[2] / found[1], found[3]) == (2, 2, 7)
    assert [rate(step, 12, 1 / 3) for step in (0, 3, 4, 8)] == pytest.approx([0.25, 1, 1, 0.5])


@given(st.integers(1, 40), st.integers(1, 12))
def test_an_epoch_sees_no_image_twice(images, batch):
    order = Order(images, batch, seed=0)
    rows = np.concatenate(list(order.rows(0, order.steps_per_epoch)))
    assert len(set(rows)) == len(rows) > images - order.batch


def test_each_epoch_has_a_new_order():
    first, second = Order(11, 11, seed=0).rows(0, 2)
    assert sorted(first) == sorted(second) == list(range(11))
    assert list(first) != list(second)


def test_held_out_images_are_stratified_distinct_and_unseen(images):
    doubled = images.take(np.repeat(np.arange(len(images)), 2))
    kept, held_out = hold_out(doubled, 0, 0.95)
    assert not set(kept.digests) & set(held_out.digests)
    assert sorted(held_out.counts().values()) == [6, 6, 7]
    for_another_seed = hold_out(images, 5, 0.95, set(kept.digests))[1]
    assert set(for_another_seed.digests) == set(held_out.digests)
    with pytest.raises(UserError, match=r"19 images .* and 8 more.* 0 of them new"):
        hold_out(images, 0, 0.95, set(images.digests))
