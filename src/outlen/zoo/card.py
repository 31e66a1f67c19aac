"""The model card, written from the manifest alone."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from outlen.common.display import Table
from outlen.zoo.manifest import HASHES, Manifest, Scores, Tensor

CONTENDERS = {
    "request": "request",
    "text": "text",
    "lexical19": "lexical19",
    "base": "baseline: the base model",
    "general": "baseline: bundled/general",
    "prompt_length": "baseline: prompt length",
    "paper_recipe": "baseline: the paper recipe",
}
SCORE_HEADINGS = ("", "Kendall's tau", "95% interval", "Pair accuracy", "Balanced accuracy", "p90 coverage")

# An underscore inside a word means nothing to Markdown, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]|~#${}]|(?<![^\W_])_|_(?![^\W_])")
_LIST_MARK = re.compile(r"^(\d*)([-+.)])(?=[ -]|$)")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def one_line(value: object) -> str:
    """A value as one line of printable text."""
    return "".join(char for char in " ".join(str(value).split()) if char.isprintable()).strip()


def plain(value: object) -> str:
    """One line of Markdown that shows the value and does nothing else."""
    return _MARKUP.sub(r"\\\g<0>", one_line(value)).translate(_ENTITIES)


def paragraph(text: str) -> str:
    """Like `plain`, for the start of a line, where a dash or a number would begin a list."""
    return _LIST_MARK.sub(r"\1\\\2", plain(text))


def purpose(description: str) -> str:
    """A description's first sentence."""
    return description.partition(". ")[0].rstrip(".")


def tau(manifest: Manifest, contender: str | None = None) -> float | None:
    """The held-out tau of a variant or a baseline, or by default of the default variant. None if it has none."""
    return manifest.metrics.get(contender or manifest.default_variant, {}).get("tau")


def figure(score: float | None) -> str:
    """A score with two decimals, or a dash if there is none."""
    return "-" if score is None else f"{score:.2f}"


def score_rows(manifest: Manifest) -> list[tuple[str, ...]]:
    """The held-out scores under SCORE_HEADINGS: the variants, then the baselines."""

    def row(name: str, scores: Scores) -> tuple[str, ...]:
        interval = scores.get("tau_interval")
        return (
            CONTENDERS.get(name, name) + (" (default)" if name == manifest.default_variant else ""),
            figure(scores.get("tau")),
            " to ".join(map(figure, interval)) if interval else "-",
            figure(scores.get("pair_accuracy")),
            figure(scores.get("balanced_accuracy")),
            figure(scores.get("p90_coverage")),
        )

    names = dict.fromkeys((*CONTENDERS, *manifest.metrics))
    return [row(name, manifest.metrics[name]) for name in names if name in manifest.metrics]


def benchmark_table(models: Sequence[tuple[str, Mapping[str, float]]]) -> Table | None:
    """Models side by side, from each one's name and `Manifest.benchmarks`. None if none has such scores."""
    tests = list(dict.fromkeys(test for _, scores in models for test in scores))
    rows = [[name, *(figure(scores.get(test)) for test in tests)] for name, scores in models if scores]
    return Table("Tau within each LLM on common test sets", ("Model", *tests), rows) if rows else None


def beats_baselines(manifest: Manifest, variant: str | None = None) -> bool:
    """Whether a variant's held-out tau is above both chance and prompt length's."""
    ours = tau(manifest, variant)
    return ours is not None and ours > max(tau(manifest, "prompt_length") or 0.0, 0.0)


def baseline_warning(manifest: Manifest) -> str | None:
    """A warning if chance or sorting by the prompt's length would do as well as this model."""
    if beats_baselines(manifest):
        return None
    ours, length = tau(manifest), tau(manifest, "prompt_length") or 0.0
    if ours is None:
        return "This model has no held-out score, so nothing shows that it beats prompt length."
    if ours <= 0:
        return f"This model orders held-out rows no better than chance (tau {ours:.3f}). Collect more traces."
    scores = manifest.metrics[manifest.default_variant]
    if (interval := scores.get("tau_interval")) and length < interval[1]:
        return (
            f"The {scores['rows']:,} held-out rows are too few to show that this model beats prompt length: its tau is "
            f"{ours:.2f} against {length:.2f}, which is within sampling error. Collect more traces to find out."
        )
    return (
        f"This model does not beat prompt length on held-out rows (tau {ours:.3f} against {length:.3f}). "
        "Its token counts are calibrated, but it orders requests no better than their size does."
    )


def variant_worth(manifest: Manifest, variant: str) -> tuple[str, str | None]:
    """What one variant is worth, for someone who takes only that one, and a warning if it is no use."""
    ours, length, default = tau(manifest, variant), tau(manifest, "prompt_length"), manifest.default_variant
    if ours is None:
        return f"{variant} has no held-out score.", f"Nothing shows that {variant} beats prompt length."
    worth = f"On held-out rows, {variant} has a tau of {ours:.2f}, and prompt length {figure(length)}."
    if variant != default:
        worth += f" The default variant, {default}, has {figure(tau(manifest))}."
    if beats_baselines(manifest, variant):
        return worth, None
    return worth, (
        f"The {variant} variant of {manifest.name} does not beat sorting by the prompt's length. "
        "Train on your own traces, or use another variant."
    )


def sample_warning(manifest: Manifest) -> str | None:
    """A warning if the model was trained on a bundled sample."""
    if not manifest.data.sample:
        return None
    return f"This model was trained on the bundled sample of {manifest.domain}, and not on traces of your own LLM."


def all_warnings(manifest: Manifest) -> list[str]:
    """Everything that a user of this model should be warned of."""
    return [text for text in (sample_warning(manifest), baseline_warning(manifest), *manifest.warnings) if text]


def facts(manifest: Manifest) -> list[tuple[str, str]]:
    """What the model was trained on, and how."""
    data, training, (short, long) = manifest.data, manifest.training, manifest.thresholds
    rows = {
        "Domain": manifest.domain,
        "Licence": manifest.license,
        "Trained": manifest.created,
        "Answers from": ", ".join(manifest.source_llms) or "an LLM that the traces do not name",
        "Classes": f"short is under {short} tokens, long is {long} or more",
    }
    if data.rows:
        rows["Rows"] = f"{data.rows:,}, of which {data.test_rows:,} were held out ({data.split} split)"
        rows["Class shares"] = "{:.0%} short, {:.0%} medium, {:.0%} long".format(*data.class_shares)
        rows["Answer length"] = (
            f"mean {data.mean_tokens:.0f} tokens, median {data.median_tokens:.0f}; {data.censored_share:.0%} cut off"
        )
    scales = {"thinking on": manifest.scales.thinking_on, "thinking off": manifest.scales.thinking_off}
    scales = manifest.scales.llm | {name: scale for name, scale in scales.items() if scale != 1}
    rows["Length scales"] = ", ".join(f"{name} x{scale:.2f}" for name, scale in scales.items())
    if manifest.scales.thinking_tokens:
        rows["Thinking adds"] = f"{manifest.scales.thinking_tokens:.0f} tokens, times the LLM's scale"
    thinkers = [start or "any other LLM" for start, thinks in manifest.scales.thinks_by_default.items() if thinks]
    rows["Thinks unasked"] = ", ".join(thinkers)
    rows["Data fingerprint"] = data.fingerprint
    for key in ("method", "base", "seed", "trials"):
        if training.get(key) is not None:
            rows[key.capitalize()] = str(training.get(key))
    rows["MLflow run"] = manifest.mlflow_run or ""
    rows["Libraries"] = ", ".join(f"{name} {version}" for name, version in manifest.libraries.items())
    return [(key, value) for key, value in rows.items() if value]


def signature(tensors: Iterable[Tensor]) -> str:
    """Tensors as the card shows them, such as `utf8 uint8 [L]`."""
    return ", ".join(f"{tensor.name} {tensor.dtype} [{','.join(map(str, tensor.shape))}]" for tensor in tensors)


def render_card(manifest: Manifest) -> str:
    """The text of a version's README.md."""
    ref = manifest.name if manifest.version is None else f"{manifest.name}:{manifest.version}"
    blocks = [
        _front_matter(manifest),
        f"# {plain(ref)}",
        paragraph(manifest.description),
        "Predicts from a request how many tokens an LLM's answer will have, so that a scheduler can serve short "
        "requests first. Order a queue by `expected_tokens`, and never use a prediction as a token limit.",
        *_section("Warnings", _bullets(all_warnings(manifest))),
    ]
    if manifest.metrics:
        blocks += _section(
            "Scores on held-out rows",
            table(SCORE_HEADINGS, score_rows(manifest)),
            "Tau compares the predicted order with the true one: 0 is chance and 1 is perfect. Pair accuracy is the "
            "share of (short, long) pairs in the right order, with ties counted half. Balanced accuracy is the mean "
            "recall of the classes. p90 coverage is the share of answers within `p90_tokens`.",
        )
    if manifest.benchmarks:
        rows = [(name, figure(score)) for name, score in manifest.benchmarks.items()]
        blocks += _section("Scores on public test sets", table(("Test set", "Tau within each LLM"), rows))
    general = "Another LLM, system prompt or kind of traffic gives other lengths. Check with `outlen evaluate`."
    blocks += _section("Weaknesses", f"{_bullets(manifest.weaknesses)}\n- {general}".lstrip())
    blocks += _section("Training", table(("", ""), facts(manifest)))
    blocks += _section("Credits", _bullets(manifest.credits))
    blocks += _section("Privacy", _privacy(manifest))
    blocks += _section("Files", table(("File", "Bytes", "SHA-256"), _file_rows(manifest)))
    blocks += _section("Loading it", *_loading(manifest, ref))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _front_matter(manifest: Manifest) -> str:
    """The YAML that Hugging Face reads at the top of a card."""

    def quoted(text: str) -> str:
        return json.dumps(one_line(text), ensure_ascii=False)  # a JSON string is a YAML string too

    lines = ["library_name: onnx", "tags: [outlen, output-length-prediction, llm-scheduling]"]
    if manifest.license:
        lines.append(f"license: {quoted(manifest.license)}")
    if (score := tau(manifest)) is not None:
        lines += [
            "model-index:",
            f"- name: {quoted(manifest.name)}",
            "  results:",
            "  - task: {type: text-classification, name: Output length prediction}",
            f"    dataset: {{type: outlen-traces, name: {quoted(f'Held-out traces of {manifest.domain}')}}}",
            f"    metrics: [{{type: kendall_tau, name: Kendall's tau, value: {score:.3f}}}]",
        ]
    return "\n".join(["---", *lines, "---"])


def _privacy(manifest: Manifest) -> str:
    text = "These files hold none of the training prompts or system prompts, though word weights can hint at terms and "
    text += "tool names that several conversations shared. "
    if HASHES in manifest.files:
        return text + (
            f"`{HASHES}` has a 32-bit hash of each, so that `outlen evaluate` can leave them out. "
            "It also lets anyone test whether a prompt that they know was trained on."
        )
    return text + "They hold no hashes of them either. Those stay on the machine that trained the model."


def _file_rows(manifest: Manifest) -> list[tuple[str, ...]]:
    return [(name, f"{file.size:,}", file.sha256) for name, file in manifest.files.items()]


def _loading(manifest: Manifest, ref: str) -> list[str]:
    variants = [(v.file, v.feature_set, signature(v.inputs), signature(v.outputs)) for v in manifest.variants.values()]
    call = '"path/to/this/folder"' if manifest.version is None else f'"{ref}", zoo="path/or/address/of/the/zoo"'
    return [
        "The ONNX files are in this folder, beside this card. Each stands alone and runs on ONNX Runtime from any "
        "language; `vectors.json` has requests and the outputs to expect.",
        table(("File", "Feature set", "Input", "Outputs"), variants),
        f'```python\nimport outlen\n\nmodel = outlen.load({call})\nmodel.predict("Explain how tides work")\n```',
    ]


def _section(title: str, *blocks: str) -> list[str]:
    return [f"## {title}", *blocks] if any(blocks) else []


def _bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {paragraph(item)}" for item in items)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], cell: Callable[[str], str] = plain) -> str:
    """A Markdown table. `cell` turns each text into Markdown."""
    lines = [map(cell, headings), ["---"] * len(headings), *(map(cell, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
