"""Write config.md's tables from the schema. From the checkout: python -m docs.make_config_page"""

from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from letrinha.config import FIELDS, Config

PAGE = Path(__file__).with_name("config.md")
MARK = "<!-- The rest is written by: python -m docs.make_config_page -->\n"
SIGNS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def describe(key: str, field: FieldInfo) -> str:
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    limits = [
        f"{sign} {getattr(rule, name):g}"
        for rule in field.metadata
        for name, sign in SIGNS.items()
        if hasattr(rule, name)
    ]
    shown = str(field.default).replace("'", "").lower()
    default = "" if field.default in (None, []) else f"`{shown}`"
    return f"| `{key}` | {default} | {', '.join([*choices, *limits])} | {field.description} |\n"


def page() -> str:
    text = PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK
    for section in Config.model_fields:
        text += f"\n## {section}\n\n| Key | Default | Allowed | Meaning |\n|---|---|---|---|\n"
        text += "".join(describe(k, f) for k, f in FIELDS.items() if k.startswith(f"{section}."))
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
