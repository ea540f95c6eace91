"""Fine-tunes GPT-2 on one sentence, with fused MLPs and a loss that never holds the logits.

Needs `transformers`, and downloads the model.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from cutlass_fuse.nn import fuse_model, linear_cross_entropy

name = "openai-community/gpt2"
device = "cuda" if torch.cuda.is_available() else "cpu"
model = fuse_model(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)).to(device)
text = "An epilogue is what a matrix product does with its result before storing it."
tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(device)

model.requires_grad_(False)
optimizer = torch.optim.Adam(model.transformer.h[-1].requires_grad_().parameters(), 3e-4)
for step in range(5):
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        hidden = model.base_model(tokens[:, :-1]).last_hidden_state
        loss = linear_cross_entropy(hidden, model.lm_head.weight, tokens[:, 1:])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
