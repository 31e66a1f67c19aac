"""A zoo's pages, and removing versions, in a folder and in a real bucket."""

import io
import shutil
import uuid
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

import outlen
from outlen.common.home import bundled
from outlen.errors import OutlenError
from outlen.zoo import site
from outlen.zoo.aliases import move_alias, move_if_unchanged
from outlen.zoo.index import Move
from outlen.zoo.removal import remove_version
from outlen.zoo.resolve import writable_zoo
from outlen.zoo.stores.folder import Folder
from support.browser import browser
from support.toy import toy_version
from support.zoo import add, bucket_files, faulty_web, reply, seaweedfs, tree, use_s3

MARKUP = '<script>alert(1)</script> <img src=x> [a](b) | `c` "d" &amp;'


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as url:
        yield url


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.real)])
def anywhere(request, tmp_path, monkeypatch):
    if request.param == "folder":
        return str(tmp_path / "zoo")
    use_s3(monkeypatch, request.getfixturevalue("endpoint"), tmp_path)
    return f"s3://zoo/{uuid.uuid4().hex}"


@pytest.fixture
def zoo(tmp_path):
    return tmp_path / "zoo"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def pages(zoo):
    html, markdown = (writable_zoo(zoo).read(name, 1 << 20).decode() for name in ("index.html", "README.md"))
    return Page(html), Page(MarkdownIt("commonmark").enable("table").render(markdown))


def test_each_change_rewrites_both_pages(cli, tmp_path, anywhere):
    metrics = {"text": {"tau": 0.61}, "prompt_length": {"tau": 0.17}}
    add(anywhere, tmp_path / "a", slope=1)
    run = toy_version(tmp_path / "b", metrics=metrics, source_llms=(f"llm {MARKUP}",))
    published = cli("publish", run, "--zoo", anywhere, "--description", MARKUP, "--json").json
    assert published["page"] == f"{anywhere}/index.html"
    cli("zoo", "promote", "toy:2", "staging", "--zoo", anywhere)
    for page in pages(anywhere):
        assert all(text in page.text for text in ("toy:1", 'load("toy@staging"', "0.61", "0.17", f"llm {MARKUP}"))
        assert page.text.count(MARKUP) == 3 and not page.tags & {"script", "img"}
        assert str(tmp_path) not in page.text
    cli("zoo", "remove", "toy:1", "--yes", "--zoo", anywhere)
    assert not any("toy:1" in page.text for page in pages(anywhere))


def test_the_line_on_the_page_loads_the_model(tmp_path, zoo, monkeypatch):
    add(zoo, tmp_path / "a")
    monkeypatch.chdir(zoo)
    scope = {"outlen": outlen}
    exec(next(line for line in pages(zoo)[0].text.splitlines() if "outlen.load" in line), scope)
    assert scope["model"].found.zoo == str(zoo)


def test_an_older_zoo_gains_pages_and_a_damaged_version_hides_no_other(tmp_path, zoo):
    add(zoo, tmp_path / "a", slope=1)
    add(zoo, tmp_path / "b")
    for name in ("index.html", "README.md", "toy/2/manifest.json"):
        (zoo / name).unlink()
    move_alias(Folder(zoo), "toy", 1, "production")
    assert all("toy@production" in page.text and "damaged" in page.text for page in pages(zoo))


def test_a_users_own_or_edited_page_is_kept(cli, tmp_path, zoo):
    zoo.mkdir()
    (zoo / "index.html").write_text("mine")
    result = cli("publish", toy_version(tmp_path / "a", slope=1), "--zoo", zoo)
    assert "is your own" in result.err and str(zoo / "MODELS.html") in result.out
    edited = (zoo / "README.md").read_text().replace("# Model zoo", "# Our models")
    (zoo / "README.md").write_text(edited)
    (zoo / "MODELS.html").write_bytes((zoo / "MODELS.html").read_bytes().replace(b"\n", b"\r\n"))
    add(zoo, tmp_path / "b")
    assert ((zoo / "index.html").read_text(), (zoo / "README.md").read_text()) == ("mine", edited)
    assert all("toy:2" in (zoo / name).read_text() for name in ("MODELS.html", "MODELS.md"))


def test_a_page_that_cannot_be_written_does_not_fail_a_publish(cli, tmp_path, zoo):
    (zoo / "index.html/mine").mkdir(parents=True)
    result = cli("publish", toy_version(tmp_path / "a"), "--zoo", zoo, "--json")
    assert result.json["version"] == 1 and "its pages are not" in result.err


@pytest.mark.real
def test_a_slower_writer_leaves_no_stale_page_in_a_bucket(tmp_path, endpoint, monkeypatch):
    use_s3(monkeypatch, endpoint, tmp_path)
    zoo, html = f"s3://zoo/{uuid.uuid4().hex}", site._html
    add(zoo, tmp_path / "a")

    def overtaken(markdown):
        monkeypatch.setattr(site, "_html", html)
        move_alias(writable_zoo(zoo), "toy", 1, "theirs")
        return html(markdown)

    monkeypatch.setattr(site, "_html", overtaken)
    move_alias(writable_zoo(zoo), "toy", 1, "ours")
    assert all("toy@theirs" in page.text for page in pages(zoo))
    assert bucket_files(endpoint).info(f"{zoo}/index.html")["ContentType"].startswith("text/html")


@pytest.mark.real
def test_the_page_fits_a_phone_and_loads_nothing(cli, tmp_path, zoo):
    shutil.copytree(bundled("zoo"), zoo)
    add(zoo, tmp_path / "a", alias="production", name="a-long-name-" * 5 + "x", description=MARKUP + "W" * 200)
    with browser(tmp_path / "profile") as tab:
        tab.pretend(360)
        tab.open((zoo / "index.html").as_uri())
        assert MARKUP in tab.text and len(tab.heard("Network.requestWillBeSent")) == 1
        assert tab.clipped() == []


def test_a_description_does_not_change_a_published_version(cli, tmp_path, zoo):
    add(zoo, tmp_path / "a")
    before = tree(zoo)
    result = cli("publish", tmp_path / "a", "--zoo", zoo, "--description", "New.")
    assert "keeps its description" in result.err and tree(zoo) == before


@pytest.mark.parametrize(("typed", "removed"), [("y\n", True), ("n\n", False), ("", False)])
def test_remove_asks_first(cli, tmp_path, zoo, monkeypatch, typed, removed):
    add(zoo, tmp_path / "a")
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    result = cli("zoo", "remove", "toy:1", "--zoo", zoo)
    assert (result.code == 0) == removed == (not (zoo / "toy/1/text.onnx").exists())


@pytest.mark.parametrize(
    ("model", "cause"),
    [("toy:1", "toy@production"), ("toy", "by its number"), ("toy:2", "no version 2"), ("bundled/code:1", "part of")],
)
def test_remove_refuses(cli, tmp_path, zoo, model, cause):
    add(zoo, tmp_path / "a", alias="production")
    before = tree(zoo)
    result = cli("zoo", "remove", model, "--yes", "--zoo", zoo)
    assert result.code and cause in result.err and tree(zoo) == before


def test_a_removed_number_is_never_used_again(cli, tmp_path, anywhere):
    def remove(model):
        assert cli("zoo", "remove", model, "--yes", "--zoo", anywhere).code == 0

    def publish_again():
        return cli("publish", tmp_path / "a", "--zoo", anywhere, "--json").json["version"]

    add(anywhere, tmp_path / "other", name="other")
    add(anywhere, tmp_path / "a")
    remove("toy:1")
    assert "was removed" in cli("predict", "toy:1", "x", "--zoo", anywhere).err
    assert publish_again() == 2
    remove("toy:2")
    writable_zoo(anywhere).remove("", ["index.json"])
    assert cli("zoo", "reindex", "--zoo", anywhere, "--json").json == {
        "zoo": anywhere,
        "added": ["other:1"],
        "warnings": [],
    }
    assert publish_again() == 3
    assert cli("zoo", "verify", "--zoo", anywhere).code == 0


def test_an_interrupted_removal_is_finished_by_the_same_command(cli, tmp_path, zoo):
    class Interrupted(Folder):
        def overwrite(self, folder, files):
            raise KeyboardInterrupt

    add(zoo, tmp_path / "a")
    with pytest.raises(KeyboardInterrupt):
        remove_version(Interrupted(zoo), "toy", 1)
    assert cli("zoo", "reindex", "--zoo", zoo, "--json").json["added"] == []
    assert cli("zoo", "remove", "toy:1", "--yes", "--zoo", zoo).code == 0
    assert list(tree(zoo / "toy")) == ["1/README.md"]


def test_a_removed_version_never_means_a_bundled_one(cli, tmp_path):
    add(None, tmp_path / "a", name="recipes")
    cli("zoo", "remove", "recipes:1", "--yes")
    with pytest.raises(OutlenError, match="was removed"):
        outlen.load("recipes:1")
    assert outlen.load("recipes").found.ref.startswith("bundled/")
    assert [move["action"] for move in cli("zoo", "history", "recipes", "--json").json["history"]] == ["remove"]


def test_followers_and_the_cache_cope_with_a_removed_version(tmp_path, zoo, home):
    add(zoo, tmp_path / "a", slope=1)
    add(zoo, tmp_path / "b", slope=2)
    with faulty_web(zoo) as server:
        newest, pinned = (outlen.follow(ref, zoo=server.url, interval=None) for ref in ("toy", "toy:2"))
        remove_version(Folder(zoo), "toy", 2)
        assert not pinned.refresh() and "was removed" in pinned.error
        assert not list(home.glob("cache/*/toy/2"))
        assert pinned.predict("x").expected_tokens == 2
        assert newest.refresh() and newest.predict("x").expected_tokens == 1
        server.faults["index.json"] = reply(503)
        assert outlen.load("toy", zoo=server.url).version == 1


def test_a_rollback_still_holds_once_its_only_version_is_removed(cli, tmp_path, zoo):
    add(zoo, tmp_path / "a")
    store = Folder(zoo)
    move = Move("production", 1, None, "refresh", starting_model="bundled/code:1")
    move_if_unchanged(store, "toy", move, store.index().listing("toy"))
    cli("zoo", "rollback", "toy", "--zoo", zoo)
    remove_version(store, "toy", 1)
    assert outlen.follow("toy@production", zoo=zoo, interval=None).model.found.ref == "bundled/code:1"


def test_history_says_who_and_whether_forced(cli, tmp_path, zoo, monkeypatch):
    for version, (user, flags) in enumerate((("first", ()), ("second", ("--force",))), 1):
        monkeypatch.setenv("LOGNAME", user)
        add(zoo, tmp_path / user, slope=version)
        cli("zoo", "promote", f"toy:{version}", "production", "--zoo", zoo, *flags)
    moves = cli("zoo", "history", "toy", "--zoo", zoo, "--json").json["history"]
    assert [(move["user"], move["forced"]) for move in moves] == [("first", False), ("second", True)]
    rows = cli("zoo", "history", "toy", "--zoo", zoo).out.splitlines()
    assert "forced" not in rows[1] and "second" in rows[2] and "(forced)" in rows[2]
