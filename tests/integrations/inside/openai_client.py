"""The real openai client, against our server."""

import openai
import pytest

from engine_io.llm import load_llm
from engine_io.serve import Server
from tests.integrations.namespace import setting
from tests.llm.oracle import greedy
from tests.llm.tiny import ids_of

HELLO = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "a 猫 🙂"}]


@pytest.fixture(scope="module")
def llm():
    with load_llm(setting("folder"), threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def client(llm):
    with (
        Server(llm, "org/tiny", port=0, api_key="secret") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret", max_retries=0) as client,
    ):
        yield client


def test_models(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("org/tiny").id] == ["org/tiny"]


def test_completions(client, llm):
    ask = {"model": "org/tiny", "prompt": ["a 猫 🙂", "hi"], "max_tokens": 30, "temperature": 0, "logprobs": 1}
    whole = client.completions.create(**ask)
    type(whole).model_validate(whole.to_dict())
    assert [each.text for each in whole.choices] == [llm.tokenizer.decode(greedy(ids_of(p), 30)) for p in ask["prompt"]]
    chunks = [chunk.choices[0] for chunk in client.completions.create(**ask, stream=True)]
    assert "".join(each.text for each in chunks if each.index == 0) == whole.choices[0].text


def test_chat(client, llm):
    ask = {"model": "org/tiny", "messages": HELLO, "max_completion_tokens": 30, "temperature": 0, "logprobs": True}
    whole = client.chat.completions.create(**ask, top_logprobs=2, extra_body={"ignore_eos": True})
    type(whole).model_validate(whole.to_dict())
    prompt = llm.tokenizer.chat([{"role": "system", "content": "Be brief."}, HELLO[1]])
    assert whole.choices[0].message.content == llm.tokenizer.decode(greedy(prompt, 30))
    with client.chat.completions.stream(**ask, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    message = streamed.choices[0].message
    assert (message.role, message.content) == ("assistant", whole.choices[0].message.content)
    assert streamed.usage.total_tokens == whole.usage.total_tokens == len(prompt) + 30
    assert streamed.usage.prompt_tokens_details.cached_tokens > 0


def test_each_streamed_choice_has_a_logprob_for_each_token(client):
    ask = {"model": "org/tiny", "messages": HELLO, "max_tokens": 3, "temperature": 0, "logprobs": True, "n": 2}
    with client.chat.completions.stream(**ask) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    assert [len(choice.logprobs.content) for choice in choices] == [3, 3]


def test_errors_become_the_clients_own(client):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="org/tiny", messages=HELLO, top_p=-1, stream=True)
    assert caught.value.param == "top_p"
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
