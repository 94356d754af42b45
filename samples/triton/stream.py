"""Streams a language model's answer from Triton, under TensorRT-LLM's tensor names. Needs tritonclient[grpc].

engine-io export HuggingFaceTB/SmolLM2-135M-Instruct -o smol
engine-io triton smol -o models
tritonserver --model-repository models --http-address 127.0.0.1 --grpc-address 127.0.0.1 --allow-metrics false
python samples/triton/stream.py smol/tokenizer.json "The capital of France is"
"""

import sys
from queue import SimpleQueue

import numpy as np
import tritonclient.grpc as triton
from tokenizers import Tokenizer
from tritonclient.utils import np_to_triton_dtype

tokenizer = Tokenizer.from_file(sys.argv[1])
if hasattr(tokenizer, "compile"):  # from version 1 on
    tokenizer = tokenizer.compile()
request = {
    "input_ids": np.int32([tokenizer.encode(sys.argv[2]).ids]),
    "request_output_len": np.int32([[24]]),
    "end_id": np.int32([[tokenizer.token_to_id("<|im_end|>")]]),
    "streaming": np.array([[True]]),
}
inputs = [
    triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
    for name, array in request.items()
]

responses, tokens, shown = SimpleQueue(), [], 0
with triton.InferenceServerClient("127.0.0.1:8001") as client:
    client.start_stream(lambda result, error: responses.put((result, error)))
    client.async_stream_infer("smol", inputs, enable_empty_final_response=True)
    while True:
        result, error = responses.get()
        if error:
            sys.exit(str(error))
        if result.get_response().parameters["triton_final_response"].bool_param:
            break
        tokens += result.as_numpy("output_ids").ravel().tolist()
        text = tokenizer.decode(tokens).rstrip("\ufffd")  # the rest of a character may be in the next token
        print(text[shown:], end="", flush=True)
        shown = len(text)
print()
