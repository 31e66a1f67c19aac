import pytest

from outlen.traces.masking import mask_text, mask_trace
from outlen.traces.record import Trace

RANDOM = "q7Zr4Kp0Xw9Lm2Bv8Nc5Ty1Hd6Fs3Ga0"
SHA, UUID = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b", "550e8400-e29b-41d4-a716-446655440000"


def redact(text):
    return mask_text(text, personal=True)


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
    "unit",
    ["a", "1 ", "a@", "a.", "a'", "eyJ-", "://a:", "token=", "key=a,", "curl ", "sk-", "-----BEGIN PRIVATE KEY-----"],
)
def test_long_awkward_text(unit):
    """A quadratic pattern would take many minutes here."""
    assert redact(unit * (300_000 // len(unit)) + "\n! a@example.org").endswith("! [email]")


def test_a_large_text_is_masked_as_its_parts_are():
    line = "Zoë rings +44 20 7946 0958 or cook@example.org today "
    assert redact(line * 5000) == "Zoë rings [phone] or [email] today " * 5000


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("Why does {} give 401?", "sk-proj-" + RANDOM),
        ("İ 用{}吧", "hf_" + RANDOM),
        ('"log": "line one\\n{}"', "ghp_" + RANDOM),
        ("id {} fails", "AKIA" + "X7" * 8),
        ("postgres://app:{}@db/shop", "PASSWORD"),
        ("redis://:{}@cache:6379", "p@ss:word"),
        ("curl -s -u admin:{} localhost", "letmein"),
        ("Authorization: Bearer {}.", SHA),
        ("Authorization: Basic {}", "YWxpY2U6c2VjcmV0MQ=="),
        ("My password is {}. Is it strong?", "Tr0ub4dor&3"),
        ("password: {}\nuser: app", "letmein"),
        ("DB_PASSWORD={} ./run", "letmein"),
        ("DB_PASS={}", "hunter22"),
        ("Server=db;Pwd={};Port=1", "hunter22"),
        ("mysql --password {} shop", "letmein"),
        ("CREATE USER app PASSWORD '{}';", "letmein"),
        ('connect(password="{}")', "correct horse battery"),
        ('"{{\\"password\\": \\"{}\\"}}"', "Password123!"),
        ("AWS_SECRET_ACCESS_KEY={}", RANDOM + "/x+Y"),
        ("GET /v1?api_key={}&page=2", SHA),
        ("x-api-key: {}", UUID),
        ("My key is {}", RANDOM),
        ("{}\nWhy is it refused?", f"-----BEGIN PRIVATE KEY-----\n{RANDOM}\n{RANDOM}"),
    ],
)
def test_keys_and_passwords_are_always_masked(text, secret):
    masked = text.format("[key]")
    assert mask_text(text.format(secret)) == masked
    assert mask_text(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        f"git revert {SHA}, for order {UUID}; cache key: {SHA}",
        "password: required",
        "Password: 8-20 characters. Forgot your password: click the link. My password is wrong.",
        "def login(user: str, password: str):\n    connect(password=password, token=self.token2)\n    pass\n",
        'password = input("Password: ")\napi_key = os.environ["OPENAI_API_KEY"]\ntoken = tokens[0]',
        "password = hashed\nsorted(rows, key=itemgetter(1), max_token=100000)",
        '{"password": "Enter your password", "key": "user_12345", "token": "hello", "api_key": "YOUR_API_KEY"}',
        "postgres://app:${DB_PASSWORD}@db and http://localhost:8080/a@b, PWD=/home/app2",
        "hf_hub_download_with_retry, npm_package_config_port, sk-learn-pipeline-tutorial, task-0123456789abcdef0123",
        "The secret is patience. The key is C-sharp. A bearer instrument. Bearer YOUR_TOKEN_HERE",
        "What does -----BEGIN PRIVATE KEY----- mean in a file",
        "Write to cook@example.org or ring +44 20 7946 0958",
    ],
)
def test_ordinary_prompts_are_stored_as_typed(text):
    assert mask_text(text) == text


def test_every_text_of_a_trace_is_masked():
    text = f"sk-{RANDOM} cook@example.org"
    extra = {"note": text, "nested": [{"url": "db://a:b@c"}], "password": 123456, "api_key": SHA, "commit": SHA}
    trace = Trace(prompt=text, system=text, error=text, id=SHA, extra=extra)
    for personal, left in ((False, "[key] cook@example.org"), (True, "[key] [email]")):
        masked = mask_trace(trace, personal)
        kept = {"note": left, "nested": [{"url": "db://a:[key]@c"}], "password": "[key]", "api_key": "[key]"}
        assert masked == Trace(prompt=left, system=left, error=left, id=SHA, extra=extra | kept)
        assert mask_trace(masked, personal) == masked


def test_masked_labels_still_tell_people_apart():
    traces = [Trace(prompt="", group=who, client=f"user:{who}") for who in ("a@example.org", "b@example.org")]
    first, second = (mask_trace(trace, personal=True) for trace in traces)
    assert "example" not in repr((first, second))
    assert first.group != second.group and first.client != second.client
