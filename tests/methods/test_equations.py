"""Each aggregator against its equations, written out in float64 one image, class and shot at a time."""

from itertools import product
from math import sqrt

import pytest
import torch
from torch.nn import functional as F

from fsodbench.methods.contract import SupportFeatures
from fsodbench.methods.zoo.cam import CAM
from fsodbench.methods.zoo.dana import DANA
from fsodbench.methods.zoo.drd import DirectMatch
from fsodbench.methods.zoo.ffa import FFA
from fsodbench.methods.zoo.frw import Reweight
from fsodbench.methods.zoo.scalemix import ScaleMix
from fsodbench.methods.zoo.xqsa import XQSA

B, N, K, C, LEVELS, D = 2, 3, 2, 8, 3, 4
MIDDLE = 1
STRIDES = (4, 8, 16)
_rng = torch.Generator().manual_seed(0)
QUERY = [torch.randn(B, C, 2 * s, 3 * s, generator=_rng).double() for s in (4, 2, 1)]
SHOTS = [torch.randn(N, K, C, s, s, generator=_rng).double() for s in (12, 6, 3)]
# On the middle level, shot 0's object is rows 2-3 of columns 1-4, and shot 1's is rows 0-5 of columns 3-4.
BOXES = torch.tensor([[8.0, 16, 40, 32], [24, 0, 40, 48]]).double().repeat(N, 1, 1)
SUPPORT = SupportFeatures(SHOTS, STRIDES, BOXES, torch.arange(N))


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def build_aggregator(aggregator, classes=N, **settings):
    """With every weight random, so that no zero or identity weight cancels a term."""
    torch.manual_seed(1)
    module = aggregator(C, LEVELS, classes, **settings).double()
    for x in module.parameters():
        x.normal_(std=0.5)
    return module


def flatten_cells(x):
    """[C, H, W] -> [HW, C], row by row."""
    return torch.stack([x[:, i, j] for i in range(x.shape[1]) for j in range(x.shape[2])])


def compute_softmax(x, axis=-1):
    return x.exp() / x.exp().sum(axis, keepdim=True)


def apply_linear(x, layer):
    return x @ layer.weight.T + (0 if layer.bias is None else layer.bias)


def apply_layer_norm(x, layer):
    centred = x - x.mean(1, keepdim=True)
    return centred / (centred.square().mean(1, keepdim=True) + 1e-5).sqrt() * layer.weight + layer.bias


def attenuate_background(s, block):
    g = (compute_softmax(apply_linear(s, block.score), axis=0) * s).sum(0)
    return s + 0.1 * torch.where(g > 0, g, 0.01 * g)


def assert_matches_equation(module, compute_expected):
    """`compute_expected(image, class, level)` returns the expected map as [HW, C]."""
    outputs = module(QUERY, module.encode(SUPPORT))
    torch.testing.assert_close(module.for_query(QUERY)(module.encode(SUPPORT)), outputs, rtol=0, atol=0)
    groups = N if module.per_class else 1
    assert [x.shape for x in outputs] == [(B, groups, *x.shape[1:]) for x in QUERY]
    for b, c, level in product(range(B), range(groups), range(LEVELS)):
        torch.testing.assert_close(
            flatten_cells(outputs[level][b, c]), compute_expected(b, c, level), rtol=1e-9, atol=1e-9
        )


def test_frw_multiplies_by_mean_of_per_shot_sigmoids():
    def compute_expected(b, c, level):
        gate = sum(1 / (1 + (-flatten_cells(shot).mean(0)).exp()) for shot in SHOTS[level][c]) / K
        return flatten_cells(QUERY[level][b]) * gate

    assert_matches_equation(build_aggregator(Reweight), compute_expected)


@pytest.mark.parametrize("spatial", [True, False])
def test_dana_adds_spatial_attention_to_scaled_pooled_support(spatial):
    module = build_aggregator(DANA, key_width=D, spatial=spatial)

    def compute_expected(b, c, level):
        f = flatten_cells(QUERY[level][b])
        total = 0
        for shot in SHOTS[level][c]:
            s = attenuate_background(flatten_cells(shot), module.attenuate[level])
            q, k = apply_linear(f, module.to_query), apply_linear(s, module.to_key)
            p = compute_softmax((q - q.mean(0)) @ (k - k.mean(0)).T / sqrt(D))
            u = compute_softmax(apply_linear(s, module.relevance), axis=0)
            total = total + (p * spatial + 0.1 * u.T) @ s
        return f * total / K

    assert_matches_equation(module, compute_expected)


@pytest.mark.parametrize("pool", [1, 2])
def test_drd_concatenates_cell_value_and_mean_class_readout(pool):
    module = build_aggregator(DirectMatch, key_width=D, support_pool=pool)

    def compute_expected(b, _, level):
        x = flatten_cells(QUERY[level][b])
        readout = 0
        for shots in SHOTS[MIDDLE]:
            s = flatten_cells(F.avg_pool2d(sum(shots) / K, pool))
            weights = compute_softmax(
                apply_linear(x, module.query_key) @ apply_linear(s, module.support_key).T / sqrt(D)
            )
            readout = readout + weights @ apply_linear(s, module.support_value)
        return apply_linear(torch.cat([apply_linear(x, module.query_value), readout / N], 1), module.output)

    assert_matches_equation(module, compute_expected)


def test_cam_filters_cells_by_matched_prototypes():
    module = build_aggregator(CAM)
    s = torch.stack(
        [
            (flatten_cells(a[:, 2:4, 1:5]).mean(0) + flatten_cells(b[:, :, 3:5]).mean(0)) / 2
            for a, b in SHOTS[MIDDLE]
        ]
    )

    def compute_expected(b, _, level):
        x = flatten_cells(QUERY[level][b])
        a = compute_softmax(
            apply_linear(x, module.match)
            @ torch.cat([apply_linear(s, module.match), module.background_key]).T
            / sqrt(C)
        )
        o = a @ torch.cat([s.sigmoid(), torch.zeros(1, C)])
        branches = [
            apply_linear(o * x, module.product).relu(),
            apply_linear(x - o, module.difference).relu(),
            x,
        ]
        return apply_linear(torch.cat(branches, 1), module.output)

    assert_matches_equation(module, compute_expected)


@pytest.mark.parametrize("shots", ["mean_first", "per_shot"])
@pytest.mark.parametrize("attenuation", ["both", "support", "off"])
@pytest.mark.parametrize("merge", ["residual_mlp", "concat_linear", "none"])
@pytest.mark.parametrize("cross_scale", [True, False])
def test_xqsa_matches_equations_for_all_option_combinations(cross_scale, merge, attenuation, shots):
    module = build_aggregator(
        XQSA, cross_scale=cross_scale, merge=merge, attenuation=attenuation, shots=shots
    )

    def compute_support_tokens(c, k, level):
        s = flatten_cells(SHOTS[level][c, k])
        return apply_layer_norm(
            s if attenuation == "off" else attenuate_background(s, module.attenuate[level]),
            module.support_norm,
        )

    tokens = {key: compute_support_tokens(*key) for key in product(range(N), range(K), range(LEVELS))}

    def compute_expected(b, c, level):
        f = flatten_cells(QUERY[level][b])
        x = apply_layer_norm(
            attenuate_background(f, module.attenuate[level]) if attenuation == "both" else f,
            module.query_norm,
        )
        support_levels = range(LEVELS) if cross_scale else [level]
        supports = [torch.cat([tokens[c, k, i] for i in support_levels]) for k in range(K)]
        outputs = []
        for z in [sum(supports) / K] if shots == "mean_first" else supports:
            weights = compute_softmax(
                apply_linear(x, module.to_query) @ apply_linear(z, module.to_key).T / sqrt(C)
            )
            a = apply_linear(weights @ apply_linear(z, module.to_value), module.to_output)
            if merge == "residual_mlp":
                hidden = apply_linear(apply_layer_norm(x + a, module.mlp[0]), module.mlp[1])
                a = x + a + apply_linear(hidden * (1 + torch.erf(hidden / sqrt(2))) / 2, module.mlp[3])
            elif merge == "concat_linear":
                a = apply_linear(torch.cat([x, a], 1), module.joins[level])
            outputs.append(a)
        return sum(outputs) / len(outputs)

    assert_matches_equation(module, compute_expected)


@pytest.mark.parametrize(("prototypes", "context_width", "gate"), [(2, 3, True), (0, 3, True), (2, 0, False)])
def test_scalemix_gates_cells_and_adds_matched_prototypes(prototypes, context_width, gate):
    module = build_aggregator(ScaleMix, prototypes=prototypes, context_width=context_width, gate=gate)

    def add_context(x):
        return flatten_cells(x + module.context(x) if context_width else x)

    def iterate_shots(c, level):
        """Each shot's cells, and the fraction of its object that lies in each, counted pixel by pixel."""
        for shot, (x1, y1, x2, y2) in zip(SHOTS[level][c], BOXES[c].long(), strict=True):
            mask = torch.zeros(1, 48, 48).double()
            mask[:, y1:y2, x1:x2] = 1
            coverage = flatten_cells(F.avg_pool2d(mask, STRIDES[level])) * STRIDES[level] ** 2 + 1e-6
            yield add_context(shot), coverage / coverage.sum()

    def distil_prototypes(c, level):
        weights = [
            (s, coverage * (s @ module.queries.T / sqrt(C)).exp()) for s, coverage in iterate_shots(c, level)
        ]
        return sum((weight / weight.sum(0)).T @ s for s, weight in weights) / K

    def compute_expected(b, c, level):
        f = apply_layer_norm(add_context(QUERY[level][b]), module.query_norm)
        y = f * (
            sum(2 * (coverage * s).sum(0).sigmoid() for s, coverage in iterate_shots(c, level)) / K
            if gate
            else 1
        )
        if prototypes:
            p = apply_layer_norm(
                torch.cat([distil_prototypes(c, other) for other in range(LEVELS)]), module.support_norm
            )
            logits = f @ apply_linear(p, module.to_key).T / sqrt(C) + 4 * module.level_bias[level].T
            y = y + compute_softmax(torch.cat([logits, apply_linear(f, module.no_match)], 1))[
                :, :-1
            ] @ apply_linear(p, module.to_value)
        return y + apply_linear(apply_linear(y, module.mlp[0]).relu(), module.mlp[2])

    assert_matches_equation(module, compute_expected)


def test_xqsa_parameter_count_matches_aaf_fork():
    assert sum(x.numel() for x in XQSA(256, 3, 1, attenuation="off").parameters()) == 395_520


def test_drd_parameter_count_matches_fpd_table_5():
    assert 4_712_125 <= sum(x.numel() for x in DirectMatch(1024, 1, 20).parameters()) <= 4_719_765


def compute_compatibility(queries, x, module):
    """The sum of each query's 20 largest products with a support's cells."""
    return (queries @ apply_linear(x, module.distil).T).sort(descending=True).values[:, :20].sum(1)


@pytest.mark.parametrize("shots", ["weighted", "mean"])
def test_ffa_matches_published_equations(shots):
    module = build_aggregator(
        FFA, form="equations", key_width=D, queries_per_class=2, background_slots=3, shots=shots
    )
    prototypes = []
    for c in range(N):
        q = module.queries[c]
        maps = [flatten_cells(shot) for shot in SHOTS[MIDDLE][c]]
        shot_prototypes = [
            compute_softmax(q @ apply_linear(x, module.distil).T / sqrt(D)) @ x + module.class_embedding[c]
            for x in maps
        ]
        scores = torch.stack([compute_compatibility(q, x, module) for x in maps]) * (shots == "weighted")
        prototypes.append(
            sum(w[:, None] * p for w, p in zip(compute_softmax(scores, axis=0), shot_prototypes, strict=True))
        )
    p = torch.cat([*prototypes, module.background])

    def compute_expected(b, _, level):
        y = flatten_cells(QUERY[level][b])
        return (
            y
            + module.gate
            * compute_softmax(apply_linear(y, module.match) @ apply_linear(p, module.match).T / sqrt(D))
            @ p
        )

    assert_matches_equation(module, compute_expected)


@pytest.mark.parametrize("form", ["equations", "released"])
def test_ffa_transfers_top_ranked_queries_or_next_ranked_in_released_form(form):
    module = build_aggregator(FFA, classes=N - 1, form=form, key_width=D, queries_per_class=3)
    base = module.queries.flatten(0, 1).clone()
    first_shot = SHOTS[MIDDLE][-1, 0]
    x = flatten_cells(F.max_pool2d(first_shot, 2) if form == "released" else first_shot)
    ranking = compute_compatibility(base, x, module).argsort(descending=True)
    module.add_classes(SUPPORT)
    assert torch.equal(module.queries[:-1].flatten(0, 1), base)
    assert torch.equal(module.queries[-1], base[ranking[3:6] if form == "released" else ranking[:3]])


def test_ffa_initialises_novel_queries_randomly_without_transfer():
    module = build_aggregator(FFA, classes=N - 1, key_width=D, transfer=False)
    module.add_classes(SUPPORT)
    assert torch.cdist(module.queries[-1], module.queries[:-1].flatten(0, 1)).min() > 0.01


@pytest.mark.parametrize("aggregator", [XQSA, DANA, DirectMatch])
def test_tap_records_normalised_weights_without_changing_outputs(aggregator):
    module = build_aggregator(aggregator)
    expected = module(QUERY, module.encode(SUPPORT))
    with module.tap.record_maps() as taps:
        recorded = module(QUERY, module.encode(SUPPORT))
    assert all(map(torch.equal, expected, recorded))
    for level, x in enumerate(QUERY):
        mass = sum(
            pairs.sum(dim=(4, 5)) for (_, query_level, _), pairs in taps.items() if query_level == level
        )
        torch.testing.assert_close(mass, torch.ones(B, N, *x.shape[2:]))
