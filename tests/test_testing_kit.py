"""Each law and contract is proved by a deliberately faulty part that it catches."""

import attrs
import pytest
import torch

import mechkit
from mechkit import Candidates, Mechanism, Parameter, get_mechanism
from mechkit.testing import (
    LAWS,
    AsEstimator,
    AsIdentifier,
    check_mechanism,
    contracts,
    parametrize_with_checks,
)
from mechkit_plugins.brightness import Brightness
from mechkit_plugins.matcher.learner import Matcher
from mechkit_plugins.pairwise import Pairwise
from mechkit_plugins.rotation import Rotation
from mechkit_plugins.translation import Translation


class Fade(Mechanism):
    name = "fade"
    parameters = (Parameter("amount", 0, 0.5),)

    def apply(self, images, params):
        return fade(images, params)


def fade(images, params):
    return images * (1 - params[:, :1, None, None])


def variant(base, **changes):
    methods = {k: staticmethod(v) if callable(v) else v for k, v in changes.items()}
    return type("Faulty", (base,), methods)()


def fading(apply):
    return variant(Fade, apply=apply)


turn = Rotation().apply
FAULTY = {
    "keeps_shape_and_dtype": fading(lambda x, p: fade(x, p).float()),
    "keeps_device": fading(lambda x, p: fade(x, p) * torch.ones(x.shape[-1])),
    "samples_lie_in_range": variant(
        Fade, sample=lambda n, g, side=28: torch.rand(n, 1, generator=g)
    ),
    "samples_follow_the_seed": variant(Fade, sample=lambda n, g, side=28: torch.rand(n, 1) / 2),
    "identity_changes_nothing": fading(lambda x, p: 0.9 * fade(x, p)),
    "batch_equals_loop": fading(lambda x, p: fade(x, p[:1])),
    "leaves_inputs_untouched": fading(lambda x, p: x.mul_(1 - p[:, :, None, None])),
    "outputs_are_finite": fading(lambda x, p: fade(x, p) * x.max() / x.max()),
    "gradients_are_finite": fading(lambda x, p: fade(x, p.sqrt())),
    "gradients_match_differences": fading(lambda x, p: fade(x, 0.5 * p + 0.5 * p.detach())),
    "takes_any_image": fading(lambda x, p: fade(x, p).mean(1, keepdim=True)),
    "each_parameter_shows": variant(Fade, parameters=(*Fade.parameters, Parameter("idle", 0, 1))),
    "unapply_undoes_apply": variant(Brightness, unapply=Brightness().apply),
    "combine_equals_both": variant(Fade, combine=lambda a, b: a + b),
    "repeats_each_period": variant(Rotation, parameters=(Parameter("angle", -90, 90, period=180),)),
    "matrix_agrees_with_pixels": variant(Rotation, apply=lambda x, p: turn(x, -p)),
    "in_place_moves_nothing": variant(Rotation, in_place=True),
    "same_at_another_resolution": variant(
        Translation, parameters=(Parameter("dx", -5, 5), Parameter("dy", -5, 5))
    ),
}


@pytest.mark.parametrize("law", LAWS, ids=lambda law: law.name)
def test_each_law_catches_its_fault(law):
    assert law.outcome(Fade()).status != "failed"
    assert law.outcome(FAULTY[law.name]).status == "failed"


def test_every_failure_is_reported_with_a_shrunk_example():
    with pytest.raises(AssertionError) as caught:
        check_mechanism(fading(lambda x, p: 0.9 * fade(x, p).float()))
    assert "keeps_shape_and_dtype" in str(caught.value)
    assert "identity_changes_nothing" in str(caught.value)
    assert "height=8, width=8, seed=0), values=[{'amount': 0.0}]" in str(caught.value)


def test_the_command_exits_1_on_a_broken_law(cli):
    mechkit.register(FAULTY["batch_equals_loop"])
    assert "FAILED batch_equals_loop" in cli("check", "fade", exit_code=1).stdout
    assert {row["status"] for row in cli.rows("check", "brightness")} == {"passed", "not declared"}


@parametrize_with_checks(
    [FAULTY["identity_changes_nothing"]], {"identity_changes_nothing": "it dims"}
)
def test_expected_failures_take_a_reason(subject, check):
    check(subject)


PIXELS = mechkit.load_model("pixels:affine", "cpu").roles


@parametrize_with_checks(
    [
        *("matcher", "cnn-pair", "siamese", "cnn-single", "capsule", "search", "pairwise"),
        AsEstimator(PIXELS.estimator, "affine"),
        AsIdentifier(PIXELS.identifier),
        AsIdentifier(mechkit.load_model("rotation", "cpu").roles.identifier),
    ]
)
def test_first_party_parts_keep_their_contracts(subject, check):
    check(subject)


def estimating(params, scores=(1.0,)):
    def estimate(sources, targets):
        found = params(targets).view(-1, 1, 1).expand(len(targets), len(scores), 1)
        return Candidates(found, torch.tensor(scores).expand(len(targets), -1))

    return AsEstimator(estimate, get_mechanism("rotation"))


class Tampering(Pairwise):
    def __init__(self, change=lambda evidence: evidence):
        self.change = change

    def prepare(self, references, tools):
        self.gallery = super().prepare(references, tools)
        return self

    def keeping(self, kept):
        return self

    def verify(self, queries, hypotheses):
        return self.change(self.gallery.verify(queries, hypotheses))


@attrs.frozen
class Unsaveable(Matcher):
    shape: tuple = (1, 2)


@attrs.frozen
class Idle(Matcher):
    def stages(self, network, task, images):
        return []

    def roles(self, network, task, in_use):
        return mechkit.Roles(embedding=lambda images: images.flatten(1))


BROKEN = {
    "gives_ranked_candidates": estimating(lambda x: torch.zeros(1), scores=(0.1, 0.9)),
    "estimates_each_pair_alone": estimating(lambda x: torch.tensor(10.0 * len(x))),
    "gives_probabilities": AsIdentifier(lambda a, b: (a * b).sum((1, 2, 3))),
    "identifies_each_pair_alone": AsIdentifier(lambda a, b: a.mean((1, 2, 3)).softmax(0)),
    "prefers_the_same_image": AsIdentifier(lambda a, b: (a - b).abs().mean((1, 2, 3))),
    "gives_evidence_for_each_class": Tampering(lambda e: e._replace(reference=0 * e.reference)),
    "finds_a_transformed_reference": Tampering(lambda e: e._replace(params=-e.params)),
    "keeps_only_what_it_is_told": Tampering(),
    "settings_survive_json": Unsaveable(),
    "trains_repeatably": Idle(),
    "roles_keep_their_contracts": Idle(),
}
CONTRACTS = [*contracts.ESTIMATOR, *contracts.IDENTIFIER, *contracts.VERIFIER, *contracts.LEARNER]


@pytest.mark.parametrize("check", CONTRACTS, ids=lambda check: check.name)
def test_each_contract_catches_its_fault(check):
    with pytest.raises(AssertionError):
        check(BROKEN[check.name])
