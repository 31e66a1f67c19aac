import pytest

from outlen.traces.redact import Redactor, redact

RANDOM = "q7Zr4Kp0Xw9Lm2Bv8Nc5Ty1Hd6Fs3Ga0"


@pytest.mark.parametrize(
    ("secret", "mask"),
    [
        ("first.last+tag@mail.example.co.uk", "[email]"),
        ("zoë@example.org", "[email]"),
        ("+44 20 7946 0958", "[phone]"),
        ("+1 (415) 555-0132", "[phone]"),
        ("(415) 555-0132", "[phone]"),
        ("415.555.0132", "[phone]"),
        ("4155550132", "[phone]"),
        ("020 7946 0958", "[phone]"),
        ("01 99 00 12 34", "[phone]"),
        ("sk-" + "a" * 24, "[key]"),
        ("ghp_" + RANDOM, "[key]"),
        ("AKIA" + "X" * 16, "[key]"),
        (f"eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}", "[key]"),
        (RANDOM, "[key]"),
        ("9f86d081884c7d659a2feaa0c55ad015", "[key]"),
        (f"-----BEGIN RSA PRIVATE KEY-----\n{RANDOM}\nab==\n-----END RSA PRIVATE KEY-----", "[key]"),
    ],
)
def test_masked(secret, mask):
    assert redact(f"Use {secret}. Or '{secret}', 用{secret}吧") == f"Use {mask}. Or '{mask}', 用{mask}吧"


def test_labelled_secrets():
    assert redact("password: hunter22 at db://me:s3cret@host/x") == "password: [key] at db://me:[key]@host/x"
    assert redact('{"api_key": "abcdefgh"} Bearer abc123def') == '{"api_key": "[key]"} Bearer [key]'


@pytest.mark.parametrize(
    "text",
    [
        "Bake at 180 for 25-30 minutes on 2026-03-14 09:20:46, or 01.02.2026",
        "pi is 3.14159265358979 and 1,234,567,890 is large; 192.168.100.200",
        "token = tokenizer.encode(text) in AbstractSingletonProxyFactoryBean",
        "src/main/java/com/example/util2/StringHelpers.java @decorator",
        "a bearer instrument, scikit-learn and sk-learn",
    ],
)
def test_ordinary_text_stays(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    "unit", ["a", "1 ", "a@", "a.", "a'", "eyJ-", "://a:", "token=", "-----BEGIN PRIVATE KEY-----"]
)
def test_long_awkward_text(unit):
    """A quadratic pattern would take many minutes here."""
    assert redact(unit * (300_000 // len(unit)) + "\n! a@example.org").endswith("! [email]")


def test_a_server_masks_a_large_text_in_another_process_and_each_text_once(monkeypatch):
    large = "Zoë\r\nrings +44 20 7946 0958 or cook@example.org. " * 500
    wanted, here = redact(large), []
    monkeypatch.setattr("outlen.traces.redact.redact", lambda text: here.append(text) or redact(text))
    mask = Redactor()
    assert [mask(text) for text in (large, "cook@example.org") * 3] == [wanted, "[email]"] * 3
    assert here == ["cook@example.org"]


def test_what_a_server_remembers_is_bounded(monkeypatch):
    monkeypatch.setattr("outlen.traces.redact._REMEMBERED_CHARS", 5000)
    mask = Redactor()
    assert [mask(str(number)) for number in range(50)] == list(map(str, range(50)))
    assert len(mask._done) < 5
