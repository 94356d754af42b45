"""Ranks sentences by their likeness to the first, with the MiniLM model beside this file. Needs tritonclient[http].

mkdir -p models && cp -r samples/triton/minilm models/
hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx tokenizer.json --local-dir models/minilm/1
tritonserver --model-repository models --http-address 127.0.0.1 --grpc-address 127.0.0.1 --allow-metrics false
python samples/triton/embed.py models/minilm/1/tokenizer.json "A cat sleeps." "Rates rose." "A kitten naps."
"""

import sys

import numpy as np
import tritonclient.http as triton
from tokenizers import Tokenizer

tokenizer_file, *sentences = sys.argv[1:]
tokenizer = Tokenizer.from_file(tokenizer_file)  # it pads each sentence to one length
if hasattr(tokenizer, "compile"):  # from version 1 on
    tokenizer = tokenizer.compile()
encodings = [tokenizer.encode(sentence) for sentence in sentences]
inputs = []
for name, field in ("input_ids", "ids"), ("attention_mask", "attention_mask"), ("token_type_ids", "type_ids"):
    array = np.array([getattr(encoding, field) for encoding in encodings], np.int64)
    inputs.append(triton.InferInput(name, array.shape, "INT64").set_data_from_numpy(array))

with triton.InferenceServerClient("127.0.0.1:8000") as client:
    embeddings = client.infer("minilm", inputs).as_numpy("embedding")
for likeness, sentence in sorted(zip(embeddings @ embeddings[0], sentences, strict=True), reverse=True):
    print(f"{likeness:5.2f} {sentence}")
