import asyncio

import numpy as np
import pytest

import engine_io as eio
from engine_io.llm import Sampling, tensors
from tests.llm.oracle import greedy, prompt_of

PROMPT = prompt_of(7)
SAID = list(greedy(PROMPT, 6))
REQUEST = {"input_ids": np.array([PROMPT], np.int32), "request_output_len": np.array([[6]], np.int32)}


def answer(llm, **more):
    return (
        tensors.submit(llm, {**REQUEST, "exclude_input_in_output": True, **more})
        .result()["output_ids"]
        .numpy()[0, 0]
        .tolist()
    )


def test_the_response_holds_the_prompt_and_the_answer_as_the_specs_say(llm):
    response = tensors.submit(llm, eio.TensorMap({**REQUEST, "return_log_probs": np.array([[True]])})).result()
    assert response["output_ids"].numpy().tolist() == [[PROMPT + SAID]]
    assert response["sequence_length"].numpy().tolist() == [[13]]
    logprobs = [each.logprob for each in llm.submit(PROMPT, Sampling(max_tokens=6, logprobs=0)).result().logprobs]
    assert response["output_log_probs"].numpy()[0, 0] == pytest.approx(logprobs, abs=1e-4)
    assert response["cum_log_probs"].item() == pytest.approx(sum(logprobs), abs=1e-3)
    for name, spec in tensors.OUTPUTS.items():
        assert (response[name].dtype, len(response[name].shape)) == (spec.dtype, len(spec.shape))


def test_rows_have_their_own_lengths_and_are_padded(llm):
    request = {"input_ids": [PROMPT, PROMPT], "input_lengths": [7, 2], "request_output_len": [[6], [3]], "pad_id": -1}
    response = tensors.submit(llm, request).result().numpy()
    assert response["output_ids"].tolist() == [[PROMPT + SAID], [[*PROMPT[:2], *greedy(PROMPT[:2], 3), *[-1] * 8]]]
    assert response["sequence_length"].tolist() == [[13], [5]]


def test_stopping_and_banning(llm):
    assert answer(llm, input_ids=PROMPT, request_output_len=6) == SAID
    assert answer(llm, end_id=SAID[3]) == SAID[:3]
    assert answer(llm, stop_words_list=[[1, *SAID[1:3], 0], [1, 3, -1, -1]]) == SAID[:3]
    assert answer(llm, bad_words_list=[[[SAID[0]], [1]]])[0] != SAID[0]


def test_sampling_is_greedy_until_a_setting_asks_for_more(llm):
    assert answer(llm, runtime_top_k=1, runtime_top_p=0.0, seed=3) == SAID
    sampled = llm.submit(PROMPT, Sampling(max_tokens=6, temperature=1, top_k=40, seed=3, ignore_eos=True)).result()
    assert answer(llm, runtime_top_k=40, random_seed=np.array([3], np.uint64)) == list(sampled.tokens) != SAID


@pytest.mark.parametrize("streaming", [True, False])
def test_iterating_streams_when_asked(llm, streaming):
    job = tensors.submit(llm, {**REQUEST, "streaming": streaming})

    async def collect():
        return [response async for response in job]

    for responses in (asyncio.run(collect()), list(job)):
        got = [response["output_ids"].numpy()[0, 0].tolist() for response in responses]
        assert got == ([[token] for token in SAID] if streaming else [PROMPT + SAID])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"request_output_len": None}, '"request_output_len" is missing'),
        ({"temprature": 1.0}, 'did you mean "temperature"'),
        ({"input_ids": [1.5]}, "expected INT32, got float"),
        ({"input_ids": [[[1]]]}, r"got \(1, 1, 1\)"),
        ({"input_ids": np.zeros((0, 3), np.int32)}, "one or more rows"),
        ({"temperature": [1.0, 1.0]}, "expected 1 rows, got 2"),
        ({"input_lengths": 8}, "input_lengths: expected a whole number from 0 to 7"),
        ({"beam_width": 4}, "beam_width: only 1"),
        ({"runtime_top_p": -1.0}, "runtime_top_p: expected"),
        ({"end_id": 259}, "end_id"),
        ({"stop_words_list": [[1, 2], [3, -1]]}, "rising offsets"),
        ({"input_ids": [[1], [2]], "streaming": True}, "streaming: expected one row"),
    ],
)
def test_a_bad_request_names_the_tensor(llm, change, message):
    with pytest.raises(eio.EngineIOError, match=message):
        tensors.submit(llm, {**REQUEST, **change})


def test_one_bad_row_cancels_those_before_it(load, stepper):
    llm = load()
    with pytest.raises(eio.ArgumentError):
        tensors.submit(llm, {"input_ids": [[5], [999]], "request_output_len": 200})
    stepper.step()
    assert (llm.stats().cancelled, llm.stats().running) == (1, 0)


def test_an_answer_that_was_cut_short_is_an_error(load, stepper):
    job = tensors.submit(load(), REQUEST)
    stepper.step()
    job.cancel()
    stepper.step()
    with pytest.raises(eio.EngineError, match="cancelled"):
        job.result()
