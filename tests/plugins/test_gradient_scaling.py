"""`rpn_gradient_scale` and `region_gradient_scale`, against their closed form."""

import pytest
import torch

from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.conformance import Fixture
from fsodbench.methods.contract import Batch


def compute_losses(**detector_settings):
    fixture = Fixture(resolve_settings("tfa", "tiny", variant={"detector": detector_settings}))
    model = fixture.build_model().train()
    return model, model.loss(Batch(fixture.images, fixture.targets, fixture.support))


def compute_gradient(loss, module):
    parameters = [x for x in module.parameters() if x.requires_grad]
    gradients = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
    return torch.cat([x.flatten() for x in gradients])


@pytest.mark.parametrize(("rpn_scale", "region_scale"), [(0.0, 0.75), (0.5, 0.0), (2.0, 0.01)])
def test_backbone_gradient_is_the_scaled_sum_of_rpn_and_region_gradients(rpn_scale, region_scale):
    plain, plain_losses = compute_losses()
    scaled, scaled_losses = compute_losses(rpn_gradient_scale=rpn_scale, region_gradient_scale=region_scale)
    torch.testing.assert_close(scaled_losses, plain_losses)

    rpn_loss = sum(term for term in plain_losses.values() if compute_gradient(term, plain.rpn).any())
    region_loss = sum(term for term in plain_losses.values() if compute_gradient(term, plain.head).any())
    rpn_gradient = compute_gradient(rpn_loss, plain.backbone)
    region_gradient = compute_gradient(region_loss, plain.backbone)
    assert min(rpn_gradient.norm(), region_gradient.norm()) > 1e-2
    total_loss = sum(scaled_losses.values())
    torch.testing.assert_close(
        compute_gradient(total_loss, scaled.backbone),
        rpn_scale * rpn_gradient + region_scale * region_gradient,
    )
    for name in ("rpn", "regions", "head"):
        expected = compute_gradient(rpn_loss + region_loss, plain.get_submodule(name))
        torch.testing.assert_close(compute_gradient(total_loss, scaled.get_submodule(name)), expected)
