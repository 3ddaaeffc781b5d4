"""An OpenAI-compatible endpoint over an engine, for training an existing agent and for serving the model."""
