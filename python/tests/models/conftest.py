import pytest

pytest.importorskip("transformers")

from heedful.compat import _fallback
from heedful.transformers import _forward, _notice


@pytest.fixture
def calls(monkeypatch):
    """The options of each call that reached `heedful.attention` and returned."""
    seen, attention = [], _forward.attention

    def spy(q, k, v, **options):
        out = attention(q, k, v, **options)
        seen.append({name: value for name, value in options.items() if value is not None})
        return out

    monkeypatch.setattr(_forward, "attention", spy)
    return seen


@pytest.fixture(autouse=True)
def no_warning_given_yet():
    _notice.given.clear()
    _fallback._warned.clear()
