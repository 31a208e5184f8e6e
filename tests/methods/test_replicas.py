"""Moving one model never modifies the frozen weights that it shares with the other models of a process."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.contract import Images
from fsodbench.methods.state import get_cacheable_trunk, load_pretrained

pytestmark = pytest.mark.parametrize("method", ["meta_rcnn", "mask_proto"])


def build_tiny_model(method):
    return build_model(resolve_settings(method, "tiny").parts, class_count=2)


def list_addresses(model):
    return [x.data_ptr() for child in get_cacheable_trunk(model).children() for x in child.parameters()]


# `to("cpu:0")` copies each tensor, as a move to a GPU does.
@pytest.mark.parametrize("target", ["cpu:0", "meta", torch.float64])
def test_conversion_preserves_the_storage_of_other_models(method, target):
    model, other = build_tiny_model(method), build_tiny_model(method)
    storages = [x.untyped_storage() for x in other.parameters()]  # Prevents the reuse of their addresses.
    expected = list_addresses(other)
    assert list_addresses(model) == expected
    model.to(target)
    assert list_addresses(other) == expected
    assert {x.data_ptr() for x in storages} >= set(expected)


def test_concurrent_conversions_share_one_replica_that_a_new_model_leaves_unchanged(method):
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda _: build_tiny_model(method).double(), range(4)))
    expected = list_addresses(models[0])
    load_pretrained(build_tiny_model(method))
    assert [list_addresses(model) for model in models] == [expected] * 4
    assert {x.dtype for model in models for x in model.parameters()} == {torch.float64}


def test_converting_back_restores_the_original_and_frees_the_replica(method):
    model = build_tiny_model(method)
    expected = list_addresses(model)
    replica = weakref.ref(next(get_cacheable_trunk(model.double()).children()))
    assert list_addresses(model.float()) == expected
    gc.collect()
    assert replica() is None


def test_replica_computes_the_maps_of_its_source(method):
    trunk = get_cacheable_trunk(build_tiny_model(method))
    # This copy has no float32 replica, so `float` creates one.
    converted = copy.deepcopy(get_cacheable_trunk(build_tiny_model(method).double())).float()
    images = Images.of([torch.randint(256, (3, 64, 64), generator=torch.Generator().manual_seed(0)).byte()])
    torch.testing.assert_close(converted.compute_maps(images), trunk.compute_maps(images), rtol=0, atol=0)
