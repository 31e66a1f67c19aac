"""Whether a person sent a prompt, or their front end did."""

import re

# How Open WebUI's default task prompts open, in old and new releases. Operators can reword a template, but the
# front end still parses the answer by its JSON key, so that is the second clue.
_OPENINGS = {
    "title": r"(?:Create|Generate) a concise,? (?:3-5 word )?title (?:with an emoji|summarizing the chat history)",
    "tags": r"Generate 1-3 broad tags",
    "follow_up": r"Suggest 3-5 relevant follow-up questions",
    "query": r"Analyze the chat history to determine the necessity of generating search queries",
    "autocomplete": r"You are an autocompletion system",
    "image_prompt": r"Generate a detailed prompt for a[mn] image generation task",
    "compaction": r"Summarize the conversation history that will be compacted",
    "emoji": r"Your task is to reflect the speaker's likely facial expression",
}
_OPENING = re.compile(r"\s*(?:### Task:\s*)?(?:" + "|".join(f"(?P<{k}>{v})" for k, v in _OPENINGS.items()) + ")")
_KEYS = {"title": "title", "tags": "tags", "follow_ups": "follow_up", "queries": "query"}
_KEY = re.compile(r'\{\s*"(' + "|".join(_KEYS) + r')"\s*:')


def kind_of(prompt: str, system: str | None = None) -> str:
    """The name of the background call that this prompt is, or "chat"."""
    if opening := _OPENING.match(prompt):
        return opening.lastgroup or "chat"
    if system and system.startswith("Available Tools:") and prompt.startswith(("Query:", "History:")):
        return "tool_choice"
    if "<chat_history>" not in prompt:
        return "chat"
    key = _KEY.search(prompt.partition("<chat_history>")[0])
    return _KEYS[key[1]] if key else "chat"
