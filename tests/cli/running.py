"""Running a command in the test's process."""

from click.testing import CliRunner

from tacticopt.cli.main import cli


def command(*words):
    result = CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
