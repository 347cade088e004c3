"""OpenAI's embeddings route, and TabbyAPI's routes for the model behind it."""
