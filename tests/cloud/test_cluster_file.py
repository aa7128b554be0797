"""cluster.yaml and its provider, against Ray's validation and moto's in-process mock of AWS."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from unittest.mock import Mock

import boto3
import click
import moto
import pytest
import yaml

from rayprh.engine.cluster import aws

ROOT = Path(__file__).parents[2]
REGION = "us-west-2"


def read_config(**provider_settings):
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    config["provider"] |= provider_settings
    return config


@pytest.fixture(scope="module")
def mock_account(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))  # Ray writes a key into ~/.ssh.
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
        patch.delenv("AWS_ENDPOINT_URL", raising=False)
        patch.setattr(aws, "_IAM_PROPAGATION_SECONDS", 0)
        with moto.mock_aws():
            yield boto3.Session(region_name=REGION)


@pytest.fixture(scope="module")
def resolved_config(mock_account):
    """The config after two bootstraps with different SSH ranges, on a bucket with a lifecycle rule."""
    s3 = mock_account.client("s3")
    s3.create_bucket(Bucket="results", CreateBucketConfiguration={"LocationConstraint": REGION})
    rule = {"ID": "existing", "Status": "Enabled", "Filter": {"Prefix": "tmp/"}, "Expiration": {"Days": 3}}
    s3.put_bucket_lifecycle_configuration(Bucket="results", LifecycleConfiguration={"Rules": [rule]})
    aws.Provider.bootstrap_config(read_config(bucket="results", ssh_from="198.51.100.0/24"))
    return aws.Provider.bootstrap_config(read_config(bucket="results", ssh_from="203.0.113.7"))


def get_node_configs(config):
    return {name: node_type["node_config"] for name, node_type in config["available_node_types"].items()}


def test_cluster_file_matches_rays_schema():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(read_config())
    validate_config(config)
    assert "uv venv" in " ".join(config["worker_setup_commands"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"(?s)provider\.bucket is 'FILL-IN'.*provider\.ssh_from is 'FILL-IN'"),
        ({"bucket": "results", "ssh_from": "0.0.0.0/0"}, "allows SSH too broadly"),
    ],
)
def test_invalid_settings_are_rejected_before_any_aws_call(monkeypatch, settings, message):
    monkeypatch.setattr(aws, "boto3", None)
    with pytest.raises(click.ClickException, match=message):
        aws.Provider.bootstrap_config(read_config(**settings))


@pytest.mark.parametrize("name", ["gpu", "ddp", "cpu"])
def test_fallback_type_has_equal_resources_and_lower_priority(name):
    node_types = read_config()["available_node_types"]
    preferred, fallback = node_types[name], node_types[f"{name}_fallback"]
    assert fallback["resources"] == preferred["resources"]
    assert fallback["priority"] < preferred["priority"]
    assert fallback["node_config"]["InstanceType"] != preferred["node_config"]["InstanceType"]


def test_only_workers_are_spot_instances_with_a_watchdog():
    for name, node in get_node_configs(read_config()).items():
        assert ("InstanceMarketOptions" in node) == ("UserData" in node) == (name != "head")


@pytest.mark.parametrize(("quota", "is_warned"), [(64, True), (192, False)])
def test_low_gpu_quota_prints_a_warning(capsys, quota, is_warned):
    aws.check_gpu_quota(
        Mock(**{"get_service_quota.return_value": {"Quota": {"Value": quota}}}), read_config()
    )
    assert ("can use 192" in capsys.readouterr().err) == is_warned


@pytest.mark.integration
def test_bootstrap_creates_a_missing_bucket_in_the_clusters_region(mock_account):
    aws._ensure_bucket(s3 := mock_account.client("s3"), "new-bucket", REGION)
    assert s3.get_bucket_location(Bucket="new-bucket")["LocationConstraint"] == REGION


@pytest.mark.integration
def test_security_group_allows_only_the_latest_ssh_range_and_its_members(mock_account, resolved_config):
    (group_id,) = {
        group for node in get_node_configs(resolved_config).values() for group in node["SecurityGroupIds"]
    }
    (group,) = mock_account.client("ec2").describe_security_groups(GroupIds=[group_id])["SecurityGroups"]
    rules = group["IpPermissions"]
    assert [(rule["ToPort"], ip["CidrIp"]) for rule in rules for ip in rule["IpRanges"]] == [
        (22, "203.0.113.7/32")
    ]
    assert [pair["GroupId"] for rule in rules for pair in rule["UserIdGroupPairs"]] == [group_id]


@pytest.mark.integration
def test_every_node_can_use_the_bucket_and_only_the_head_can_launch(mock_account, resolved_config):
    iam = mock_account.client("iam")
    for name, node in get_node_configs(resolved_config).items():
        profile = iam.get_instance_profile(InstanceProfileName=node["IamInstanceProfile"]["Name"])
        (role,) = profile["InstanceProfile"]["Roles"]
        policy = json.dumps(
            iam.get_role_policy(RoleName=role["RoleName"], PolicyName="rayprh")["PolicyDocument"]
        )
        assert "arn:aws:s3:::results/*" in policy
        assert ("ec2:RunInstances" in policy) == (name == "head")


@pytest.mark.integration
def test_bootstrap_adds_one_lifecycle_rule_and_keeps_existing_ones(mock_account, resolved_config):
    existing, added = mock_account.client("s3").get_bucket_lifecycle_configuration(Bucket="results")["Rules"]
    assert existing["ID"] == "existing"
    assert added["AbortIncompleteMultipartUpload"] == {"DaysAfterInitiation": 1}


@pytest.mark.integration
def test_watchdog_tolerates_a_raylet_restart_and_shuts_down_after_its_exit(tmp_path):
    """The script's PATH has only `sh` and stubs. The raylet is up, down, up, down and down."""
    stubs = {
        "systemd-run": 'shift; exec "$@"',
        "sleep": "",
        "pgrep": "read count < count; echo $((count + 1)) > count; test $count = 0 -o $count = 2",
        "shutdown": "read count < count; echo shutdown after $count checks",
    }
    for name, body in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "sh").symlink_to("/bin/sh")
    (tmp_path / "count").write_text("0\n")
    script = get_node_configs(read_config())["gpu"]["UserData"]
    output = subprocess.check_output(
        ["/bin/sh", "-c", script], env={"PATH": str(tmp_path)}, cwd=tmp_path, timeout=60
    )
    assert output == b"shutdown after 5 checks\n"


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.skipif(not shutil.which("uv"), reason="requires uv on PATH")
def test_setup_commands_create_a_working_node_from_an_empty_home(tmp_path):
    config, environment = read_config(), os.environ | {"HOME": str(tmp_path), "PYTHONPATH": ""}
    (tmp_path / "rayprh").mkdir()
    for remote_path, local_path in config["file_mounts"].items():
        copy_path = shutil.copytree if (ROOT / local_path).is_dir() else shutil.copy
        copy_path(ROOT / local_path, tmp_path / remote_path.removeprefix("~/"))
    check = "source ~/.bashrc; which ray; python -c 'import boto3, torch'; rayprh estimate smoke"
    try:
        for command in [*config["setup_commands"], *config["worker_setup_commands"], check]:
            output = subprocess.check_output(
                ["bash", "-ec", command], env=environment, cwd=tmp_path, text=True
            )
        assert f"{tmp_path}/venv/bin/ray" in output
        assert "GPU-hours" in output
    finally:
        shutil.rmtree(tmp_path / "venv", ignore_errors=True)  # pytest would retain several GB.
