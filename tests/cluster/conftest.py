import signal
from contextlib import closing

import pytest
from cluster.processes import Shell, create_isolated_environment
from cluster.servers import AutoscaledCluster, MockAws
from cluster.studies import TINY_SWEEP_PATH, compute_study
from cluster.write_interceptor import WriteInterceptor


@pytest.fixture(scope="session")
def reference_output(tmp_path_factory):
    """An output directory with the store and the tables of the tiny sweep."""
    compute_study(TINY_SWEEP_PATH, output := tmp_path_factory.mktemp("reference"))
    return output


@pytest.fixture(scope="session")
def create_shell(tmp_path_factory):
    def create_shell_in(directory):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Commands would inherit an ignored SIGINT.
        font_cache = {"MPLCONFIGDIR": str(tmp_path_factory.getbasetemp() / "matplotlib")}
        return closing(Shell(create_isolated_environment(directory / "home") | font_cache, directory))

    return create_shell_in


@pytest.fixture
def shell(create_shell, tmp_path):
    with create_shell(tmp_path) as shell:
        yield shell


@pytest.fixture
def output(tmp_path):
    """The default `--output` of the commands that `shell` starts."""
    return tmp_path / "runs"


@pytest.fixture
def interceptor(shell):
    with closing(WriteInterceptor()) as interceptor:
        shell.environment |= interceptor.variables
        yield interceptor


@pytest.fixture(scope="session")
def aws_server():
    with closing(MockAws()) as aws:
        yield aws


@pytest.fixture
def aws(aws_server, shell):
    aws_server.reset()
    shell.environment["AWS_ENDPOINT_URL"] = aws_server.url
    return aws_server


@pytest.fixture(scope="module")
def shared_cluster(aws_server):
    with closing(AutoscaledCluster(aws_server)) as cluster:
        cluster.wait_for_head()
        yield cluster


@pytest.fixture
def cluster(shared_cluster, aws, shell, tmp_path):
    """The shared cluster, with its token in the file where `ray up` stores it."""
    (token_path := tmp_path / "home" / ".ray" / "auth_token").parent.mkdir(0o700)
    token_path.touch(0o600)
    token_path.write_text(shared_cluster.token)
    shell.environment["TEST_DASHBOARD_PORT"] = str(shared_cluster.dashboard_port)
    shared_cluster.interceptor.reset()
    return shared_cluster
