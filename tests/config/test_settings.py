import base64
import json

import pytest

from zero_ext import ConfigError, ZeroExtWarning
from zero_ext.config.settings import Settings, parse_section
from zero_ext.config.source import read_config, settings_in


@pytest.mark.parametrize("section", [{}, True])
def test_defaults(section):
    assert parse_section(section).model_dump() == {
        "enabled": True,
        "timeout": None,
        "startup_timeout": 60,
        "slow_rank_warning": 60,
        "checkpoint": {"enabled": True},
        "gather": {"enabled": True, "bucket_size": 2**26, "check_ranks": True, "undeclared_writes": "warn"},
        "pipeline": {
            "enabled": True,
            "schedule": None,
            "overlap": False,
            "stages": None,
            "partition": None,
            "memory_budget": None,
            "reduce": None,
            "move": "auto",
            "layers": None,
        },
        "cache": {"policy": "pressure", "every": None, "gc_every": None},
        "watch": {"enabled": False, "report_dir": "zero_ext_report"},
    }


def test_a_flag_stands_for_a_section():
    assert not parse_section(False).enabled
    settings = parse_section({"gather": False, "cache": False, "watch": True})
    assert (settings.gather.enabled, settings.cache.policy, settings.watch.enabled) == (False, "off", True)


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        *[(text, 2**26) for text in ("64MiB", " 64 mib ", "64Mi", "0.0625 GiB")],
        *[(value, 64_000_000) for value in ("64 MB", "64M", 6.4e7, "6.4e7", "64_000_000", "64\u00a0MB")],
        ("512 bytes", 512),
    ],
)
def test_sizes_as_people_type_them(typed, size):
    assert parse_section({"gather": {"bucket_size": typed}}).gather.bucket_size == size


@pytest.mark.parametrize(
    "typed", [0, -1, True, None, "auto", "1,5 MB", "64 XB", "64 MB each", "1.2.3", float("nan"), "inf", [64]]
)
def test_bad_sizes(typed):
    with pytest.raises(ConfigError, match=r"zero_ext\.gather\.bucket_size: .* positive size"):
        parse_section({"gather": {"bucket_size": typed}})


def test_lists_and_computed_sizes():
    pipeline = parse_section({"pipeline": {"partition": [0, "3", 2.0], "memory_budget": ["1KiB", 1000.5]}}).pipeline
    assert (pipeline.partition, pipeline.memory_budget) == ((0, 3, 2), (1024, 1000))


@pytest.mark.parametrize(("typed", "name"), [("1F1B", "1f1b"), ("DualPipe-V", "dualpipev"), ("V-Half", "v_half")])
def test_names_as_people_type_them(typed, name):
    assert parse_section({"pipeline": {"schedule": typed}}).pipeline.schedule == name


@pytest.mark.parametrize("every", [10, 10.0, "10", 1e1])
def test_every_alone_selects_interval(every):
    cache = parse_section({"cache": {"every": every}}).cache
    assert (cache.policy, cache.every) == ("interval", 10)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"cache": {"evry": 1}}, "zero_ext.cache.evry: unknown key. Did you mean zero_ext.cache.every?"),
        ({"gahter": {}}, "Did you mean zero_ext.gather?"),
        ({"schedule": "zbv"}, "Did you mean zero_ext.pipeline.schedule?"),
        ({"watch": {"enable": True}}, "Did you mean zero_ext.watch.enabled?"),
        ({"pipeline": {"schedule": "gpipe"}}, "1f1b, zb1p, interleaved, dualpipev, zbv, v_half"),
        ({"pipeline": {"overlap": "auto"}}, "true and false"),
        ({"cache": {"every": 0}}, "1 or more"),
        ({"cache": {"every": 2.5}}, "whole number"),
        ({"cache": {"every": True}}, "whole number"),
        ({"cache": {"policy": "interval"}}, 'needs "every"'),
        ({"cache": {"policy": "off", "every": 3}}, "no effect"),
        ({"pipeline": {"partition": [3, True]}}, "partition: [3, True] is not valid: give a list with the number"),
        ({"pipeline": {"partition": []}}, "such as [7, 5]"),
        ({"pipeline": {"memory_budget": ["1GB", "2,5 GB"]}}, "memory_budget: ['1GB', '2,5 GB'] is not valid: give a"),
        ({"pipeline": {"memory_budget": []}}, "positive size"),
        ({"timeout": "inf"}, "positive number of seconds"),
        ({"timeout": -1}, "positive number of seconds"),
        (None, "an object with keys, true or false"),
    ],
)
def test_errors_say_how_to_mend_them(section, message):
    with pytest.raises(ConfigError) as error:
        parse_section(section)
    assert message in str(error.value)


def test_every_problem_is_listed():
    with pytest.raises(ConfigError) as error:
        parse_section({"cache": {"evry": 1}, "gather": {"undeclared_writes": "keep"}})
    assert len(str(error.value).splitlines()) == 2


@pytest.mark.parametrize(
    "config", [{"zero-ext": {}}, {"ZeroExt": {}}, {"zero_exts": True}, {"zero_optimization": {"zero_ext": {}}}]
)
def test_a_near_miss_of_the_section_warns(config):
    with pytest.warns(ZeroExtWarning, match="is not read"):
        assert settings_in(config) is None


@pytest.mark.filterwarnings("error")
def test_deepspeeds_own_keys_are_no_near_miss():
    assert settings_in({"zero_optimization": {}, "zero_allow_untested_optimizer": True, "zero_ext": {}}) == Settings()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    path = tmp_path / "ds.json"
    path.write_bytes('// é\r\n{\r\n "zero_ext": {"cache": {"every": 2,},}, # why\r\n}\r\n'.encode(encoding))
    assert read_config(path) == read_config(str(path)) == {"zero_ext": {"cache": {"every": 2}}}


def test_base64():
    config = {"zero_ext": {"cache": {"every": 2}}}
    assert read_config(base64.urlsafe_b64encode(json.dumps(config).encode()).decode()) == config


@pytest.mark.parametrize(
    ("text", "message"), [("", "empty"), ('{"a": 1, "a": 2}', "twice"), ("[1]", "object"), ('{"a": [1', "cannot read")]
)
def test_unreadable_files(tmp_path, text, message):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_config(tmp_path / "ds.json")
