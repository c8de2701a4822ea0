"""Small random vision-language models, and pictures for them."""

import base64
import io

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

# It takes only lists, and moves a message's images to its front, as LLaVA's own does.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: "
    "{% for part in message.content | selectattr('type', 'equalto', 'image') %}<image>\n{% endfor %}"
    "{% for part in message.content | selectattr('type', 'equalto', 'text') %}{{ part.text }}{% endfor %}"
    "<end_of_utterance>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
SPECIAL = ["<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
LAYERS = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 4}
TOWER = LAYERS | {"hidden_size": 32, "image_size": 32, "patch_size": 4}
GRIDS = [[32, 64], [64, 32], [64, 64]]
ONE_TILE = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {text: number for number, text in enumerate(SPECIAL + alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=SPECIAL[0], chat_template=TEMPLATE
    )


def save_tiny_vision_model(folder, kind):
    """Returns transformers' own model and processor."""
    tokenizer = byte_tokenizer()
    text = LAYERS | {"model_type": "qwen2" if kind == "llava_next" else "llama", "num_key_value_heads": 2}
    text |= {"vocab_size": len(tokenizer), "max_position_embeddings": 1024, "eos_token_id": 0}
    if kind in ("idefics3", "smolvlm"):
        settings = {"vision_config": TOWER, "scale_factor": 2, "image_token_id": 1, "pad_token_id": 0}
        sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
        # SmolVLM's own processor adds only videos, for which it needs torchvision.
        processor = transformers.Idefics3Processor(
            transformers.Idefics3ImageProcessorPil(**sizes), tokenizer, image_seq_len=16
        )
        saved = transformers.SmolVLMImageProcessorPil(**sizes) if kind == "smolvlm" else None
    else:
        settings = {"vision_config": TOWER | {"model_type": "clip_vision_model"}, "image_token_index": 1}
        rows = {
            "patch_size": 4,
            "vision_feature_select_strategy": "default",
            "num_additional_image_tokens": 1,
        }
        saved = None
        if kind == "llava":
            images = transformers.CLIPImageProcessorPil(**ONE_TILE)
            processor = transformers.LlavaProcessor(images, tokenizer, **rows)
        elif kind == "llava-siglip":  # without a class token, and with features from two layers
            kind, full = "llava", {"vision_feature_select_strategy": "full"}
            settings |= full | {"vision_config": TOWER | {"model_type": "siglip_vision_model"}}
            settings["vision_feature_layer"] = [1, -1]
            images = transformers.SiglipImageProcessorPil(size=ONE_TILE["crop_size"])
            processor = transformers.LlavaProcessor(images, tokenizer, patch_size=4, **full)
        else:
            settings |= {"image_grid_pinpoints": GRIDS, "tie_word_embeddings": True}
            images = transformers.LlavaNextImageProcessorPil(**ONE_TILE, image_grid_pinpoints=GRIDS)
            processor = transformers.LlavaNextProcessor(images, tokenizer, **rows)

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, text_config=text, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for name, value in model.named_parameters():
        if "norm" in name and name.endswith("weight"):
            value.uniform_(0.5, 1.5)
        else:
            value.normal_(0, 0.3 if value.ndim == 1 else 1.3 / value[0].numel() ** 0.5)
        value.copy_(value.bfloat16())  # which the kernels hold exactly
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (saved or processor.image_processor).save_pretrained(folder)
    return model, processor


def noise(seed, width=50, height=30):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def data_uri(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()
