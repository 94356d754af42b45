"""Run by the peers' interpreter: reference.py CHECKPOINT QUESTION, where QUESTION and the answer are JSON.

For each of `jobs`, (prompt ids, count), the greedy tokens and their log-probabilities; for `messages`, the chat's ids.
"""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, question = sys.argv[1], json.loads(sys.argv[2])
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
answer = {"tokens": [], "logprobs": []}
for prompt, count in question["jobs"]:
    ids, cache, tokens, logprobs = prompt, None, [], []
    for _ in range(count):
        with torch.no_grad():
            output = model(torch.tensor([ids]), past_key_values=cache, use_cache=True)
        best = output.logits[0, -1].log_softmax(0).max(0)
        ids, cache = [best.indices.item()], output.past_key_values
        tokens += ids
        logprobs.append(best.values.item())
    answer["tokens"].append(tokens)
    answer["logprobs"].append(logprobs)
if question["messages"]:
    chat = AutoTokenizer.from_pretrained(folder).apply_chat_template(question["messages"], add_generation_prompt=True)
    answer["chat"] = chat["input_ids"]
print(json.dumps(answer))
