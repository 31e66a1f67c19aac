import dataclasses
import json
import pickle
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import outlen
from outlen.common.home import bundled
from outlen.evaluation.metrics import kendall_tau
from outlen.importing.read import read_prompts
from outlen.model.prediction import OUTPUTS
from outlen.protocols.requests.shape import Shape
from outlen.zoo.manifest import Scales
from support.engines import native_version
from support.toy import toy_version

ESSAY = "Write a detailed essay on the history of lighthouses"
QUESTIONS = [row.prompt for row in read_prompts(bundled("datasets") / "recipes" / "prompts.jsonl")]


@pytest.fixture(scope="module", params=["text", "lexical19"])
def model(request):
    return outlen.load("general", variant=request.param, zoo=bundled("zoo"))


def test_a_prediction_is_frozen_and_has_plain_values(model):
    said = model.predict(ESSAY)
    assert list(json.loads(json.dumps(dataclasses.asdict(said)))) == OUTPUTS
    assert said.expected_tokens > model.predict("What is the capital of Peru?").expected_tokens
    with pytest.raises(dataclasses.FrozenInstanceError):
        said.label = "short"


@given(st.text(st.characters(), max_size=300) | st.binary(max_size=300) | st.just("\ud800 a \udfff" * 200_000))
def test_any_text_gets_a_sound_prediction(model, text):
    said = model.predict(text)
    assert 0 < said.expected_tokens <= said.p90_tokens < 1e6
    assert sum(said.probabilities) == pytest.approx(1, abs=1e-5)


def test_a_lone_surrogate_counts_as_the_replacement_character(model):
    assert model.predict("Why\ud800") == model.predict("Why\ufffd")


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from([500, 1100, 12_000, 32_768, 33_000, 200_000]), st.booleans())
def test_a_prompt_cut_to_the_window_gives_the_same_answer(seed, size, ascii_only):
    model, rng = outlen.load("recipes", "text"), random.Random(seed)
    pieces = QUESTIONS if ascii_only else [*QUESTIONS[:9], "请写一篇文章。", "Напиши план 🙂"]
    prompt = " ".join(rng.choices(pieces, k=size // 10))[:size]
    data, window = prompt.encode(), model.manifest.variants["text"].window
    cut = data[: window.head] + data[window.head :][-window.tail :]
    session = onnxruntime.InferenceSession(model.path / "text.onnx")
    for fed in (data, cut):
        expected = session.run(["expected_tokens"], {"utf8": np.frombuffer(fed, np.uint8)})[0].item()
        assert model.predict(prompt).expected_tokens == model.predict(data).expected_tokens
        assert model.predict(data).expected_tokens == pytest.approx(expected, rel=1e-4)


def test_many_threads_get_their_own_answers(model):
    alone = [model.predict(question) for question in QUESTIONS]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(model.predict, QUESTIONS * 5)) == alone * 5


def test_messages_and_requests_are_read_for_their_last_user_text(model):
    parts = [{"type": "image_url", "image_url": {"url": "data:,"}}, {"type": "text", "text": ESSAY}]
    messages = [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None},
        {"role": "user", "content": parts},
    ]
    for request in (messages, messages[-1], {"messages": messages}, {"prompt": ESSAY}, {"input": messages, "model": 7}):
        assert model.predict(request) == model.predict(ESSAY)
    assert model.predict([]) == model.predict(messages[:1]) == model.predict("")


@pytest.mark.parametrize("request_", [None, 7, ["one prompt", "another"], {"text": "Hi"}])
def test_what_is_not_a_request_is_refused(model, request_):
    with pytest.raises(outlen.OutlenError, match="prompt"):
        model.predict(request_)


def test_a_token_cap_clamps_every_output(model):
    free = model.predict(ESSAY)
    assert model.predict(ESSAY, max_tokens=50) == outlen.Prediction("short", (1, 0, 0), 50, 50)
    assert model.predict(ESSAY, max_tokens=50).median_tokens == 50
    assert model.predict({"prompt": ESSAY, "options": {"num_predict": 50}}).expected_tokens == 50
    assert model.predict(ESSAY, max_tokens=-1) == model.predict(ESSAY, max_tokens=10**6) == free
    capped = model.predict(ESSAY, max_tokens=500)
    assert capped.probabilities == pytest.approx((free.probabilities[0], 1 - free.probabilities[0], 0), abs=1e-6)


def test_scales_apply_only_when_a_request_names_them(tmp_path):
    scales = Scales(llm={"meta-llama/Llama-3.1-8B-Instruct": 2.0}, thinking_on=5.0)
    model = outlen.load(toy_version(tmp_path / "toy", scales=scales))
    plain, thinking = model.predict("x" * 15), model.predict("x" * 15, llm="llama3.1:8b", thinking=True)
    assert (plain.label, plain.expected_tokens) == ("short", 150)
    assert (thinking.expected_tokens, thinking.p90_tokens) == (1500, 3000)
    assert thinking.probabilities[0] < 0.05 < plain.probabilities[0]
    assert model.predict("x" * 15, llm="another", thinking=False) == plain
    assert model.predict("x" * 15, llm="llama3.1:8b", scale=5) == thinking


@pytest.mark.parametrize(
    ("template", "least"),
    [
        ("Reply using the notes.\n\n<context>\n{notes}\n</context>\n\n<user_query>\n{question}\n</user_query>\n", 0.75),
        ("Read the excerpts, then help the user.\n\n{notes}\n\nQuestion: {question}\nYour answer:", 0.75),
        ("These pages came up in a search.\n\n{notes}\n\n{question}", 0.3),
        ("{question}\n\nBackground:\n{notes}", 0.3),
    ],
)
def test_a_question_in_a_retrieval_template_is_ranked_by_the_question(template, least):
    model, rng = outlen.load("general"), random.Random(0)
    # Other questions are the hardest kind of retrieved text to ignore.
    wrapped = [template.format(notes=" ".join(rng.sample(QUESTIONS, 50)), question=q) for q in QUESTIONS]
    bare, inside = ([model.predict(prompt).expected_tokens for prompt in some] for some in (QUESTIONS, wrapped))
    assert kendall_tau(inside, bare) > least


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("秘鲁的首都是哪里？", "请写一篇关于灯塔历史的长文章"),
        ("페루의 수도는 어디야?", "등대의 역사에 대한 에세이를 자세히 써줘"),
        ("Кто построил этот маяк?", "Напиши подробную статью об истории маяков"),
        ("¿Cuál es la capital de Perú?", "Escribe un ensayo sobre la historia de los faros"),
    ],
)
def test_general_orders_other_languages(short, long):
    model = outlen.load("general")
    assert 2 * model.predict(short).expected_tokens < model.predict(long).expected_tokens


def test_general_reads_the_size_of_a_stated_length():
    model = outlen.load("general")
    said = [model.predict(f"Explain how tides work in {n} words") for n in (50, 300, 2000)]
    assert 1.3 * said[0].expected_tokens < said[1].expected_tokens < said[2].expected_tokens / 1.3
    assert (said[0].label, said[2].label) == ("short", "long")


def test_a_damaged_file_and_an_unknown_variant_are_refused(tmp_path):
    folder = shutil.copytree(outlen.load("general").path, tmp_path / "copy")
    (folder / "text.onnx").write_bytes(b"not a model")
    with pytest.raises(outlen.OutlenError, match="damaged"):
        outlen.load(folder, "text")
    with pytest.raises(outlen.OutlenError, match="no variant 'words'"):
        outlen.load(folder, "words")


def test_importing_loads_nothing_heavy_and_predicting_needs_no_extra():
    code = (
        "import sys, outlen; assert not {'numpy', 'onnxruntime'} & set(sys.modules); outlen.load().predict('Hi');"
        "assert not {'xgboost', 'sklearn', 'scipy', 'onnx', 'mlflow', 'aiohttp', 'typer'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_command_prints_a_line_for_each_prompt_in_order(cli, tmp_path):
    toy, path = toy_version(tmp_path / "toy"), tmp_path / "prompts.jsonl"
    path.write_text('{"prompt": "four"}\n{"prompt": ""}\n{"prompt": "\\u001b[2J", "max_tokens": 9}\n')
    result = cli("predict", toy, "--input", path, "--json")
    assert [json.loads(line)["expected_tokens"] for line in result.out.splitlines()] == [40, 1, 9]
    assert str(toy) in result.err
    assert "\x1b" not in cli("predict", toy, "--input", path).out
    assert list(cli("predict", "general", "", "--json").json) == OUTPUTS
    assert cli("predict", toy).code == cli("predict", toy, "a", "--variant", "b").code == 2


def test_the_command_reads_whole_requests_and_names_an_unknown_llm_once(cli, tmp_path):
    folder, path = native_version(tmp_path / "version"), tmp_path / "chats.jsonl"
    chat = [
        {"role": "system", "content": "You are a coding agent."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello. " * 99, "output_tokens": 200},
        {"role": "user", "content": ESSAY},
        {"role": "assistant", "content": "No.", "output_tokens": 2},
    ]
    llms = ["mystery:7b", "Mystery-7B-AWQ", "llama3.1:8b"]
    path.write_text("".join(json.dumps({"messages": chat, "model": llm}) + "\n" for llm in llms))
    result = cli("predict", folder, "--input", path, "--variant", "request", "--json")
    model = outlen.load(folder)
    wanted = [model.predict(chat[:end], llm=llm).expected_tokens for llm in llms for end in (2, 4)]
    assert [json.loads(line)["expected_tokens"] for line in result.out.splitlines()] == wanted
    assert wanted[1] != model.predict(ESSAY).expected_tokens
    assert result.err.count("knows nothing") == 1 and "mystery:7b" in result.err and "native engine" in result.err


def test_the_benchmark_times_each_engine_beside_the_trees(cli, tmp_path):
    result = cli("bench", "predict", native_version(tmp_path / "version"), "--seconds", 0.01, "--json").json
    rows = {(row["name"], row["bytes"]): row for row in result["rows"]}
    trees, ours = rows["paper recipe, trees alone", 1024], rows["request, the C call alone", 1024]
    assert ours["share_of_trees"] == pytest.approx(ours["p50_us"] / trees["p50_us"])
    assert {("request", 1_000_000), ("text", 1024), ("request, on ONNX Runtime", 1024)} <= set(rows)


@pytest.mark.parametrize("variant", ["text", "lexical19"])
@pytest.mark.parametrize("ref", ["general:1", "code:1", "recipes:1"])
def test_version_1_models_predict_what_the_first_release_did(ref, variant):
    model = outlen.load(ref, variant)
    for line in (Path(__file__).parents[1] / "fixtures" / "predictions-821c0a9.jsonl").read_bytes().splitlines():
        case = json.loads(line)
        label, chances, *lengths = case["predictions"][f"{ref} {variant}"]
        said = model.predict(case["request"], **case["options"])
        assert said.label == label
        # Processors differ in the last bit of a float32.
        assert [*said.probabilities, said.expected_tokens, said.p90_tokens] == pytest.approx(chances + lengths, 1e-4)


def test_predict_many_takes_any_sequence(model):
    alone = [model.predict(question, max_tokens=300) for question in QUESTIONS[:5]]
    for kind in (list, tuple, iter, np.array, lambda some: pd.Series(some, index=[9, 7, 5, 3, 1])):
        assert model.predict_many(kind(QUESTIONS[:5]), max_tokens=300) == alone
    assert model.predict_many([]) == []
    for wrong, cause in [
        (ESSAY, "use predict"),
        (pd.Series({"prompt": ESSAY, "model": "m"}), "one row"),
        (pd.Series([ESSAY, None]), "Item 1"),
    ]:
        with pytest.raises(outlen.OutlenError, match=cause):
            model.predict_many(wrong)


def test_a_pickled_model_needs_no_folder(model, tmp_path):
    folder = shutil.copytree(outlen.load("recipes").path, tmp_path / "copy")
    loaded = outlen.load(folder, model.variant)
    data, seen = pickle.dumps(loaded), loaded.trained_on(QUESTIONS)
    shutil.rmtree(folder)
    again = pickle.loads(pickle.dumps(pickle.loads(data)))
    assert again.predict(ESSAY) == loaded.predict(ESSAY)
    assert any(seen) and again.trained_on([Shape(prompt=question.upper()) for question in QUESTIONS]) == seen


def test_a_model_knows_its_llms_by_any_spelling(tmp_path):
    model = outlen.load(toy_version(tmp_path / "toy", scales=Scales(llm={"meta-llama/Llama-3.1-8B-Instruct": 2.0})))
    assert model.knows_llm("llama3.1:8b-instruct-q4_K_M") and not model.knows_llm("llama3.1:70b")


def test_thinking_adds_tokens_when_asked_for_or_usual_for_the_llm(tmp_path):
    scales = Scales(llm={"qwen3:8b": 2.0}, thinking_tokens=400.0, thinks_by_default={"qwen3": True})
    model = outlen.load(toy_version(tmp_path / "toy", scales=scales))
    usual = model.predict("x" * 15, llm="Qwen/Qwen3-8B")
    assert (usual.expected_tokens, usual.p90_tokens) == (1100, 2200) and usual.probabilities[2] > 0.4
    assert model.predict("x" * 15, llm="qwen3:8b", thinking=False).expected_tokens == 300
    assert model.predict("x" * 15, thinking=True, max_tokens=600).expected_tokens == 550
