"""The example code of an exported model's card."""

import re


def load_card_function(model_directory):
    """Execute the code in the card, which must not use this package, and return its `predict`."""
    [code] = re.findall(r"```python\n(.*?)```", (model_directory / "README.md").read_text("utf-8"), re.DOTALL)
    assert "t2t_mtl" not in code
    namespace = {}
    exec(code, namespace)
    return namespace["predict"]
