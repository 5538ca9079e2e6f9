"""python examples/grpo.py [MODEL [STEPS [PROMPT...]]]

GRPO: the engine draws a group of pictures, and a LoRA learns to favour the better ones of each
group. It needs the `train` extra, and writes the adapter `grpo` and the plot grpo.png.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from torch.utils.checkpoint import checkpoint

from emu_gen import Pipeline, Request, load_qwen3

MODEL = sys.argv[1] if len(sys.argv) > 1 else "demo"
STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else 50
PROMPTS = sys.argv[3:] or ["a red circle", "a blue square", "a green triangle", "a purple circle"]
GROUP, HELD_OUT, LEARNING_RATE, CLIP, KL_WEIGHT = 8, 32, 1e-3, 0.2, 0.2

qwen, pipeline = load_qwen3(MODEL), Pipeline.load(MODEL)  # Each holds a copy of the weights.
first_code = qwen.config.first_code
if qwen.device.type != "cpu":
    qwen.gradient_checkpointing_enable()
torch.manual_seed(0)
policy = get_peft_model(qwen, LoraConfig(r=8, target_modules="all-linear")).train()  # alters qwen
optimiser = torch.optim.Adam(policy.parameters(), LEARNING_RATE)


def reward(image):
    """1 if the coloured pixels are centred 30% from the top and the left, and less elsewhere."""
    places = np.argwhere(np.asarray(image).min(2) < 140) / (image.height, image.width)
    return 1 - float(np.linalg.norm(places.mean(0) - 0.3)) if len(places) else 0.0


def sample(prompts, seeds):
    """Draws from the policy that is trained: the plain softmax over the codebook, with no text."""
    plain = {"guidance": 1, "temperature": 1, "top_k": qwen.config.vocab_size, "top_p": 1}
    plain |= {"lag": "off", "aspect": "1:1", "max_text_tokens": 0, "logprobs": True}
    requests = [Request(prompts[seed % len(prompts)], seed=seed, **plain) for seed in seeds]
    results = pipeline.generate_all(requests)
    return results, torch.tensor([reward(result.images[0]) for result in results])


def log_probabilities(result):
    """Of each code, since all other tokens were forced. Logits exist for 256 codes at a time."""

    def of_chunk(states, codes):
        logits = states @ qwen.lm_head.weight[first_code:].T
        return -torch.nn.functional.cross_entropy(logits.float(), codes, reduction="none")

    ids = torch.tensor(result.prompt_tokens + result.tokens, device=qwen.device)
    states = qwen.model(ids[None, :-1], use_cache=False).last_hidden_state[0]
    codes = ids[1:] - first_code
    chunks = zip(states[codes >= 0].split(256), codes[codes >= 0].split(256), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


def loss_of(result, advantage):
    with torch.no_grad(), policy.disable_adapter():
        base = log_probabilities(result)
    now = log_probabilities(result)
    sampled = now.new_tensor(result.logprobs)[now.new_tensor(result.tokens) >= first_code]
    ratio = (now - sampled).exp()  # It is 1 but for rounding, unless a group is used twice.
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    divergence = (base - now).exp() - (base - now) - 1  # from the base, which keeps shapes whole
    return (KL_WEIGHT * divergence - gain).mean()


curve, pictures = {}, {}
for step in range(STEPS + 1):
    if step % 10 == 0 or step == STEPS:
        results, rewards = sample(PROMPTS, range(HELD_OUT))
        curve[step], pictures[step] = rewards.mean().item(), [one.images[0] for one in results]
        print(f"step {step}: held-out reward {curve[step]:.3f}", flush=True)
    if step < STEPS:
        seeds = [HELD_OUT + step * GROUP + index for index in range(GROUP)]
        results, rewards = sample([PROMPTS[step % len(PROMPTS)]], seeds)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        for result, advantage in zip(results, advantages.tolist(), strict=True):
            (loss_of(result, advantage) / GROUP).backward()  # One picture at a time saves memory.
        optimiser.step()
        optimiser.zero_grad()
        pipeline.set_adapters([(policy.peft_config["default"], get_peft_model_state_dict(policy))])

policy.save_pretrained("grpo")
top, bottom = plt.figure(figsize=(7, 4.6), layout="constrained").subfigures(2)
top.add_subplot(xlabel="step", ylabel="held-out reward").plot([*curve], [*curve.values()])
bottom.suptitle("The same seeds before and after")
shown = pictures[0][:8] + pictures[STEPS][:8]
for axes, image in zip(bottom.subplots(2, 8).flat, shown, strict=True):
    axes.imshow(image)
    axes.set(xticks=[], yticks=[])
plt.savefig("grpo.png")
