"""The folders of the newer media models: each has its real processor, on a small vocabulary."""

import json
from pathlib import Path

from safetensors.numpy import load_file, save_file

from .vocabularies import llama, qwen, template

SMALL = 12_000
"""The size of a vocabulary that is cut short, in a folder that is there for other things."""
_PARTS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ part.text if part.type == 'text' else IMAGE }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXTS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
_OMNI_BRACKETS = [(kind, end) for kind in ("vision", "audio") for end in ("bos", "eos")]
_OMNI_TEMPLATE = _PARTS.replace(
    "IMAGE",
    "'<|audio_bos|><|AUDIO|><|audio_eos|>' if part.type == 'audio' "
    "else '<|vision_bos|><|' + part.type | upper + '|><|vision_eos|>'",
)
_ONEVISION_TEMPLATE = _PARTS.replace("IMAGE", "'<' + part.type + '>\\n'")
_INTERNVL_MARKS = {"start_image_token": "<img>", "end_image_token": "</img>"}
_INTERNVL_MARKS |= {"context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"}
_INTERNVL_CONFIG = """
from transformers import PretrainedConfig, Qwen2Config


class ChatConfig(PretrainedConfig):
    model_type = "internvl_chat"

    def __init__(self, vision_config=None, llm_config=None, **options):
        self.vision_config = PretrainedConfig(**vision_config or {})
        self.llm_config = Qwen2Config(**llm_config or {})
        super().__init__(**options)

    def get_text_config(self, *_, **__):
        return self.llm_config
"""


def _with_parts(image_mark):
    """For a family of which no package here has the template."""
    return _PARTS.replace("IMAGE", json.dumps(image_mark))


def _ids(tokenizer, **tokens):
    return {name: tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}


def _special(*tokens):
    from tokenizers import AddedToken

    return [AddedToken(token, normalized=False, special=True) for token in tokens]


def qwen3_5(text):
    import transformers

    tokenizer = qwen(template("qwen3_5_think"), 3, size=SMALL)
    marks = {"image": "image_pad", "video": "video_pad"}
    marks |= {name: name for name in ("vision_start", "vision_end")}
    config = transformers.Qwen3_5Config(
        text_config=text | {"num_hidden_layers": 4},
        vision_config={"depth": 2},
        **_ids(tokenizer, **{f"{name}_token_id": f"<|{mark}|>" for name, mark in marks.items()}),
    )
    size = {"shortest_edge": 65536, "longest_edge": 16777216}
    images = transformers.Qwen2VLImageProcessor(size=size, patch_size=16)
    processor = transformers.Qwen3VLProcessor(
        images, tokenizer, transformers.Qwen3VLVideoProcessor(), tokenizer.chat_template
    )
    return "Qwen3_5ForConditionalGeneration", config, processor


def gemma4(text):
    import transformers

    marks = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>"}
    marks |= {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"}
    tokenizer = llama(
        template("gemma4"),
        _special("<|turn>", "<turn|>", "<|video|>"),
        SMALL,
        extra_special_tokens={f"{name}_token": mark for name, mark in marks.items()},
    )
    config = transformers.Gemma4Config(
        text_config=text,
        vision_config={"num_hidden_layers": 2, "default_output_length": 280},
        **_ids(tokenizer, **{f"{name}_token_id": marks[name] for name in ("boi", "eoi", "image")}),
    )
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        tokenizer.chat_template,
    )
    return "Gemma4ForConditionalGeneration", config, processor


def llama4(text):
    import transformers

    names = "image image_start image_end patch tile_x_separator tile_y_separator"
    names += " header_start header_end eot"
    tokenizer = llama(None, _special(*(f"<|{name}|>" for name in names.split())), SMALL)
    config = transformers.Llama4Config(
        text_config=text,
        vision_config={"image_size": 336, "num_hidden_layers": 2},
        **_ids(tokenizer, image_token_index="<|patch|>"),
    )
    processor = transformers.Llama4Processor(transformers.Llama4ImageProcessor(), tokenizer)
    tokenizer.chat_template = processor.chat_template  # transformers has Llama 4's own.
    return "Llama4ForConditionalGeneration", config, processor, tokenizer


def mistral3(text):
    import transformers

    marks = _special("[IMG]", "[IMG_BREAK]", "[IMG_END]", "[INST]", "[/INST]")
    tokenizer = llama(template("mistral_medium_3_5"), marks, SMALL)
    config = transformers.Mistral3Config(
        text_config=text | {"model_type": "mistral"}, **_ids(tokenizer, image_token_index="[IMG]")
    )
    images = transformers.PixtralImageProcessor(size={"longest_edge": 1540}, patch_size=14)
    processor = transformers.PixtralProcessor(images, tokenizer, 14, 2, tokenizer.chat_template)
    return "Mistral3ForConditionalGeneration", config, processor


def glm4_6v(text):
    import transformers

    marks = {"image": "image", "video": "video", "image_start": "begin_of_image"}
    marks |= {"image_end": "end_of_image", "video_start": "begin_of_video"}
    marks = {name: f"<|{mark}|>" for name, mark in (marks | {"video_end": "end_of_video"}).items()}
    turns = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
    tokenizer = qwen(template("glm5_3_flash"), 3, [*marks.values(), *turns], SMALL)
    rope = {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 1e4}
    config = transformers.Glm4vConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config={"depth": 2},
        **_ids(tokenizer, **{f"{name}_token_id": mark for name, mark in marks.items()}),
    )
    processor = transformers.Glm46VProcessor(
        transformers.Glm46VImageProcessor(size={"shortest_edge": 12544, "longest_edge": 9633792}),
        tokenizer,
        transformers.Glm46VVideoProcessor(),
        tokenizer.chat_template,
    )
    return "Glm4vForConditionalGeneration", config, processor


def internvl_hf(text):
    import transformers

    tokenizer = llama(
        _with_parts("<IMG_CONTEXT>\n"), size=SMALL, extra_special_tokens=_INTERNVL_MARKS
    )
    config = transformers.InternVLConfig(
        text_config=text | {"model_type": "qwen2"},
        **_ids(tokenizer, image_token_id="<IMG_CONTEXT>"),
    )
    size = {"height": 448, "width": 448}
    processor = transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessor(size=size, crop_to_patches=False),
        tokenizer,
        transformers.InternVLVideoProcessor(size=size),
        chat_template=tokenizer.chat_template,
    )
    return "InternVLForConditionalGeneration", config, processor


def write_internvl(path: Path, text):
    """In its maker's format, where the folder brings the code of its configuration."""
    qwen(_TEXTS, 2, ["<img>", "</img>", "<IMG_CONTEXT>"], SMALL).save_pretrained(path)
    (path / "configuration.py").write_text(_INTERNVL_CONFIG)
    config = {
        "architectures": ["InternVLChatModel"],
        "auto_map": {"AutoConfig": "configuration.ChatConfig"},
        "model_type": "internvl_chat",
        "dtype": "bfloat16",
        "llm_config": text | {"architectures": ["Qwen2ForCausalLM"]},
        "vision_config": {"image_size": 448, "patch_size": 14},
        "downsample_ratio": 0.5,
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "min_dynamic_patch": 1,
        "max_dynamic_patch": 12,
    }
    (path / "config.json").write_text(json.dumps(config))


def qwen2_5_omni(text):
    """It takes images, clips and sounds, and a clip together with its sound."""
    import transformers

    marks = {"image": "<|IMAGE|>", "video": "<|VIDEO|>", "audio": "<|AUDIO|>"}
    marks |= {f"{kind}_{end}": f"<|{kind}_{end}|>" for kind, end in _OMNI_BRACKETS}
    tokenizer = qwen(_OMNI_TEMPLATE, 2, marks.values(), SMALL)
    tokenizer._set_model_specific_special_tokens({f"{k}_token": v for k, v in marks.items()})
    rope = {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 1e6}
    ids = {f"{kind}_token_index": marks[kind] for kind in ("image", "video", "audio")}
    ids |= {f"{kind}_start_token_id": marks[f"{kind}_bos"] for kind in ("audio", "vision")}
    ids |= {f"{kind}_end_token_id": marks[f"{kind}_eos"] for kind in ("audio", "vision")}
    thinker = {"text_config": text | {"rope_parameters": rope}, **_ids(tokenizer, **ids)}
    processor = transformers.Qwen2_5OmniProcessor(
        transformers.Qwen2VLImageProcessor(),
        transformers.Qwen2VLVideoProcessor(),
        transformers.WhisperFeatureExtractor(feature_size=128),
        tokenizer,
        tokenizer.chat_template,
    )
    return "Qwen2_5OmniModel", transformers.Qwen2_5OmniConfig(thinker_config=thinker), processor


def write_kimi(path: Path, text):
    """Kimi K2.5, whose images vLLM calls "vision_chunk". vLLM brings the image processor."""
    import transformers

    marks = [f"<|media_{name}|>" for name in ("begin", "content", "pad", "end")]
    tokenizer = qwen(_with_parts("".join(marks)), 2, marks, SMALL)
    config = transformers.Kimi_K25Config(
        text_config=text | {"model_type": "deepseek_v3"},
        use_unified_vision_chunk=True,
        architectures=["KimiK25ForConditionalGeneration"],
        dtype="bfloat16",
        **_ids(tokenizer, image_token_id="<|media_pad|>"),
    )
    for part in (config, tokenizer):
        part.save_pretrained(path)
    sizes = {"patch_size": 14, "merge_kernel_size": 2, "temporal_merge_kernel_size": 4}
    limits = {"in_patch_limit": 4096, "patch_limit_on_one_side": 512, "fixed_output_tokens": None}
    limits |= {"in_patch_limit_each_frame": 1024, "in_patch_limit_video": None}
    colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    settings = {"media_proc_cfg": sizes | limits | colours}
    (path / "preprocessor_config.json").write_text(json.dumps(settings))


def write_onevision(path: Path, text):
    """It takes images and clips. With seeded weights, it is small enough to generate here."""
    import torch
    import transformers

    tokenizer = qwen(_ONEVISION_TEMPLATE, 2, ["<image>", "<video>"], SMALL)
    tower = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.LlavaOnevisionConfig(
        text_config=text | {"model_type": "qwen2", "vocab_size": len(tokenizer)},
        vision_config=tower
        | {"model_type": "siglip_vision_model", "image_size": 84, "patch_size": 14},
        image_grid_pinpoints=(grids := [[84, 84], [84, 168], [168, 84], [168, 168]]),
        **_ids(tokenizer, image_token_index="<image>", video_token_index="<video>"),
    )
    size = {"height": 84, "width": 84}
    processor = transformers.LlavaOnevisionProcessor(
        transformers.LlavaOnevisionImageProcessor(size=size, image_grid_pinpoints=grids),
        tokenizer,
        transformers.LlavaOnevisionVideoProcessor(size=size),
        num_image_tokens=36,
        vision_feature_select_strategy="full",
        chat_template=tokenizer.chat_template,
    )
    torch.manual_seed(0)
    _save_with_weights(transformers.LlavaOnevisionForConditionalGeneration(config), processor, path)


def write_qwen2_audio(path: Path, text):
    """It takes sounds. With seeded weights, it is small enough to generate here."""
    import torch
    import transformers

    marks = ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]
    tokenizer = qwen(_OMNI_TEMPLATE, 2, marks, SMALL)
    tower = dict(d_model=64, encoder_ffn_dim=64, encoder_layers=1, encoder_attention_heads=2)
    config = transformers.Qwen2AudioConfig(
        text_config=text | {"model_type": "qwen2", "vocab_size": len(tokenizer)},
        audio_config=tower,
        **_ids(tokenizer, audio_token_index="<|AUDIO|>"),
    )
    extractor = transformers.WhisperFeatureExtractor(feature_size=128)
    processor = transformers.Qwen2AudioProcessor(extractor, tokenizer, tokenizer.chat_template)
    torch.manual_seed(0)
    _save_with_weights(transformers.Qwen2AudioForConditionalGeneration(config), processor, path)


def _save_with_weights(model, processor, path):
    """The usual initial weights are so small that the answer would not depend on the media."""
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data.normal_(std=weight[0].numel() ** -0.5)
    model.save_pretrained(path)
    processor.save_pretrained(path)
    file = path / "model.safetensors"  # vLLM wants the names that published checkpoints have.
    weights = load_file(file).items()
    save_file(
        {k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in weights}, file
    )
