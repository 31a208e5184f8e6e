"""A plug-in that uses every extension point of the method contract, through public names only."""

from typing import ClassVar

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import masks_to_boxes, roi_align

from fsodbench.methods.contract import Boxes, ExternalModel, FewShotDetector, Rescorer
from fsodbench.methods.rcnn.detector import RCNN
from fsodbench.methods.rcnn.region_loss import RegionLoss
from fsodbench.methods.registry import Method, register, register_method


@register("detector", "trivial")
class TrivialRCNN(RCNN):
    pass


@register("detector", "weighted")
class WeightedRCNN(RCNN):
    def __init__(self, *parts, loss_weight: float = 2.0, **settings):
        super().__init__(*parts, **settings)
        self.loss_weight = loss_weight

    def loss(self, batch):
        return {name: self.loss_weight * term for name, term in super().loss(batch).items()}


@register("detector", "top_detection")
class TopDetectionRCNN(RCNN):
    def detect(self, images, memory):
        return [Boxes(x.boxes[:1], x.scores[:1], x.labels[:1]) for x in super().detect(images, memory)]


@register("detector", "staged")
class StagedRCNN(RCNN):
    """Records its hooks and steps in `events`. Its loss depends on what `start_stage` sets."""

    stages = ("base", "refine", "finetune")
    events: ClassVar[list] = []

    def __init__(self, *parts, **settings):
        super().__init__(*parts, **settings)
        self.register_buffer("finished_stage_count", torch.zeros(()))
        self.register_buffer("random_value", torch.zeros(()))

    def start_stage(self, stage):
        self.stage_name = stage.name
        self.random_value.uniform_()
        self.events.append(("start", stage.name, stage.data))

    def loss(self, batch):
        self.events.append(("step", self.stage_name, int(batch.step), len(batch.support.class_names)))
        return super().loss(batch)

    def finish_stage(self, stage):
        self.finished_stage_count += 1
        self.events.append(("finish", stage.name, stage.data))


@register("region_loss", "auxiliary")
class AuxiliaryClassifier(RegionLoss):
    """A second classifier of the foreground regions, with batch norm and one weight row per class."""

    def __init__(self, width, classes, *, weight: float = 0.5):
        super().__init__(width, classes)
        self.weight = weight
        self.norm = nn.BatchNorm1d(width)
        self.rows = nn.Parameter(torch.zeros(classes, width))

    def add_classes(self, classes):
        self.rows = nn.Parameter(F.pad(self.rows, (0, 0, 0, classes - len(self.rows))))

    def forward(self, regions):
        is_foreground = regions.valid & (regions.labels < len(self.rows))
        logits = F.linear(self.norm(regions.vectors), self.rows)
        terms = F.cross_entropy(logits, regions.labels * is_foreground, reduction="none")
        total = (terms * regions.ious * is_foreground).sum()
        return {"auxiliary": self.weight * total / is_foreground.sum().clamp(min=1)}


def compute_mean_colours(pixels, boxes):
    return roi_align(pixels[None].to(boxes) / 255, [boxes], 1, aligned=True).flatten(1)


@register("rescorer", "colour")
class ColourRescorer(Rescorer):
    """Blends each score with the similarity of its box's mean colour to that of its class's shots."""

    def __init__(self, *, weight: float = 0.5):
        super().__init__()
        self.weight = weight

    def encode(self, support):
        shots = zip(support.crops.load_originals(), support.source_boxes.view(-1, 1, 4), strict=True)
        colours = torch.cat([compute_mean_colours(pixels, box) for pixels, box in shots])
        return {"colours": colours.view(len(support.labels), -1, 3).mean(dim=1)}

    def forward(self, detections, image, memory):
        (pixels,) = image.load_originals()
        assert tuple(pixels.shape[1:]) == tuple(image.original_sizes[0])
        ways = (detections.labels[:, None] == memory.labels).int().argmax(dim=1)
        differences = compute_mean_colours(pixels, detections.boxes) - memory.rescorer["colours"][ways]
        scores = torch.lerp(detections.scores, 1 - differences.abs().mean(dim=1), self.weight)
        return Boxes(detections.boxes, scores, detections.labels)


class TextModel(ExternalModel):
    """Like a model of another library, it has no modules until it is loaded."""

    pretraining = "text-model-1"

    def load_pretrained(self):
        self.network = nn.Conv2d(3, 3, 1, bias=False)
        nn.init.dirac_(self.network.weight)

    def forward(self, pixels, class_name):
        """The box of the brightest pixels of one channel, and a score that encodes the name's length."""
        channel = self.network(pixels[None].float())[0, len(class_name) % 3]
        box = masks_to_boxes((channel >= 0.8 * channel.max())[None])[0] + torch.tensor([0, 0, 1, 1])
        return box, torch.tensor(len(class_name) / 16)


@register("detector", "open_vocabulary")
class OpenVocabularyDetector(FewShotDetector):
    stages = ()
    uses_support = False
    allows_zero_shots = True

    def __init__(self):
        super().__init__()
        self.text_model = TextModel()

    def detect(self, images, memory):
        names = [memory.class_names[label] for label in memory.labels.tolist()]
        detections = []
        for pixels in images.load_originals():
            outputs = [self.text_model(pixels, name) for name in names]
            boxes, scores = map(torch.stack, zip(*outputs, strict=True))
            order = scores.argsort(descending=True, stable=True)
            detections.append(Boxes(boxes[order], scores[order], memory.labels[order]))
        return detections


for kind in ("trivial", "weighted"):
    register_method(Method(kind, detector=kind, fusion="product"))
register_method(Method("staged", detector="staged", settings={"refine": {"data": "base", "steps": 2}}))
register_method(Method("open_vocabulary", detector="open_vocabulary"))
register_method(Method("top_detection", detector="top_detection", settings={"stages": ["base"]}))
