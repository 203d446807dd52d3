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
        ("corrections: {tis: {}}\nguard: stop\ncorrections: {opsm: {}}", "key 'corrections' in lines 1 and 3"),
        ("corrections:\n  tis: {upper: 2, 'upper': 3}", "duplicate key 'upper'"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(TimError, match=message):
        load_recipes(tmp_path / "mine.yaml")


def test_a_key_may_replace_one_that_yaml_merges_in(tmp_path):
    (tmp_path / "MINE.YAML").write_text("corrections:\n  tis: {<<: {upper: 2, lower: 0.5}, upper: 3}")
    assert load_recipes(tmp_path / "MINE.YAML").corrections["tis"]["upper"] == 3


@pytest.mark.parametrize(
    ("before", "text", "after", "warns"),
    [
        ([], "corrections:\n  tis:\n", [], True),
        (["opsm"], "tim:\n  corrections:\n    tis:\n", [], True),
        (["moe"], "corrections:\n  tis:\n", [], False),
        ([], "defaults: [dense]\ncorrections:\n  tis:\n", [], False),
        ([], "corrections:\n  tis: false\n", [], False),
        ([], "corrections:\n  tis:\n", ["tis"], False),
    ],
)
def test_a_bare_key_is_off_and_warns_if_it_turned_nothing_off(tmp_path, capsys, before, text, after, warns):
    (tmp_path / "mine.yaml").write_text(text)
    assert ("tis" in load_recipes([*before, tmp_path / "mine.yaml", *after]).corrections) == bool(after)
    assert ("mine.yaml, corrections.tis has no value, so it is off" in capsys.readouterr().err) == warns
