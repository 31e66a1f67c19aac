"""The bundled general model has plain sense. No wording here is among those that it was trained on."""

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import to_array

import outlen
from outlen.common.home import bundled
from outlen.model.graph.builder import Graph
from outlen.training.fit.variants import REQUEST
from outlen.zoo.manifest import Tensor

QUESTION = "Why did the Hanseatic League decline?"
TEXT = "The ferry was late again on Monday, so the market opened without fish and the cafe ran out of bread. "


@pytest.fixture(scope="module")
def model():
    return outlen.load("general", zoo=bundled("zoo"))


def chat(prompt, system=None, **options):
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": prompt}]
    return {"messages": messages, **options}


def tokens(model, /, *args, **options):
    return model.predict(chat(*args, **options)).expected_tokens


@pytest.mark.parametrize("greeting", ["Hello!!", "hey, you around?", "Good morning to you", "Thanks, bye"])
def test_a_greeting_gets_tens_of_tokens_and_is_never_long(model, greeting):
    assert 10 <= tokens(model, greeting) < 100
    for variant in model.manifest.variants:
        assert outlen.load(model.path, variant).predict(greeting).label != "long"


@pytest.mark.parametrize("words", [50, 300, 1000, 3000])
@pytest.mark.parametrize("wording", ["Put together a {}-word history of the bicycle", "I want {} words on owls."])
def test_a_stated_length_is_believed(model, wording, words):
    # In a new wording, a small size is overshot by up to about 130 tokens.
    assert tokens(model, wording.format(words)) == pytest.approx(1.3 * words, rel=0.5, abs=150)


def test_a_number_means_the_same_however_it_is_written(model):
    plain, *others = (tokens(model, f"Put together a {n}-word history of tea") for n in ("3000", "3,000", "3k"))
    assert others == pytest.approx([plain, plain], rel=0.2)


def test_a_summary_of_a_longer_text_is_longer(model):
    assert tokens(model, f"Summarise for me:\n{TEXT * 80}") > 1.3 * tokens(model, f"Summarise for me:\n{TEXT * 6}")


@pytest.mark.parametrize(
    "system",
    [
        "Your reply has to be exactly one word.",
        "Sort each message into history, science or other, and give only the label.",
        "You are a guard model. Respond only with ALLOW or BLOCK.",
    ],
)
def test_a_system_prompt_that_asks_for_a_label_is_obeyed(model, system):
    assert tokens(model, QUESTION, system) < 50


def test_an_ordinary_system_prompt_changes_little(model):
    assert 0.7 < tokens(model, QUESTION, "You're a cheerful museum guide called Ada.") / tokens(model, QUESTION) < 1.4


@pytest.mark.parametrize("ask", ["Would you translate this to Welsh?\n", "Proofread before I send it: "])
def test_a_translation_follows_the_size_of_its_input(model, ask):
    said = [tokens(model, ask + TEXT * times) for times in (1, 3, 10, 30)]
    assert said == sorted(said) and said[-1] > 5 * said[0]


def test_a_later_turn_follows_the_earlier_answers(model):
    def after(answer):
        turns = [("user", QUESTION), ("assistant", answer), ("user", "And what happened then?")]
        return model.predict([{"role": role, "content": text} for role, text in turns]).expected_tokens

    assert after(TEXT * 40) > 1.5 * after(TEXT * 2)


def test_thinking_adds_tokens_and_some_llms_think_unasked(model):
    def added(prompt, llm):
        return tokens(model, prompt, model=llm) - tokens(model, prompt, model=llm, think=False)

    assert 0 < added("Hello!!", "qwen3:8b") < added(QUESTION, "qwen3:8b") / 2
    assert added(QUESTION, "qwen3:8b") > 300
    assert added(QUESTION, "qwen3-coder:30b") == added(QUESTION, "llama3.1:8b") == 0


def test_the_request_features_are_those_that_it_was_trained_with(model):
    # Otherwise it would be a wrong base. To change them, add a FeatureSet with a new reader id.
    stored = {one.name: to_array(one) for one in onnx.load(model.path / "request.onnx").graph.initializer}
    g = Graph()
    output = Tensor(REQUEST.add_to(g, REQUEST.no_words), "float32", (1, len(REQUEST.names)))
    today = onnx.load_from_string(g.finish(REQUEST.spec.inputs, [output])).graph.initializer
    named = {one.name: to_array(one) for one in today if one.name.startswith(("value_", "gate_", "cue_"))}
    assert len(named) == 6
    assert all(np.array_equal(stored[name], table) for name, table in named.items())
