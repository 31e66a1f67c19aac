"""All that outside programs can rely on, as a set of lines. `python -m support.surface` prints them."""

import inspect
import io
import json
import os
import re
import tempfile
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path

import typer

import outlen
from outlen.cli import app, main
from support.backends import fake_backend
from support.proxy import Running, chat
from support.training import save, traffic

MODULES = {
    "outlen": None,
    "outlen.features": None,
    "outlen.hints": None,
    "outlen.errors": ["OutlenError", "UsageError"],
    "outlen.predictor": ["Model", "Prediction", "load"],
    "outlen.following": ["Follower", "follow"],
    "outlen.training": ["train", "Run"],
}
GENERATING = ["/api/chat", "/api/generate", "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
GENERATING += ["/completion", "/completions", "/chat/completions", "/responses", "/infill"]
# Their keys are data: the names of features, files, libraries and so on.
DATA = {"training", "files", "libraries", "models", "domains", "kinds", "speeds", "llm", "versions", "source", "kind"}


def signature(name, function):
    with suppress(ValueError):  # C functions may have none
        for place, (argument, about) in enumerate(inspect.signature(function).parameters.items()):
            if about.kind is about.POSITIONAL_OR_KEYWORD:
                yield f"python {name} takes {argument} at {place}"
            if about.kind is not about.POSITIONAL_ONLY:
                yield f"python {name} takes {argument}"
            if about.default is not about.empty:
                yield f"python {name} defaults {argument} to {about.default!r}"
            elif about.kind not in (about.VAR_KEYWORD, about.VAR_POSITIONAL) and argument != "self":
                yield f"required {name} {argument}"


def python_names():
    for module_name, names in MODULES.items():
        module = import_module(module_name)
        for name in names or module.__all__:
            value, full = getattr(module, name), f"{module_name}.{name}"
            yield f"python {full}"
            if inspect.isfunction(value) or is_dataclass(value):
                yield from signature(full, value)
            for member, method in inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    yield from signature(f"{full}.{member}", method)
    model = outlen.load("general:1")
    with outlen.follow("general:1", interval=None) as follower:
        for kind, instance in (("Model", model), ("Follower", follower)):
            yield from (f"python {kind} has {name}" for name in dir(instance) if not name.startswith("_"))
    yield from (f"python Prediction has {field.name}" for field in fields(model.predict("Why?")))


def flags(command, name="outlen"):
    yield f"command {name}"
    for parameter in command.params:
        is_option = parameter.param_type_name == "option"
        if is_option:
            yield from (f"flag {name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
        if is_option and parameter.required:
            yield f"required {name.replace(' ', '.')} {parameter.opts[0]}"
    for inner, subcommand in getattr(command, "commands", {}).items():
        yield from flags(subcommand, f"{name} {inner}")


def keys(value, path, depth=3):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, path, depth)
    elif isinstance(value, dict) and depth:
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from keys(item, f"{path}.{key}", 0 if key in DATA and isinstance(item, dict) else depth - 1)


def printed(*args):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            main([*map(str, args), "--json"])
        except SystemExit as stopped:
            assert not stopped.code, err.getvalue()
    return json.loads(out.getvalue().splitlines()[0])


def json_keys(folder, backend):
    rows, fresh = save(folder / "a.jsonl", traffic(120, model="m")), save(folder / "b.jsonl", traffic(60, 1, model="m"))
    prompts, run = folder / "prompts.txt", folder / "run"
    prompts.write_text("Why?\nHow so?\n")
    served = ("--backend", backend.url, "--prompts", prompts)
    for name, args in {
        "collect-traces": (*served, "--domain", "d"),
        "import": (rows, "--out", folder / "imported.jsonl"),
        "traces": (rows,),
        "traces prune": ("--older-than", "30d"),
        "features": ("Why?",),
        "train": (rows, "--domain", "d", "--trials", 0, "--base", "general:1", "--out", run),
        "predict": (run, "Why?"),
        "evaluate": (run, fresh),
        "simulate": (run, fresh, "--requests", 200),
        "simulate --kv-tokens": (20000, run, fresh, "--requests", 100),
        "publish": (run,),
        "zoo list": (),
        "zoo show": ("d",),
        "zoo pull": ("d", "--out", folder / "pulled"),
        "zoo promote": ("d:1", "production", "--traces", fresh, "--force"),
        "zoo verify": ("d",),
        "zoo export": ("d", "--out", folder / "predictor.onnx"),
        "bench features": ("--seconds", 0.01, "--sizes", 64),
        "bench predict": ("--seconds", 0.01),
        "bench load": (*served, "--requests", 2, "--out", folder / "load"),
        "bench sweep": (*served, "--seconds", 0, "--max-concurrency", 2),
    }.items():
        yield from keys(printed(*name.split(), *args), f"json {name} ")


def server(folder, backend):
    with Running("serve", "--backend", backend.url, "--record", folder / "served.jsonl") as proxy:
        assert proxy.send("/api/chat", chat("Why?", "tiny", options={"num_predict": 9})).answer().status == 200
        yield from keys(proxy.get("/health").json, "json /health ")
        for name, labels in re.findall(r"^(outlen_\w+)(\S*)", proxy.get("/metrics").body.decode(), re.MULTILINE):
            yield f"metric {name}"
            yield from (f"metric {name} {label}" for label in re.findall(r'(\w+)="', labels))
        for route in ("/health", "/metrics", "/outlen/replicas/0/api/version"):
            if proxy.get(route).status == 200:
                yield f"route GET {route}"
        for route in GENERATING:
            before = proxy.metric("outlen_requests_total")
            asked = dict.fromkeys(("prompt", "input", "input_prefix"), "Why?")
            proxy.send(route, chat("Why?", "tiny", max_tokens=9, **asked)).answer()
            if proxy.metric("outlen_requests_total") > before:
                yield f"route POST {route} is queued"
        proxy.terminate()
        yield from keys(proxy.result(), "json serve ")


def tensors(run):
    for name, variant in json.loads((run / "manifest.json").read_text())["variants"].items():
        for tensor in (*variant["inputs"], *variant["outputs"]):
            yield f"tensor {name} {tensor['name']} {tensor['dtype']} {tensor['shape']}"


def surface(folder):
    with fake_backend() as backend:
        found = {*python_names(), *flags(typer.main.get_command(app)), *json_keys(folder, backend)}
        return found | {*server(folder, backend), *tensors(folder / "run")}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["OUTLEN_HOME"] = scratch
        print("\n".join(sorted(surface(Path(scratch)))))
