"""Supervised fine-tuning and direct preference optimization of chat models."""
