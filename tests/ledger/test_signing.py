import base64

import pytest

from quantledger.errors import BadInput, Refused
from quantledger.formats import files
from quantledger.ledger.signing import generate_keys, require_signature, sign


def test_one_good_signature_among_others_is_enough_whatever_they_hold(tmp_path):
    private, public = tmp_path / "me.key", tmp_path / "me.pub"
    key_id = generate_keys(private, public)
    good, other = (
        base64.b64decode(sign(each, private.read_bytes(), "").sig) for each in (b"a", b"b")
    )
    assert require_signature(b"a", [b"", b"short", other, good], public) == key_id
    with pytest.raises(Refused, match="not signed with the key"):
        require_signature(b"a", [b"", b"short", other], public)


def test_a_model_given_as_the_key_is_not_read(tmp_path):
    (tmp_path / "model.gguf").write_bytes(bytes(files.MAX_KEY_BYTES + 1))
    with pytest.raises(BadInput, match="limit for a key"):
        require_signature(b"a", [], tmp_path / "model.gguf")
