"""Adapters on every family in the registry, against PEFT."""

import adapters
import pytest
from test_registry import CONVERTIBLE, MODELS


@pytest.mark.parametrize("family", MODELS)
def test_adapters_on_safetensors_and_gguf(family, tmp_path):
    kind, case = CONVERTIBLE.get(family, MODELS[family])
    adapters.check_family(family, kind(tmp_path / "base", case), tmp_path)
