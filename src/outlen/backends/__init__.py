"""Wire protocols of LLM servers, and the replay client."""
