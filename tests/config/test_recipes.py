import pytest

from tests.launcher import ROOT
from tim_plugin import TimError
from tim_plugin.config.recipes import load_recipes


def test_recipes_extend_and_combine_and_later_ones_win():
    config = load_recipes(
        [ROOT / "examples/my_recipes/tim/ours.yaml", "opsm", {"corrections": {"tis": {"lower": 0.5}}}]
    )
    assert config.corrections["tis"] == {"level": "token", "action": "clip", "lower": 0.5, "upper": 3}
    assert (list(config.corrections), config.denominator) == (["tis", "sequence_rejection", "opsm"], "kept")


@pytest.mark.parametrize("heading", ["", "tim:\n", "# @package _global_\ntim:\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, heading, encoding):
    text = heading + "  corrections:  # θ\n    tis: {lower: 5e-1}\n"
    (tmp_path / "mine.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert load_recipes(str(tmp_path / "mine.yaml")).corrections["tis"]["lower"] == 0.5


@pytest.mark.parametrize(
    "text, message",
    [
        ("defaults: [mine]", "at most 16 deep"),
        ("defaults: [tiss]", "Did you mean 'tis'"),
        ("defaults: [auto]", "auto reads a veRL launch"),
        ("- tis", "holds a list"),
        ("a: [", "cannot read"),
        ("a: !!python/name:os.system", "cannot read"),
        ("#" * 2**21, "is over 1048576 bytes"),
        ("bypas: true", "Did you mean 'bypass'"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(TimError, match=message):
        load_recipes(tmp_path / "mine.yaml")
