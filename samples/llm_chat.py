"""A chat in the terminal. Each turn starts from the cache that the last one left.

engine-io export HuggingFaceTB/SmolLM2-135M-Instruct -o smol
python samples/llm_chat.py smol
"""

import sys

from engine_io.llm import Sampling, load_llm

with load_llm(sys.argv[1], slots=1) as llm:
    messages = []
    print("Type a message; end the input to leave.")
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        generation = llm.submit(llm.tokenizer.chat(messages), Sampling(max_tokens=200))
        for chunk in generation:
            print(chunk.text, end="", flush=True)
        messages.append({"role": "assistant", "content": generation.result().text})
        print(f"\n[{generation.cached_tokens} of {len(generation.prompt)} prompt tokens came from the cache]")
