"""What a user can say about a file when it cannot be told from the file itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ReadOptions:
    columns: Mapping[str, str] = field(default_factory=dict)  # a trace's field -> the file's name for it
    tokenizer: str | None = None  # a tokenizer.json, or the folder that holds one
    encoding: str | None = None
    decimal: str | None = None  # "." or ","
    format: str | None = None  # csv, json, jsonl, parquet or text
