"""The names that files give our options: other spellings, other tools' names, and BAAI's."""

import re

BAAI_DOCS = "docs/from-baai.md gives our name for each of BAAI's settings."

ALIASES = {
    "negative": "negative_prompt",
    "guidance_scale": "guidance",
    "cfg_scale": "guidance",
    "cfg": "guidance",
    "mask_image": "mask",
    # BAAI's configs
    "aspect_ratio": "aspect",
    "classifier_free_guidance": "guidance",
    "image_area": "area",
    "image_temperature": "temperature",
    "image_top_k": "top_k",
    "image_top_p": "top_p",
    "model_path": "model",
    "reference_image": "image",
    "save_path": "output",
    "task_type": "task",
    "tokenizer_path": "tokenizer",
    "vq_path": "vq",
}
# BAAI's settings that are no option here, or that several options replace.
BAAI_ONLY = (
    *("exp_name", "hf_device", "max_new_tokens", "prompts", "sampling_params", "save_to_proto"),
    *("special_tokens", "streaming", "template", "unc_prompt", "unconditional_type", "use_image"),
    *("vq_device", "vq_type"),
)
SIDES = ("width", "height", "target_width", "target_height")


def normalise(key: object) -> str:
    """`top_k` for `--top-k`, `Top K` or `topK`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(key).strip(" \t\n\xa0\u200b\ufeff-:"))
    return re.sub(r"[-\s]+", "_", words.lower())
