"""TFA: plain fine-tuning of a cosine classifier, without supports (Wang et al., 2020)."""

from fsodbench.methods.config.recipes import merge_tables
from fsodbench.methods.rcnn.head import COSINE_HEAD
from fsodbench.methods.rcnn.paper_settings import TFA_FPN, tabulate_schedules
from fsodbench.methods.registry import Method, register_method

_PAPER = {
    "base": {"parts": {"head": {"cosine_scale": None}}},
    "finetune": tabulate_schedules([4000, 8000, 12_000, 20_000, 40_000], [3000, 7000, 11_000, 18_000, 36_000])
    | {"warmup_steps": 10},
}

register_method(
    Method(
        "tfa",
        detector="rcnn",
        settings={"head": COSINE_HEAD, "finetune": {"frozen": ["backbone", "rpn", "regions"]}},
        recipes={"paper": merge_tables(TFA_FPN, _PAPER)},
    )
)
