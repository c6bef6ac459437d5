"""Hugging Face language models: their configs, one decoder for all families, their weights and their tokenizers."""
