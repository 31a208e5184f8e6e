"""Tiny `transformers` detectors with random weights, saved as checkpoint directories."""

import string

import torch
import transformers as hf

LABELS = ("person", "airplane", "couch", "car", "truck", "toaster")
_IMAGE_SIZE = {"size": {"shortest_edge": 64, "longest_edge": 96}}
_TRANSFORMER = {"d_model": 32, "num_queries": 12, "encoder_layers": 1, "decoder_layers": 2}
_TRANSFORMER |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "dropout": 0.0, "init_std": 0.2}
_ENCODER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def _build_resnet_config():
    return hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_indices=[1, 2])


def _build_detr():
    config = hf.DetrConfig(
        backbone_config=_build_resnet_config(), id2label=dict(enumerate(LABELS)), **_TRANSFORMER
    )
    return hf.DetrForObjectDetection(config), hf.DetrImageProcessor(**_IMAGE_SIZE)


def _build_deformable_detr():
    """It has sigmoid scores, and heads that its decoder layers share."""
    config = hf.DeformableDetrConfig(
        backbone_config=_build_resnet_config(),
        id2label=dict(enumerate([*LABELS, *string.ascii_lowercase[:6]])),
        num_feature_levels=2,
        **_TRANSFORMER,
    )
    return hf.DeformableDetrForObjectDetection(config), hf.DeformableDetrImageProcessor(**_IMAGE_SIZE)


def _build_owlv2():
    tokens = ["!", *string.ascii_lowercase, *(f"{x}</w>" for x in string.ascii_lowercase + "*")]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    tokenizer = hf.CLIPTokenizer({x: i for i, x in enumerate(tokens)}, [], pad_token="!", model_max_length=16)
    config = hf.Owlv2Config(
        text_config=_ENCODER | {"vocab_size": len(tokens), "max_position_embeddings": 16},
        vision_config=_ENCODER | {"image_size": 64, "patch_size": 16},
        projection_dim=32,
    )
    model = hf.Owlv2ForObjectDetection(config)
    for parameter in (*model.class_head.parameters(), *model.box_head.parameters()):
        torch.nn.init.normal_(parameter, std=0.1)  # The default saturates every score.
    return model, hf.Owlv2Processor(hf.Owlv2ImageProcessor(size={"height": 64, "width": 64}), tokenizer)


def _build_grounding_dino():
    tokens = [f"[unused{index}]" for index in range(1030)]  # The model has BERT's ids of the special tokens.
    tokens[0], tokens[100:104], tokens[1012] = "[PAD]", ["[UNK]", "[CLS]", "[SEP]", "[MASK]"], "."
    tokens += ["cat", "traffic", "light", "dog", "##s"]
    config = hf.GroundingDinoConfig(
        backbone_config=_build_resnet_config(),
        text_config=hf.BertConfig(vocab_size=len(tokens), **_ENCODER),
        num_feature_levels=2,
        max_text_len=10,
        **_TRANSFORMER | {"init_std": 0.02},
    )
    tokenizer = hf.BertTokenizer({token: index for index, token in enumerate(tokens)})
    model = hf.GroundingDinoForObjectDetection(config)
    torch.nn.init.constant_(model.model.decoder.layer_norm.weight, 0.1)  # The default saturates every score.
    return model, hf.GroundingDinoProcessor(hf.GroundingDinoImageProcessor(**_IMAGE_SIZE), tokenizer)


BUILDERS = {
    "detr": _build_detr,
    "deformable_detr": _build_deformable_detr,
    "owlv2": _build_owlv2,
    "grounding_dino": _build_grounding_dino,
}


def write_checkpoint(directory, architecture, seed=0):
    """Returns the model, in evaluation mode, and its processor."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model, processor = BUILDERS[architecture]()
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model.eval(), processor
