"""A fixed check of plain sense, which every bundled general model from version 3 on passes.

python training/sense.py MODEL prints each claim with its figures. The requests are model-written.
"""

import itertools
import sys
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import outlen

QUESTIONS = (
    "Explain how vaccines work.",
    "Why did the Bronze Age end?",
    "How do I get better at running?",
    "Write a short story about a lighthouse keeper.",
    "Compare renting and buying a home.",
    "What is the capital of Peru?",
    "Write a Python function that merges two sorted lists.",
    "Plan a week of dinners.",
)
STATED = (
    "Write a {}-word essay on tea",
    "Write an essay on tea (word count: {})",
    "Explain the tides in {:,} words.",
    "Write a poem of {} lines",
    "{} baby names with meanings",
    "count from 1 to {}",
)
DESCRIBED = (
    "I have {} rows in Excel. How do I sort them?",
    "My script has {} lines. Is that too many? Yes or no.",
    "Summarise this {} word essay in one sentence: tea is nice",
    "Here is my {}-word essay. Give it a title.",
    "I have a {}-word cover letter. Who should I address it to?",
    "Our thesis template is {} pages. Which font is usual?",
    "Which of the following {} names is Welsh?",
)
STILL_STATED = (
    "Write a story that has {} words.",
    "Describe Rome. It must have {} words.",
    "Describe Rome. It should be {} words.",
    "Can I have {} words on otters?",
)
NUMBERS = (*range(1, 130), *range(130, 1300, 37), 1750, 1775, 2222, 3000, 5250, 9999, 11000, 25000, 1_000_000)
BACKGROUND_CALLS = (
    "Generate a concise title summarizing the chat history.",
    "Generate 1-3 broad tags for it.",
    "Analyze the chat history to determine the necessity of generating search queries.",
)
_NOUNS = ("notes", "chats", "calendar_events", "knowledge_files", "automations", "tasks", "skills")
TOOLS = tuple(f"{verb}_{noun}" for noun in _NOUNS for verb in ("search", "view", "create", "update"))


class Claim(NamedTuple):
    says: str
    holds: bool
    tokens: list[float]


def _chat(question: str, tools: tuple[str, ...] = (), **options: Any) -> dict[str, Any]:
    offered = [{"type": "function", "function": {"name": name}} for name in tools]
    return {"messages": [{"role": "user", "content": question}], "tools": offered, **options}


def _tokens(model: outlen.Model, *requests: Any) -> list[float]:
    return [one.expected_tokens for one in model.predict_many(requests)]


def _rises(values: list[float]) -> bool:
    return all(later >= earlier * (1 - 1e-5) for earlier, later in itertools.pairwise(values))


def _numbers(model: outlen.Model) -> Iterator[Claim]:
    for wording in STATED:
        found = _tokens(model, *map(wording.format, NUMBERS))
        yield Claim(f"more never gives fewer: {wording}", _rises(found), found[9::35])
    for wording, words in itertools.product(STATED[:3], (300, 1775, 2222)):
        (found,) = _tokens(model, wording.format(words))
        yield Claim(f"about as long as it says: {wording.format(words)}", 0.8 < found / words < 2, [found])
    for prompt in (STATED[0].format(5250), STATED[0].format(11000), STATED[4].format(100), STATED[5].format(500)):
        said = model.predict(prompt)
        yield Claim(f"long: {prompt}", said.expected_tokens > 800, [said.expected_tokens])


def _descriptions(model: outlen.Model) -> Iterator[Claim]:
    for wording in DESCRIBED:
        found = _tokens(model, *map(wording.format, (40, 500, 2000, 3000)))
        yield Claim(f"not the answer's size: {wording}", max(found) < min(700, 2 * min(found)), found)
    for wording in STILL_STATED:
        found = _tokens(model, *map(wording.format, (100, 2000)))
        yield Claim(f"still the answer's size: {wording}", found[1] > max(1200, 4 * found[0]), found)


def _tools(model: outlen.Model) -> Iterator[Claim]:
    for tools, question in itertools.product((TOOLS, ("get_weather",)), QUESTIONS):
        bare, offered = _tokens(model, question, _chat(question, tools))
        yield Claim(f"{len(tools)} idle tools matter little: {question}", 0.75 < offered / bare < 1.33, [bare, offered])
    for question, tools in (("What's the weather in Oslo?", ("get_weather",)), ("Search my notes for tax tips", TOOLS)):
        found = _tokens(model, _chat(question, tools))
        yield Claim(f"a tool call is short: {question}", found[0] < 150, found)


def _kinds(model: outlen.Model) -> Iterator[Claim]:
    history = "<chat_history>\nUSER: Write a detailed 3000-word essay on tea.\nASSISTANT: Tea is old.\n</chat_history>"
    requests = {task: f"### Task:\n{task}\n{history}" for task in BACKGROUND_CALLS} | {
        "an editor's completion": {"prompt": "def merge(a, b):\n    ", "suffix": "\n    return merged\n"},
        "one line": {"prompt": QUESTIONS[0], "stop": ["\n"]},
    }
    for name, request in requests.items():
        said = model.predict(request)
        yield Claim(f"short: {name}", said.label == "short" and said.expected_tokens < 100, [said.expected_tokens])
    reminder = f"<system-reminder>\n{'Keep the list of tasks up to date. ' * 20}\n</system-reminder>"
    asked = ("Say hi", "Write a 2,000-word document on our release process.")
    found = _tokens(model, *(_chat(f"{reminder}\n{one}\n{reminder}", ("Read", "Write", "Bash")) for one in asked))
    yield Claim("an agent's reminders hide no question", found[0] < 200 and found[1] > 800, found)


def _thinking(model: outlen.Model) -> Iterator[Claim]:
    for greeting in ("hi", "Thanks!", "Good morning, how are you?"):
        said = model.predict(greeting, llm="qwen3:8b")
        yield Claim(f"not long with thinking: {greeting}", said.label != "long", [said.expected_tokens])
    for question in (*QUESTIONS, "Is 391 prime?", "hi", STATED[0].format(2000)):
        off, on = _tokens(model, _chat(question, think=False), _chat(question, think=True))
        yield Claim(f"thinking adds tokens: {question}", off + 30 < on < 2 * off + 1200, [off, on])
    efforts = _tokens(model, *(_chat("Is 391 prime?", think=effort) for effort in ("low", "medium", "high")))
    yield Claim("more effort takes longer", _rises(efforts) and efforts[2] > 2 * efforts[0], efforts)
    budgets = ({"type": "enabled", "budget_tokens": budget} for budget in (128, 1024, 16000))
    found = _tokens(model, *(_chat("Is 391 prime?", thinking=budget) for budget in budgets))
    yield Claim("a larger budget takes longer", _rises(found) and found[2] > 1.5 * found[0], found)


def _spelling(model: outlen.Model) -> Iterator[Claim]:
    for plain in ("How long do I steam rice?", "Résume l'été à Genève en 200 mots", "김치찌개 만드는 방법을 알려줘"):
        found = _tokens(model, plain, plain.replace(" ", "\u00a0"), unicodedata.normalize("NFD", plain), plain + "  \n")
        yield Claim(f"the same however it is typed: {plain}", len(set(found)) == 1, found)


def claims(model: outlen.Model) -> list[Claim]:
    checks = (_numbers, _descriptions, _tools, _kinds, _thinking, _spelling)
    return [claim for check in checks for claim in check(model)]


if __name__ == "__main__":
    checked = claims(outlen.load(sys.argv[1]))
    for one in checked:
        print("ok  " if one.holds else "FAIL", one.says, [round(tokens) for tokens in one.tokens])
    sys.exit(not all(one.holds for one in checked))
