import shutil
from contextlib import suppress

import pytest

import outlen
from outlen.errors import OutlenError
from outlen.zoo.resolve import resolve
from outlen.zoo.stores import web
from support.zoo import add, faulty_web, forge, nginx, reply, tree


@pytest.fixture
def zoo(tmp_path):
    add(tmp_path / "www/zoo", tmp_path / "a", alias="production")
    return tmp_path / "www/zoo"


@pytest.fixture
def server(zoo):
    with faulty_web(zoo) as server:
        yield server


@pytest.mark.real
def test_every_command_on_nginx_and_then_offline(cli, tmp_path, zoo):
    add(zoo, tmp_path / "b", slope=20)
    add(zoo, tmp_path / "c", name="other")
    with nginx(zoo.parent, tmp_path / "nginx") as root:
        url = f"{root}/moved/zoo/"
        assert len(cli("zoo", "list", "--zoo", url, "--json").json["models"]) == 3
        assert cli("zoo", "verify", "--zoo", url, "--json").json["ok"]
        assert cli("zoo", "show", "toy", "--zoo", url, "--json").json["version"] == 2
        assert cli("zoo", "pull", "toy@production", "--zoo", url, "--out", tmp_path / "out").code == 0
        assert tree(tmp_path / "out") == tree(zoo / "toy/1")
        assert "read-only" in cli("publish", tmp_path / "a", "--zoo", url).err
        assert "read-only" in cli("zoo", "promote", "toy:2", "production", "--zoo", url).err
        assert "There is no zoo at" in cli("zoo", "list", "--zoo", root).err

    assert [outlen.load(ref, zoo=url).version for ref in ("toy", "toy:1", "toy@production")] == [2, 1, 1]
    assert outlen.load("toy", zoo=url, variant="lexical19").predict("four").expected_tokens == 80
    pulled = cli("zoo", "pull", "toy", "--zoo", url, "--out", tmp_path / "out")
    assert pulled.code == 0 and "cached copy" in pulled.err
    assert len(cli("zoo", "list", "--zoo", url, "--json").json["models"]) == 2
    assert "no copy of other in the cache" in cli("zoo", "show", "other", "--zoo", url).err
    assert cli("zoo", "verify", "--zoo", url).code == 1


def test_a_cached_version_costs_one_request_and_no_write(server, home):
    resolve("toy", server.url)
    server.requests.clear()
    before = {path: path.stat().st_mtime_ns for path in home.rglob("*")}
    resolve("toy", server.url)
    assert [path for path, _ in server.requests] == ["/index.json"]
    assert {path: path.stat().st_mtime_ns for path in home.rglob("*")} == before


@pytest.mark.parametrize("file", ["text.onnx", "manifest.json", "../../index.json"])
def test_a_damaged_cache_is_filled_again(server, file):
    (resolve("toy", server.url).path / file).write_bytes(b"junk")
    assert outlen.load("toy", zoo=server.url).predict("x").expected_tokens == 10


def test_a_damaged_cache_is_refused_offline(server):
    (resolve("toy", server.url).path / "text.onnx").write_bytes(b"junk")
    server.faults["index.json"] = reply(503)
    with pytest.raises(OutlenError, match="damaged"):
        outlen.load("toy", zoo=server.url)


def test_a_zoo_that_was_started_again_is_not_served_from_the_cache(server, tmp_path, zoo):
    resolve("toy:1", server.url)
    shutil.rmtree(zoo)
    add(zoo, tmp_path / "b", slope=20)
    assert outlen.load("toy:1", zoo=server.url).predict("x").expected_tokens == 20


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (reply(200, b"half", Content_Length=500), "stopped 496 bytes early"),
        (reply(200, b"other bytes"), "text.onnx is damaged"),
        (reply(404), "text.onnx is missing"),
        (reply(403), "OUTLEN_ZOO_TOKEN"),
        (reply(302, Location="text.onnx"), "redirects more than"),
    ],
)
def test_a_failed_download_leaves_nothing(cli, server, tmp_path, home, fault, cause):
    server.faults["text.onnx"] = fault
    result = cli("zoo", "pull", "toy", "--zoo", server.url, "--out", tmp_path / "out")
    assert result.code == 1 and cause in result.err
    assert not (tmp_path / "out").exists() and not tree(home)


def test_an_alias_keeps_its_cached_version_until_the_new_one_is_whole(server, tmp_path, zoo):
    resolve("toy@production", server.url)
    add(zoo, tmp_path / "b", alias="production", slope=20)
    resolve("toy:1", server.url)  # sees the new index, and must not forget the alias
    server.faults["text.onnx"] = reply(200, b"half", Content_Length=500)
    found = resolve("toy@production", server.url)
    assert found.manifest.version == 1 and "cannot be reached" in found.describe()
    server.faults.clear()
    assert resolve("toy@production", server.url).manifest.version == 2


def test_a_refusal_is_not_taken_for_being_offline(server):
    resolve("toy", server.url)
    server.faults["index.json"] = reply(401)
    with pytest.raises(OutlenError, match="HTTP 401"):
        resolve("toy", server.url)


@pytest.mark.parametrize(
    "name", ["../../../escape", "/escape", "a/b", "..\\escape", "C:escape", "NUL", "Manifest.json"]
)
def test_a_manifest_cannot_write_outside_its_folder(cli, server, tmp_path, zoo, name):
    name = f"{tmp_path}{name}" if name.startswith("/") else name
    forge(zoo, lambda manifest: manifest["files"].update({name: manifest["files"]["text.onnx"]}))
    before = tree(tmp_path)
    result = cli("zoo", "pull", "toy", "--zoo", server.url, "--out", tmp_path / "x/y/z/out")
    assert result.code == 1 and "not a plain file name" in result.err
    assert tree(tmp_path) == before and len(server.requests) == 2


@pytest.mark.parametrize(
    "files",
    [{"big": 10**12}, {"big": 10**12, "minus": -(10**12)}, {f"f{n}": 1 for n in range(40)}],
    ids=["size", "negative size", "count"],
)
def test_a_manifest_cannot_ask_for_a_boundless_download(server, zoo, files):
    forge(zoo, lambda manifest: manifest["files"].update({k: {"sha256": "", "size": n} for k, n in files.items()}))
    with pytest.raises(OutlenError, match="is refused"):
        resolve("toy", server.url)
    assert len(server.requests) == 2


@pytest.mark.parametrize("file", ["index.json", "manifest.json", "text.onnx"])
def test_an_endless_body_is_cut_off(server, file):
    finished = []

    def endless(handler):
        reply(200)(handler)
        with suppress(OSError):
            for _ in range(200):
                handler.wfile.write(bytes(1 << 20))
            finished.append(True)

    server.faults[file] = endless
    with pytest.raises(OutlenError, match=r"too large|damaged"):
        resolve("toy", server.url)
    assert not finished


def test_a_slow_download_has_a_deadline(server, monkeypatch):
    monkeypatch.setattr(web, "DEADLINE_S", -1)
    with pytest.raises(OutlenError, match="took over"):
        resolve("toy", server.url)


def test_another_host_is_contacted_only_when_allowed_and_never_gets_the_token(server, zoo, monkeypatch):
    monkeypatch.setenv("OUTLEN_ZOO_TOKEN", "dummy")
    monkeypatch.setenv("OUTLEN_ZOO_TOKEN_FOR", server.url)
    with faulty_web(zoo) as storage:
        server.faults["text.onnx"] = reply(302, Location=f"http://localhost:{storage.server_port}/toy/1/text.onnx")
        with pytest.raises(OutlenError, match="OUTLEN_ZOO_REDIRECT_HOSTS=localhost"):
            resolve("toy", server.url)
        assert not storage.requests
        monkeypatch.setenv("OUTLEN_ZOO_REDIRECT_HOSTS", "localhost")
        assert outlen.load("toy", zoo=server.url).predict("x").expected_tokens == 10
    assert [headers["Authorization"] for _, headers in storage.requests] == [None]
    assert {headers["Authorization"] for _, headers in server.requests} == {"Bearer dummy"}


@pytest.mark.parametrize(
    ("usual_zoo", "token_for", "sent"),
    [
        ("", "", False),
        ("https://example.org/zoo", "", False),
        ("{url}/other", "", True),
        ("{url}", "https://example.org", False),
        ("", "{url}/zoo/", True),
        ("", "{host}", False),  # which means HTTPS
        ("", "http://[", False),
    ],
)
def test_the_token_goes_only_to_the_server_that_it_is_for(server, monkeypatch, usual_zoo, token_for, sent):
    for name, value in {"ZOO": usual_zoo, "ZOO_TOKEN_FOR": token_for, "ZOO_TOKEN": "dummy"}.items():
        monkeypatch.setenv(f"OUTLEN_{name}", value.format(url=server.url, host=server.url.removeprefix("http://")))
    server.faults["text.onnx"] = reply(401)
    with pytest.raises(OutlenError, match="Check .OUTLEN_ZOO_TOKEN" if sent else f"TOKEN_FOR={server.url}$"):
        resolve("toy", server.url)
    assert {headers["Authorization"] for _, headers in server.requests} == {"Bearer dummy" if sent else None}


def test_a_redirect_cannot_lead_to_a_local_file(server, zoo):
    server.faults["index.json"] = reply(302, Location=(zoo / "index.json").as_uri())
    with pytest.raises(OutlenError, match="file: address"):
        resolve("toy", server.url)


@pytest.mark.parametrize(
    ("page", "files"),
    [
        ("huggingface.co/team/models/tree/main", "team/models/resolve/main"),
        ("huggingface.co/team/models/tree/v2/zoo/", "team/models/resolve/v2/zoo"),
        ("huggingface.co/team/models/blob/main/zoo/index.json", "team/models/resolve/main/zoo"),
        ("huggingface.co/team/models/resolve/main/zoo", "team/models/resolve/main/zoo"),
        ("huggingface.co/datasets/team/models", "datasets/team/models/resolve/main"),
        ("hf.co/datasets/team/models/tree/main", "datasets/team/models/resolve/main"),
        ("hf.co/team/tree", "team/tree/resolve/main"),
    ],
)
def test_a_hugging_face_page_means_its_files(page, files):
    assert web.Web(f"https://{page}").location == f"https://huggingface.co/{files}"


def test_hugging_face_addresses():
    """Only addresses are worked out here. Nothing is sent."""
    store = web.Web("https://huggingface.co/team/models/")
    index = store.where("index.json")
    assert index == "https://huggingface.co/team/models/resolve/main/index.json"
    assert store._redirect(index, "https://cdn.hf.co/blob?key=a%2Fb") == "https://cdn.hf.co/blob?key=a%2Fb"
    for target in ("https://nothf.co/blob", "http://cdn.hf.co/blob"):
        with pytest.raises(OutlenError):
            store._redirect(index, target)


def test_a_password_in_the_address_is_refused_and_not_printed(cli, server):
    result = cli("zoo", "list", "--zoo", server.url.replace("//", "//me:hunter2@"))
    assert result.code == 2 and "hunter2" not in result.err and not server.requests


def test_an_alias_that_the_zoo_removed_does_not_come_back_offline(tmp_path):
    add(tmp_path / "zoo", tmp_path / "run")
    index = (tmp_path / "zoo/index.json").read_bytes()
    add(tmp_path / "zoo", tmp_path / "again", alias="production")
    with faulty_web(tmp_path / "zoo") as server:
        outlen.load("toy@production", zoo=server.url)
        (tmp_path / "zoo/index.json").write_bytes(index)
        with pytest.raises(outlen.OutlenError, match="no alias"):
            outlen.load("toy@production", zoo=server.url)
    with pytest.raises(outlen.OutlenError, match="no copy"):
        outlen.load("toy@production", zoo=server.url)
