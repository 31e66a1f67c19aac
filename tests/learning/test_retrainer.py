import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from outlen.errors import OutlenError
from outlen.importing.read import iter_traces
from outlen.learning import background, retrainer
from outlen.learning.attempts import state_dir
from outlen.learning.background import learn_file
from outlen.learning.refresh import RefreshOptions
from outlen.protocols.replies.parser import Reply
from outlen.protocols.requests.shape import Shape
from outlen.proxy.notices import Notices
from outlen.proxy.options import ServeOptions
from outlen.proxy.queue.predicting import open_predicting
from outlen.release.promotion import rollback
from outlen.traces.record import Trace
from outlen.traces.store import TraceWriter, default_file, locked
from outlen.zoo.aliases import move_alias, move_if_unchanged
from outlen.zoo.index import Move
from outlen.zoo.stores.folder import Folder
from support.proxy import Backend, Running, chat, until
from support.toy import toy_version
from support.training import save, traffic
from support.zoo import add

ASK = Shape(prompt="x" * 10, context_chars=10, model="mine")
# Stands in for the child: it notes its options, and asks for so many more traces.
KEPT = """
import sys
open(sys.argv[1], "a").write(sys.stdin.readline())
print('{"domain": "chat", "outcome": "kept", "reason": "", "due_in": 300}')
"""


@pytest.fixture
def serving(tmp_path, monkeypatch):
    for name in ("POLL_S", "REST_S", "RETRY_S"):
        monkeypatch.setattr(retrainer, name, 0.02)
    monkeypatch.setattr("outlen.proxy.queue.predicting.FOLLOW_EVERY_S", 0.02)
    start, calls = toy_version(tmp_path / "start"), tmp_path / "calls"

    @contextmanager
    def serve(child=KEPT, learn=True, adapt=True, model=str(start), **recording):
        if child:
            monkeypatch.setattr(background, "CHILD", (sys.executable, "-S", "-c", child, str(calls)))
        options = ServeOptions(
            ["http://127.0.0.1:1"],
            model=model,
            learn=learn,
            adapt=adapt,
            domain="chat",
            **recording,
        )
        recorder, said = SimpleNamespace(path=learn_file("chat"), usable=0), []
        with open_predicting(options, recorder, Notices(said.append, said.append)) as predicting:

            def answer(tokens, times=1):
                for _ in range(times):
                    predicting.observe(ASK, predicting.predict(ASK), Reply("ok", output_tokens=tokens))
                    recorder.usable += 1

            def idle():
                until(lambda: not predicting.learning().refreshing)
                return calls.read_text().splitlines()

            yield SimpleNamespace(predicting=predicting, answer=answer, said=said, idle=idle, calls=calls)

    return serve


@pytest.mark.parametrize("adapt", [True, False])
def test_it_refreshes_as_traces_grow_and_sooner_on_drift(serving, adapt):
    with serving(adapt=adapt) as server:
        assert len(server.idle()) == 1
        server.answer(100, 300)
        assert ['"early":true' in call for call in server.idle()] == [False, False]

        def drifted():
            server.answer(100 if server.predicting.learning().due_in > 280 else 400)
            return len(server.idle()) > 2

        until(drifted)
        assert '"early":true' in server.idle()[2]
        assert server.predicting.predict(ASK).expected_tokens == pytest.approx(400 if adapt else 100, rel=0.2)


@pytest.mark.parametrize("adapt", [True, False])
def test_an_unknown_llm_is_named_once_and_scaled_only_when_adapting(serving, adapt):
    with serving(learn=False, adapt=adapt) as server:
        server.answer(300, 150)
        assert sum("knows nothing of the LLM 'mine'" in line for line in server.said) == 1
        assert server.predicting.predict(ASK).expected_tokens == pytest.approx(300 if adapt else 100, rel=0.05)


@pytest.mark.parametrize(
    ("child", "reason"),
    [
        ("import os; os.kill(os.getpid(), 9)", "signal 9"),
        ("print('junk')", "status 0"),
        ("import tempfile, time; tempfile.mkdtemp(); time.sleep(60)", "was stopped after"),
    ],
)
def test_a_child_that_fails_is_reported_and_leaves_nothing(serving, monkeypatch, tmp_path, child, reason):
    monkeypatch.setattr(background, "TIMEOUT_S", 0.5 if "sleep" in child else 60)
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    with serving(child) as server:
        first = until(lambda: server.predicting.learning().last)
        assert first.outcome == "failed" and reason in first.reason
        until(lambda: server.predicting.learning().last is not first, "another attempt")
        assert server.predicting.predict(ASK).expected_tokens == 100
    assert not os.listdir(tempfile.tempdir)


def first_promotion(zoo, version):
    move_if_unchanged(zoo, "chat", Move("production", version, None, "refresh"), zoo.index().listing("chat"))


def test_it_follows_promotions_and_rollbacks_and_survives_a_bad_model(serving, tmp_path, home):
    zoo = Folder(home / "zoo")
    with serving() as server:
        first_promotion(zoo, add(None, tmp_path / "learnt", name="chat", slope=20))
        until(lambda: server.predicting.predict(ASK).expected_tokens == 200)
    with serving() as server:
        assert server.predicting.learning().model == "chat:1"
    (zoo.root / "chat/1/text.onnx").write_bytes(b"")
    with serving() as server:
        assert server.predicting.model.name == "toy" and any("Starting without" in line for line in server.said)
        move_alias(zoo, "chat", add(None, tmp_path / "next", name="chat", slope=30), "staging")
        rollback("chat", "production")
        first_promotion(zoo, 2)
        until(lambda: server.predicting.model.version == 2)
        rollback("chat", "production")
        until(lambda: server.predicting.model.name == "toy")


@pytest.mark.parametrize("learn", [True, False])
@pytest.mark.parametrize("shared", [True, False])
def test_it_starts_from_the_bundled_model_whatever_the_zoo_holds(serving, tmp_path, monkeypatch, learn, shared):
    if shared:
        monkeypatch.setenv("OUTLEN_ZOO", str(tmp_path / "shared"))
    add(None, tmp_path / "own", name="general" if not shared else "other")
    with serving(learn=learn, model=None) as server:
        assert server.predicting.model.found.ref.startswith("bundled/general:")


@pytest.mark.parametrize(("retain", "left"), [(None, ["new", "imported"]), ("365d", ["old", "new", "imported"])])
def test_the_default_age_gives_way_to_a_stated_one_and_spares_what_was_not_recorded(serving, monkeypatch, retain, left):
    def trace(prompt, days, origin):
        time = (datetime.now(UTC) - timedelta(days=days)).isoformat()
        return Trace(prompt=prompt, output_tokens=1, time=time, origin=origin)

    monkeypatch.setattr("support.proxy.PATIENCE_S", 600)  # the child gives way to every other test
    rows = [trace("old", 40, "live"), trace("new", 20, "live"), trace("imported", 40, "import")]
    TraceWriter(learn_file("chat")).write_many(rows)
    with serving(child=None, retain=retain) as server:
        until(lambda: not server.predicting.learning().refreshing)
    assert [trace.prompt for trace in iter_traces([learn_file("chat")])] == left
    assert any("Deleted 1 old trace" in line for line in server.said) == (retain is None)


def test_a_deletion_is_logged_even_if_the_child_then_dies(serving):
    with serving("""import os; print('"Deleted 3 old traces"', flush=True); os.kill(os.getpid(), 9)""") as server:
        until(lambda: server.predicting.learning().last)
        assert "Deleted 3 old traces" in server.said


def test_without_the_train_extra_it_says_so_at_start(serving, monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    with pytest.raises(OutlenError, match="'train' extra"), serving():
        pass


def test_the_child_ends_with_its_server_even_while_it_is_stuck(tmp_path):
    state_dir("chat").mkdir(parents=True)
    scratch = Path(tempfile.mkdtemp(prefix=background.SCRATCH_PREFIX, dir=tmp_path))
    environment = os.environ | {"TMPDIR": str(scratch)}
    with (
        locked(state_dir("chat") / "lock"),
        subprocess.Popen(background.CHILD, stdin=subprocess.PIPE, env=environment) as child,
    ):
        child.stdin.write(msgspec.json.encode(RefreshOptions(domain="chat")) + b"\n")
        child.stdin.close()
        assert child.wait(60) == 1 and not scratch.exists()


@pytest.mark.real
def test_the_two_hundredth_trace_starts_it_and_a_restart_resumes(monkeypatch):
    monkeypatch.setattr("support.proxy.PATIENCE_S", 600)  # the child gives way to every other test
    default_file("chat").parent.mkdir(parents=True)
    save(default_file("chat"), traffic(199, model="m"))
    with Backend() as backend:
        command = ("serve", "--backend", backend.url, "--domain", "chat", "--learn")
        with Running(*command) as proxy:
            pending = proxy.send("/api/chat", chat("zib baran"))
            backend.next().finish()
            assert pending.answer().status == 200
            until(lambda: "Promoted chat:1" in proxy.log or "failed" in proxy.log)
            assert proxy.get("/health").json["model"] == "chat:1", proxy.log
        with Running(*command) as proxy:
            assert proxy.get("/health").json["model"] == "chat:1"
