"""The stateless HTTP and WebSocket front. It moves messages, and never loads torch."""
