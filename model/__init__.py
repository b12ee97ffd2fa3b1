"""The model's source is in letrinha/model/. Start reading at letrinha/model/gpt.py."""

from letrinha.model import GPT, ModelConfig, sinusoidal_table

__all__ = ["GPT", "ModelConfig", "sinusoidal_table"]
