"""The class-conditioned R-CNN, Meta Faster R-CNN and FCT, against closed forms and parameter counts."""

import math
from dataclasses import replace

import pytest
import timm
import torch
from method_cases import SMALL_BACKBONES
from safetensors.torch import save_file
from timm.models.pvt_v2 import PyramidVisionTransformerV2
from torch.nn import functional as F

from fsodbench.errors import StudyError
from fsodbench.methods.backbones.pvt import PVT, CrossStage
from fsodbench.methods.conditioned import pairs
from fsodbench.methods.conditioned.relation import RelationHead, align_maps
from fsodbench.methods.config.resolution import list_recipe_methods, resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.conformance import CHECKS, Fixture
from fsodbench.methods.contract import Batch, Target, Targets
from fsodbench.methods.rcnn.sampling import Samples
from fsodbench.methods.state import get_model_state
from fsodbench.methods.zoo.conditioned.fct import PVTStage

PVT_SIZES = {"widths": (4, 8, 8, 12), "depths": (1, 2, 1, 1), "heads": (1, 2, 2, 3)}


@pytest.fixture(autouse=True)
def seed_and_disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def count_parameters(module):
    return sum(x.numel() for x in module.parameters())


def randomise_weights(module):
    for parameter in module.parameters():
        parameter.normal_(std=0.3)
    return module.double()


def create_targets(labels_by_image):
    box = torch.tensor([[0.0, 0, 8, 8]])
    return Targets.stack(
        [
            Target(box.repeat(len(labels), 1), torch.tensor(labels, dtype=torch.long), box[:0], seed)
            for seed, labels in enumerate(labels_by_image)
        ]
    )


def test_paper_heads_have_the_released_parameter_counts():
    with torch.device("meta"):
        stages = resolve_settings("meta_frcnn", "paper").list_stages()
        counts = [count_parameters(build_model(stage.parts, 15).head) for stage in stages]
    assert counts == [22_306_826, *[26_992_664] * 3]


def test_fct_has_the_parameters_of_pvt_v2_b2_li_and_its_branch_embeddings():
    with torch.device("meta"):
        backbone = PVT()
        count = count_parameters(backbone) + count_parameters(PVTStage(backbone))
        reference = PyramidVisionTransformerV2(
            num_classes=0, embed_dims=(64, 128, 320, 512), num_heads=(1, 2, 5, 8), linear=True
        )
    assert count == count_parameters(reference) + 2 * (64 + 128 + 320 + 512)


@pytest.mark.parametrize("fusion", [False, True])
def test_relation_head_sums_its_branches(fusion):
    head = randomise_weights(RelationHead(8, fusion=fusion))
    query, support = torch.randn(1, 2, 7, 7, 8).double(), torch.randn(1, 1, 7, 7, 8).double()
    logits, deltas = head(query, support)

    def reduce_patch(branch, cells):
        x = F.conv2d(cells.permute(2, 0, 1), branch.reduce.weight[..., None, None]).relu()
        x = F.conv2d(F.avg_pool2d(x, 3, 1), branch.conv.weight).relu()
        return F.avg_pool2d(F.conv2d(x, branch.expand.weight[..., None, None]).relu(), 3, 1).flatten()

    for region in range(2):
        q, s = head.norm(query[0, region]), head.norm(support[0, 0])
        pooled = head.global_pair(torch.cat([q.mean((0, 1)), s.mean((0, 1))])).relu()
        vectors = {
            "global": head.global_hidden(pooled).relu(),
            "local": torch.einsum("ijc,ijc->c", head.local(q), head.local(s)).relu(),
            "patch": reduce_patch(head.patch, torch.cat([q, s], dim=2)),
        } | ({"difference": reduce_patch(head.difference, q - s)} if fusion else {})
        expected_logits = sum(head.classifiers[name](x) for name, x in vectors.items())
        expected_deltas = sum(
            head.regressors[name](vectors[name]) for name in (vectors if fusion else ["patch"])
        )
        torch.testing.assert_close(logits[0, region], expected_logits.float())
        torch.testing.assert_close(deltas[0, region], expected_deltas.float())


def test_alignment_follows_its_equation_and_ignores_the_order_of_support_cells():
    query, support = (0.2 * torch.randn(1, count, 7, 7, 4).double() for count in (2, 1))
    gains = torch.tensor([0.5, 2.0]).double()
    aligned_query, aligned_support = align_maps(query, support, gains)
    q, s = query[0, 1].view(49, 4), support.view(49, 4)
    mask = (q @ s.T).sum(dim=1, keepdim=True).sigmoid()
    torch.testing.assert_close(aligned_query[0, 1].view(49, 4), q + 2 * mask * q)
    torch.testing.assert_close(aligned_support[0, 1].view(49, 4), s + 0.5 * mask * (q @ s.T @ s) / 49)

    shuffled = s[torch.randperm(49)].view_as(support)
    shuffled_query, shuffled_support = align_maps(query, shuffled, gains)
    torch.testing.assert_close(shuffled_query, aligned_query)
    torch.testing.assert_close(shuffled_support - shuffled, aligned_support - support)
    torch.testing.assert_close(align_maps(query, support, 0 * gains), (query, support.expand_as(query)))


def test_conditioned_rpn_is_the_plain_rpn_on_the_product_plus_its_fusion_branches():
    rpn = randomise_weights(build_model(resolve_settings("meta_frcnn", "tiny").parts, 2).rpn)
    levels = [torch.randn(1, 32, side, side).double() for side in (4, 2, 1)]
    prototypes = torch.randn(1, 3, 32).double()
    fused = rpn.score_anchors(levels, prototypes)
    fusion, rpn.fusion = rpn.fusion, None
    assert torch.equal(rpn.score_anchors(levels, torch.ones_like(prototypes)).logits, rpn(levels).logits)

    plain = rpn.score_anchors(levels, prototypes)
    t = rpn.conv(levels[2] * prototypes[0, 2, :, None, None]).relu().flatten()  # The last level's one cell.
    p = fusion.projection(prototypes[0, 2])
    added = fusion.output(torch.cat([fusion.difference(t - p), fusion.pair(torch.cat([t, p]))]).relu())
    added = added.view(3, 5).float()
    torch.testing.assert_close(fused.logits[0, -3:, 0], plain.logits[0, -3:, 0] + added[:, 0])
    torch.testing.assert_close(fused.deltas[0, -3:], plain.deltas[0, -3:] + added[:, 1:])


@pytest.mark.parametrize("method", ["meta_frcnn", "fct"])
def test_detections_of_a_class_ignore_the_other_classes(method):
    fixture = Fixture(resolve_settings(method, "tiny"))
    model = fixture.build_model()
    together, alone = (
        fixture.detect_objects(model, support=x)[1] for x in (fixture.support, fixture.support.take([1]))
    )
    torch.testing.assert_close(together.scores[together.labels == 1], alone.scores)
    torch.testing.assert_close(together.boxes[together.labels == 1], alone.boxes, rtol=0, atol=1e-3)


@pytest.mark.parametrize("recipe", ["laptop", "paper"])
def test_meta_frcnn_conforms_in_its_other_recipes(recipe):
    settings = resolve_settings(
        "meta_frcnn", recipe, SMALL_BACKBONES[recipe], {"detector": {"score_threshold": 0.0}}
    )
    with torch.enable_grad():
        for name in ("reads_its_supports", "ignores_other_images", "trains_without_objects"):
            CHECKS[name](Fixture(settings))


def test_pairs_start_with_a_present_class_and_prefer_absent_ones():
    labels = torch.tensor([7, 5, 3, 1])
    drawn = labels[pairs.draw_contrastive_ways(create_targets([[5, 3]] * 20), labels, negative_count=9)]
    assert set(drawn[:, 0].tolist()) == {5, 3}
    assert all(set(row[1:3]) == {7, 1} and len(set(row)) == 4 for row in drawn.tolist())


def test_objects_of_other_classes_become_negatives():
    is_positive = torch.tensor([[True, True, False]])
    samples = Samples(None, torch.tensor([[0, 1, 0]]), is_positive, torch.ones_like(is_positive))
    restricted = pairs.restrict_positives(samples, create_targets([[5, 3]]), torch.tensor([5]))
    assert restricted.is_positive.tolist() == [[True, False, False]]


@pytest.mark.parametrize(("max_negatives", "first_pair_margins"), [(64, [3, 2]), (1, [3])])
def test_class_loss_covers_the_positives_and_the_hardest_negatives(max_negatives, first_pair_margins):
    margins = torch.tensor([[[0.5, 1, 3, 2, 9], [-1, 4, 0, -2, 9]]])  # The last region is padding.
    is_positive = torch.zeros_like(margins, dtype=torch.bool)
    is_positive[0, 0, 0] = True
    logits = torch.stack([margins, 0 * margins], dim=3)
    losses = pairs.compute_pair_losses(
        logits, torch.full((1, 2, 5, 4), -0.5), is_positive, margins < 9, max_negatives=max_negatives
    )
    terms = [math.log1p(math.exp(x)) for x in (-0.5, *first_pair_margins, 4)]
    assert losses["class"].item() == pytest.approx(sum(terms) / len(terms))
    assert losses["box"].item() == pytest.approx(4 * 0.5 / 8)


def test_pvt_loads_timm_weights_and_equals_timm_on_one_branch(tmp_path):
    widths, depths, heads = PVT_SIZES.values()
    reference = timm.create_model("pvt_v2_b2_li", embed_dims=widths, depths=depths, num_heads=heads).eval()
    save_file(reference.state_dict(), path := tmp_path / "pvt.safetensors")
    backbone = PVT(weights=str(path), **PVT_SIZES)
    regions = PVTStage(backbone)
    backbone.load_pretrained()
    regions.load_pretrained()
    pixels = torch.randn(2, 3, 64, 96)
    torch.testing.assert_close(regions.stage(backbone.stages(pixels)), reference.forward_features(pixels))
    with pytest.raises(StudyError, match=r"has no patch_embed\.proj\.weight of shape \[64"):
        PVT(weights=str(path)).load_pretrained()


def test_identical_branches_give_the_single_branch_output():
    """Duplicating every key and value leaves a softmax's weighted sum unchanged."""
    stage = randomise_weights(CrossStage(1, *PVT_SIZES.values()))
    stage.branch_embeddings.zero_()
    maps = torch.randn(2, 1, 4, 14, 18).double()
    query, support = stage.run_branches(
        maps, maps.expand(-1, 3, -1, -1, -1), torch.ones(2, 1, dtype=torch.bool)
    )
    torch.testing.assert_close(query[:, 0], stage(maps[:, 0]))
    torch.testing.assert_close(support, query.expand_as(support))


def test_each_branch_reads_the_other_but_not_its_padding_regions():
    stage = randomise_weights(CrossStage(3, *PVT_SIZES.values()))
    regions, support = torch.randn(1, 3, 8, 14, 14).double(), torch.randn(1, 1, 8, 14, 14).double()
    is_valid = torch.tensor([[True, True, False]])
    query_maps, support_maps = stage.run_branches(regions, support, is_valid)
    unpadded = stage.run_branches(regions[:, :2], support, is_valid[:, :2])
    torch.testing.assert_close(unpadded, (query_maps[:, :2], support_maps))
    assert not torch.allclose(stage.run_branches(regions, -support, is_valid)[0], query_maps)
    assert not torch.allclose(stage.run_branches(-regions, support, is_valid)[1], support_maps)


def test_single_branch_stage_reads_no_support_and_shares_its_other_weights():
    fixture = Fixture(resolve_settings("fct", "tiny"))
    first, second = (build_model(stage.parts, 3) for stage in fixture.settings.list_stages()[:2])
    names = get_model_state(first).keys() ^ get_model_state(second).keys()
    assert {name.partition(".")[0] for name in names} == {"single_branch_head"}
    losses = first.loss(Batch(fixture.images, fixture.targets, replace(fixture.support, crops=None)))
    assert losses["class"].item() == pytest.approx(math.log(4), abs=0.1)


@pytest.mark.parametrize("method", ["fct", "meta_detr"])
def test_transformer_detectors_are_only_in_the_paper_and_tiny_recipes(method):
    recipes = [x for x in ("paper", "laptop", "demo", "tiny") if method in list_recipe_methods(x)]
    assert recipes == ["paper", "tiny"]
    with pytest.raises(StudyError, match="use another recipe"):
        resolve_settings(method, "laptop")
