"""Each comparator's loss, and the readout of its saved network, against independent formulas."""

import colorsys
from copy import deepcopy
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions
from torch.nn.functional import cosine_similarity, cross_entropy

from ood_models.detectors import make_detector
from ood_models.features.views import in_views
from ood_models.inference.encoder import Encoder
from ood_models.inference.runtime import Runtime
from ood_models.networks.architectures import create
from ood_models.networks.network import Network
from ood_models.networks.resolve import untrained_network
from ood_models.settings.recipes import make_recipe
from ood_models.storage.artifact import Artifact
from ood_models.training.augment import simclr, turn_hue
from ood_models.training.learner import parameter_groups, rate
from ood_models.training.objectives.contrastive import contrastive_loss

LABELS = torch.tensor([0, 1, 0])
PIXELS = torch.randint(256, (3, 3, 32, 32), generator=torch.Generator().manual_seed(0)).float()
INPUTS = PIXELS / 127.5 - 1


def close(found, expected, tolerance=1e-4):
    expected = torch.stack(expected) if isinstance(expected, list) else expected
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def objective(spec):
    """In evaluation mode, on a small encoder whose features differ much between images."""
    torch.manual_seed(0)
    network, recipe = untrained_network("encoder-2-6"), make_recipe(spec)
    backbone = create(network.architecture, network.model_args).eval()
    backbone.code.weight.data *= 30
    return recipe.objective(replace(network, classes=("a", "b")), backbone, recipe.options).eval()


def loss(made, pixels=PIXELS):
    """The (3,) losses. The same random numbers are drawn again after it."""
    torch.manual_seed(1)
    found = made(pixels, LABELS, 0.0)["loss"]
    torch.manual_seed(1)
    return found


@pytest.fixture
def read(store):
    def run(made, detector, pixels=PIXELS):
        made.save(place := Artifact(store, "network"), (), {})
        readouts = [make_detector(detector).readout]
        encoder = Encoder(Network.load(place), Runtime("cpu", "float32"), readouts=readouts)
        return encoder.run(pixels)[0].clone()

    return run


def view(images, number):
    """In NumPy: a flip, shifts of 8 px with reflection, then quarter turns."""
    flip, x, y, turns = np.unravel_index(int(number), (2, 3, 3, 4))
    pixels = np.flip(images.numpy(), -1) if flip else images.numpy()
    padded = np.pad(pixels, [(0, 0), (0, 0), (8, 8), (8, 8)], "reflect")
    moved = np.roll(padded, ([0, -8, 8][y], [0, -8, 8][x]), (2, 3))[..., 8:40, 8:40]
    return torch.tensor(np.rot90(moved, turns, (2, 3)).copy())


def features_in_views(made, count):
    """(3, count, d)."""
    return torch.stack([made.backbone(view(INPUTS, number)) for number in range(count)], 1)


def test_the_72_views_are_numpys_and_all_differ():
    found = in_views(PIXELS[:1].repeat(72, 1, 1, 1), torch.arange(72))
    assert torch.equal(found, torch.cat([view(PIXELS[:1], number) for number in range(72)]))
    assert len(found.flatten(1).unique(dim=0)) == 72


@given(st.tuples(*[st.integers(0, 255)] * 3), st.floats(-0.5, 0.5))
def test_a_turn_of_hue_is_the_standard_librarys(colour, turn):
    hue, *rest = colorsys.rgb_to_hsv(*colour)
    found = turn_hue(torch.tensor(colour).float().view(1, 3, 1, 1), torch.tensor(turn))
    expected = colorsys.hsv_to_rgb((hue + turn) % 1, *rest)
    assert found.flatten().tolist() == pytest.approx(expected, abs=0.01)


def test_simclrs_draws_decide_its_flip_jitter_and_grey():
    def made(flip=0.9, brightness=0.5, jitter=0.9, grey=0.9):
        draws = [0, 0.5, 0, 0, flip, brightness, 0.5, 0.5, 0.5, jitter, grey]
        return simclr(PIXELS, torch.tensor([draws] * 3), 32, (1, 1))

    close(made(brightness=0), PIXELS, 0.01)
    close(made(flip=0.1), PIXELS.flip(3), 0.01)
    close(made(brightness=0, jitter=0.7), 0.6 * PIXELS, 0.01)
    assert made(grey=0.1).std(1).max() < 1e-3


def test_the_autoencoder():
    made = objective("oc-svm")
    rebuilt = made.decoder(made.backbone(INPUTS).tanh())
    close(loss(made), [((a - b) ** 2).mean() for a, b in zip(rebuilt, INPUTS, strict=True)])


def test_dagmm(read):
    made = objective("dagmm")
    part, codes = made.parts["dagmm"], made.backbone(INPUTS)
    x, rebuilt = INPUTS.flatten(1), part.decoder(codes).flatten(1)
    cosine = (x * rebuilt).sum(1) / x.norm(dim=1) / rebuilt.norm(dim=1)
    z = torch.column_stack([codes, (x - rebuilt).norm(dim=1) / x.norm(dim=1), cosine])
    shares, density, penalty = part.memberships(z).softmax(1), 0, 0
    for each in shares.T:
        covariance = z.T.cov(correction=0, aweights=each) + 1e-3 * torch.eye(8)
        gaussian = distributions.MultivariateNormal(each @ z / each.sum(), covariance)
        density += each.mean() * gaussian.log_prob(z).exp()
        penalty += (1 / covariance.diag()).sum()
    close(loss(made), ((x - rebuilt) ** 2).mean(1) - 0.01 * density.log() + 5e-4 * penalty, 1e-3)
    close(read(made, "dagmm"), torch.cat([z, shares], 1))


def test_dsebm(read):
    made = objective("dsebm")
    made.parts["dsebm"].image.data.fill_(0.25)
    found, noisy = loss(made), (INPUTS + 0.5 * torch.randn_like(INPUTS)).requires_grad_()
    made.backbone(noisy).relu().sum().backward()
    close(found, ((0.25 + noisy.grad - INPUTS) ** 2).mean((1, 2, 3)))  # u − ∇E = b + ∇Σ ReLU
    energy = ((INPUTS - 0.25) ** 2).sum((1, 2, 3)) / 2 - made.backbone(INPUTS).relu().sum(1)
    close(read(made, "dsebm").sum(1), energy)


def test_one_backward_pass_gives_the_critics_and_the_generators_gradients():
    made = objective("adgan")
    generator, critic = made.parts["adgan"], lambda images: made.backbone(images).sum(1)
    loss(made).sum().backward()
    fake, share = generator(torch.randn(3, 256)), torch.rand(3, 1, 1, 1)
    between = ((1 - share) * INPUTS + share * fake).detach().requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    penalty = ((slope**2).sum((1, 2, 3)).sqrt() - 1) ** 2
    critics = critic(fake.detach()) - critic(INPUTS) + 20 * penalty
    for own, module in (critics, made.backbone), (-critic(fake), generator):
        weights = list(module.parameters())
        for each, expected in zip(weights, torch.autograd.grad(own.sum(), weights), strict=True):
            close(each.grad, expected, 1e-3)
    assert [bool(list(made.resting(step))) for step in range(4)] == [True, False, True, False]


def test_adgans_searches_are_those_of_one_generator_at_a_time(read):
    made, expected = objective("adgan"), []
    for start in torch.randn(2, 1, 256, generator=torch.Generator().manual_seed(0)):
        generator, code = deepcopy(made.parts["adgan"]).train(), start.clone().requires_grad_()
        pairs = ([code], 0.25), (generator.parameters(), 5e-5)
        for optimizer in [torch.optim.Adam(*each, betas=(0.5, 0.999)) for each in pairs] * 3:
            optimizer.zero_grad()
            ((generator(code) - INPUTS[1]) ** 2).mean().backward()
            optimizer.step()
        expected.append(((generator(code) - INPUTS[1]) ** 2).mean())
    close(read(made, "adgan:restarts=2,steps=3")[1], expected, 1e-3)


def test_geom(read):
    made = objective("geom")
    logs = made.parts["geom"](features_in_views(made, 72)).log_softmax(2)
    found, drawn = loss(made), torch.randint(72, (3,))
    close(found, -logs[range(3), drawn, drawn])
    close(read(made, "geom"), logs.flatten(1))


def test_rot(read):
    made = objective("rot")
    true = made.parts["rot"](features_in_views(made, 4)).log_softmax(2).diagonal(0, 1, 2)
    close(loss(made), -true.mean(1))
    close(read(made, "rot"), true)


def test_rot_trans(read):
    made, true = objective("rot-trans"), torch.empty(3, 36, 3)
    logits = made.parts["rot-trans"](features_in_views(made, 36))
    for number, labels in enumerate(product(range(3), range(3), range(4))):
        for head, own in enumerate(logits[:, number].split([3, 3, 4], 1)):
            true[:, number, head] = own.log_softmax(1)[:, labels[head]]
    found, drawn = loss(made), torch.randint(9, (3,))
    close(found, -true.view(3, 9, 12)[range(3), drawn].mean(1))
    close(read(made, "rot-trans"), true.flatten(1))


def test_labelled_rot(read):
    made = objective("rot-labelled:turn_weight=0.5")
    features = features_in_views(made, 4)
    true = made.parts["rot-labelled"](features).log_softmax(2).diagonal(0, 1, 2)
    upright = cross_entropy(made.head(features[:, 0]), LABELS, reduction="none")
    close(loss(made), upright - 0.5 * true.mean(1))
    close(read(made, "rot-labelled"), torch.cat([features[:, 0], true], 1))


def test_goad(read):
    made = objective("goad:margin=0.3")
    made.train().backbone.eval()
    features = features_in_views(made, 72)
    distances = ((features[:, :, None] - features.mean(0)) ** 2).sum(3)
    triplets = [
        (row[t] + 0.3 - min(row[:t].tolist() + row[t + 1 :].tolist())).clamp(min=0)
        for image in distances
        for t, row in enumerate(image)
    ]
    expected = -made.head(features).log_softmax(2).diagonal(0, 1, 2) + 10 * (features**2).mean(2)
    close(loss(made), (expected + 0.1 * torch.stack(triplets).view(3, 72)).mean(1))
    close(read(made, "goad"), (-distances).log_softmax(2).diagonal(0, 1, 2))


def test_goads_centres_are_a_mean_of_the_first_batches_and_then_forget():
    centres = objective("goad").parts["goad"]
    for value in range(1, 101):
        centres.update(torch.full((72, 6), float(value)))
    assert centres.means[0, 0].item() == pytest.approx(50.5)
    centres.update(torch.full((72, 6), 150.5))
    assert centres.means[0, 0].item() == pytest.approx(51.5)


def contrast_by_pairs(rows, groups, temperature):
    similar = (cosine_similarity(rows[:, None], rows, dim=2) / temperature).exp()
    losses = []
    for i, group in enumerate(groups):
        others = [a for a in range(len(rows)) if a != i]
        positives = [p for p in others if groups[p] == group]
        losses.append(-(similar[i, positives] / similar[i, others].sum()).log().mean())
    return torch.stack(losses)


@settings(max_examples=15)
@given(st.lists(st.integers(0, 3), min_size=2, max_size=6), st.floats(0.05, 1))
def test_the_contrastive_loss_pair_by_pair(groups, temperature):
    rows = torch.randn(2 * len(groups), 5, generator=torch.Generator().manual_seed(sum(groups)))
    expected = contrast_by_pairs(rows, groups * 2, temperature)
    close(contrastive_loss(rows, torch.tensor(groups * 2), temperature), expected)
    close(contrastive_loss(rows, torch.tensor(groups * 2), temperature, slice(1, 3)), expected[1:3])


@pytest.mark.parametrize(
    ("spec", "turns", "temperature", "scale"),
    [
        ("ssd", 1, 0.5, 0.5 / 0.07),
        ("ssd-plus", 1, 0.5, 0.5 / 0.07),
        ("knn-plus", 1, 0.1, 0.1 / 0.07),
        ("csi", 4, 0.5, 1),
        ("csi-labelled", 4, 0.07, 1),
    ],
)
def test_the_contrastive_objectives(spec, turns, temperature, scale):
    made = objective(spec)
    copies = 255 * torch.rand(2 * turns, 3, 3, 32, 32)
    turned = [each.rot90(number // 2, (2, 3)) for number, each in enumerate(copies)]
    features = made.backbone(torch.cat(turned) / 127.5 - 1)
    names = LABELS.tolist() if made.supervised else range(3)
    groups = [(number // 2, name) for number in range(2 * turns) for name in names]
    expected = scale * contrast_by_pairs(made.parts["projection"](features), groups, temperature)
    if made.supervised:
        joint = torch.tensor([2 * turn + name for turn, name in groups])
        logits = made.parts[made.probe](features)
        expected += cross_entropy(logits, joint, reduction="none")
        close(
            torch.tensor(made.classifier().logits(features.numpy(force=True))).float(),
            logits[:, :2],
        )
    elif turns > 1:
        true = torch.tensor([turn for turn, _ in groups])
        expected += cross_entropy(made.parts["csi"](features), true, reduction="none")
    close(loss(made, copies.flatten(0, 1)), expected.view(-1, 3).mean(0))


def test_a_probe_does_not_train_the_backbone():
    made = objective("ssd-plus")
    made.probed(made.features(PIXELS.repeat(2, 1, 1, 1)), LABELS, 0)["loss"].sum().backward()
    assert made.parts["probe"].weight.grad.any()
    assert all(each.grad is None for each in made.backbone.parameters())


def test_csis_readouts(read):
    made, rows = objective("csi"), []
    for draw in torch.rand(3, 11, generator=torch.Generator().manual_seed(0)):
        inputs = simclr(PIXELS, draw.repeat(3, 1), 32, (0.54, 0.54)) / 127.5 - 1
        features = torch.stack([made.backbone(view(inputs, turn)) for turn in range(4)], 1)
        logits = made.parts["csi"](features).diagonal(0, 1, 2)
        rows.append(torch.cat([made.parts["projection"](features), logits[..., None]], 2))
    close(read(made, "csi:samples=3"), sum(rows).flatten(1) / 3)
    close(read(made, "csi:samples=3", PIXELS[2:]), sum(rows).flatten(1)[2:] / 3)

    made = objective("csi-labelled")
    logits = made.parts["csi-labelled"](features := features_in_views(made, 4))
    mean = sum(logits[:, turn, 2 * turn : 2 * turn + 2] for turn in range(4)) / 4
    close(read(made, "csi-labelled"), torch.cat([features[:, 0], mean], 1))


def test_godin(read):
    made = objective("godin")

    def cosines(inputs):
        return cosine_similarity(made.backbone(inputs)[:, None], made.head.weight, dim=2)

    logits = cosines(INPUTS) / made.divisor(made.backbone(INPUTS)).sigmoid()
    close(loss(made), cross_entropy(logits, LABELS, reduction="none"))
    cosines(inputs := INPUTS.clone().requires_grad_()).amax(1).sum().backward()
    sizes = 0, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08
    moved = [cosines(INPUTS + size * inputs.grad.sign()).amax(1) for size in sizes]
    close(read(made, "godin"), torch.column_stack([made.backbone(INPUTS), *moved]), 1e-3)

    groups = parameter_groups(made, make_recipe("godin"), set())
    spared = [each for group in groups if not group["weight_decay"] for each in group["params"]]
    assert list(map(id, spared)) == [id(made.head.weight)]
    assert [rate(step, 8, 0, "steps") for step in (3, 4, 5, 6)] == pytest.approx(
        [1, 0.1, 0.1, 0.01]
    )
