from qforge.cli.operators import op
from qforge.cli.terminal import exit_status
from tests.targets.ascend.operators.cases import operator, save, save_add_case


def status(*arguments):
    return exit_status(lambda: op(list(map(str, arguments))))


def test_check_and_generate(tmp_path, capsys):
    file = save(tmp_path, operator())
    assert status("check", file) == 0
    assert "ScaleCustom: 2 type combinations" in capsys.readouterr().out
    assert status("generate", file, "--output_dir", tmp_path / "out", "--framework", "tf") == 0
    assert (tmp_path / "out/framework/tf_plugin/tensorflow_scale_custom_plugin.cc").is_file()


def test_a_mismatch_is_a_failed_check_unless_it_is_tolerated(tmp_path, capsys):
    case = save_add_case(tmp_path, error=1)
    assert status("debug", case) == 3
    assert "1 of 16,384 values differ" in capsys.readouterr().out
    assert status("debug", case, "--atol", 2) == 0


def test_bad_input(tmp_path, capsys):
    file = save(tmp_path, operator())
    for arguments in [], ["run", file], ["check"], ["check", tmp_path], ["debug", file, "--block_num", 0]:
        assert status(*arguments) == 2
    assert status("generate", file, "--output_dir", file) == 2
    assert status("debug", file) == 2
    assert "is an operator definition" in capsys.readouterr().err
