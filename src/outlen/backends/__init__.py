"""Wire protocols' replies, and the client."""
