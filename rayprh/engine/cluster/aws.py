"""The node provider that cluster.yaml names: Ray's AWS provider, plus account validation and setup."""

import copy
import ipaddress
import json
import re
import time
from typing import Any

import boto3
import click
from botocore.exceptions import BotoCoreError, ClientError
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

from rayprh.engine.cluster import launch_record
from rayprh.engine.cluster.nodes import parse_node_groups

Config = dict[str, Any]

_BUCKET_PATTERN = re.compile(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]")
_MIN_PREFIX_LENGTH = 8
_IAM_PROPAGATION_SECONDS = 15  # Until EC2 accepts a new instance profile.
_GPU_SPOT_QUOTA_CODE = "L-3819A6DF"  # All G and VT Spot Instance Requests, in vCPUs.
_LIFECYCLE_RULE_ID = "rayprh-abort-incomplete-uploads"


class Provider(AWSNodeProvider):
    """Used by `ray up` and `ray down`. The head node scales the cluster with Ray's own provider."""

    @staticmethod
    def bootstrap_config(cluster_config: Config) -> Config:
        """Validate the settings, and create the bucket, security group and roles that are missing."""
        config = copy.deepcopy(cluster_config)
        _check_settings(config["provider"])
        try:
            _prepare_account(config)
            config = AWSNodeProvider.bootstrap_config(config)
        except (BotoCoreError, ClientError) as error:
            raise click.ClickException(f"cannot prepare the AWS account: {error}") from None
        config["provider"]["launcher_auth"] = config["auth"]
        return config

    def prepare_for_head_node(self, cluster_config: Config) -> Config:
        """Return the head node's copy of the config, and record the launch on this machine."""
        provider = cluster_config["provider"] | {"type": "aws"}
        del provider["module"]
        auth = provider.pop("launcher_auth")  # The head's `auth` refers to its own copy of the key.
        config = cluster_config | {"provider": provider}
        launch_record.save_cluster_record(config | {"auth": auth, "file_mounts": {}})
        return config

    def cleanup_cluster_resources(self) -> None:
        """Finish `ray down`. The bucket is kept; the roles and the security group are free of charge."""
        launch_record.delete_cluster_record(self.cluster_name)
        if bucket := self.provider_config.get("bucket"):
            click.echo(
                f"The bucket {bucket} is kept and billed, at about $23 a month per TB. To delete its "
                f"features: rayprh prune --features --delete --storage s3://{bucket}/store"
            )


def _check_settings(provider: Config) -> None:
    violations = []
    bucket, addresses = provider.get("bucket"), provider.get("ssh_from")
    if not isinstance(bucket, str) or not _BUCKET_PATTERN.fullmatch(bucket):
        violations.append(
            f"provider.bucket is {bucket!r}; expected an S3 bucket name, in lower case and without s3://"
        )
    try:
        network = ipaddress.IPv4Network(str(addresses))
    except ValueError:
        violations.append(
            f"provider.ssh_from is {addresses!r}; expected your client's IPv4 range, such as "
            "203.0.113.7/32 (`curl https://checkip.amazonaws.com` prints your address)"
        )
    else:
        provider["ssh_from"] = str(network)
        if network.prefixlen < _MIN_PREFIX_LENGTH:
            violations.append(f"provider.ssh_from is {network}, which allows SSH too broadly; narrow it")
    if violations:
        raise click.ClickException("\n  ".join(["edit the cluster file; nothing was created:", *violations]))


def _prepare_account(config: Config) -> None:
    provider, name = config["provider"], config["cluster_name"]
    session, bucket = boto3.Session(region_name=provider["region"]), provider["bucket"]
    _ensure_bucket(session.client("s3"), bucket, provider["region"])
    _ensure_lifecycle_rule(session.client("s3"), bucket)
    check_gpu_quota(session.client("service-quotas"), config)
    group = _ensure_security_group(session.client("ec2"), f"{name}-nodes", provider["ssh_from"])

    storage_statement = _build_statement(
        ["s3:ListBucket", "s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"],
        [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"],
    )
    worker, head = (f"{name}-{provider['region']}-{role}" for role in ("worker", "head"))
    scaling_statements = [
        _build_statement(["ec2:Describe*", "ec2:RunInstances", "ec2:CreateTags"], "*"),
        _build_statement("ec2:TerminateInstances", "*", {"ec2:ResourceTag/ray-cluster-name": name}),
        _build_statement("iam:PassRole", f"arn:aws:iam::*:role/{worker}"),
        _build_statement("iam:CreateServiceLinkedRole", "*", {"iam:AWSServiceName": "spot.amazonaws.com"}),
        _build_statement("ssm:GetParameters", "arn:aws:ssm:*:*:parameter/aws/service/*"),  # Resolves the AMI.
    ]
    iam = session.client("iam")
    if any(
        [
            _ensure_profile(iam, worker, [storage_statement]),
            _ensure_profile(iam, head, [storage_statement, *scaling_statements]),
        ]
    ):
        time.sleep(_IAM_PROPAGATION_SECONDS)
    for type_name, node_type in config["available_node_types"].items():
        profile = head if type_name == config["head_node_type"] else worker
        node_type["node_config"] = {
            "SecurityGroupIds": [group],
            "IamInstanceProfile": {"Name": profile},
        } | node_type["node_config"]


def _build_statement(
    actions: str | list[str], resources: str | list[str], conditions: Config | None = None
) -> Config:
    statement: Config = {"Effect": "Allow", "Action": actions, "Resource": resources}
    return statement | ({"Condition": {"StringEquals": conditions}} if conditions else {})


def _serialize_policy(statements: list[Config]) -> str:
    return json.dumps({"Version": "2012-10-17", "Statement": statements})


def _ensure_bucket(s3: Any, bucket: str, region: str) -> None:
    try:
        bucket_region = s3.get_bucket_location(Bucket=bucket)["LocationConstraint"] or "us-east-1"
    except s3.exceptions.NoSuchBucket:
        location = (
            {} if region == "us-east-1" else {"CreateBucketConfiguration": {"LocationConstraint": region}}
        )
        s3.create_bucket(Bucket=bucket, **location)
        return
    except ClientError as error:
        if error.response["Error"]["Code"] != "AccessDenied":
            raise
        raise click.ClickException(
            f"access to the bucket {bucket} is denied; if another account owns it, change provider.bucket"
        ) from None
    if bucket_region != region:
        raise click.ClickException(
            f"the bucket {bucket} is in {bucket_region} and the cluster in {region}, "
            "so every read would be billed; change provider.region or provider.bucket"
        )


def _ensure_lifecycle_rule(s3: Any, bucket: str) -> None:
    """Expire the store's incomplete multipart uploads, which a terminated node leaves and S3 bills."""
    try:
        rules = s3.get_bucket_lifecycle_configuration(Bucket=bucket)["Rules"]
    except ClientError as error:
        if error.response["Error"]["Code"] != "NoSuchLifecycleConfiguration":
            raise
        rules = []
    if all(rule.get("ID") != _LIFECYCLE_RULE_ID for rule in rules):
        rule = {
            "ID": _LIFECYCLE_RULE_ID,
            "Status": "Enabled",
            "Filter": {"Prefix": "store/"},
            "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 1},
        }
        s3.put_bucket_lifecycle_configuration(Bucket=bucket, LifecycleConfiguration={"Rules": [*rules, rule]})


def check_gpu_quota(quotas: Any, config: Config) -> None:
    """Print a warning if the account's quota of G spot instances is below what `config` can launch.

    `quotas` is a Service Quotas client. A quota that cannot be read is skipped.
    """
    groups = parse_node_groups(config)
    required_vcpus = max((group.nodes * group.cpus for group in groups if group.gpus), default=0)
    try:
        quota = quotas.get_service_quota(ServiceCode="ec2", QuotaCode=_GPU_SPOT_QUOTA_CODE)["Quota"]["Value"]
    except (BotoCoreError, ClientError):
        return
    if quota < required_vcpus:
        click.echo(
            f'Warning: the quota "All G and VT Spot Instance Requests" is {quota:g} vCPUs, and this cluster '
            f"can use {required_vcpus:g}. Runs will have fewer GPUs; request an increase in Service Quotas.",
            err=True,
        )


def _ensure_security_group(ec2: Any, name: str, ssh_from: str) -> str:
    """Return a group that allows its members and SSH from `ssh_from`. Ray's allows all SSH."""
    groups = ec2.describe_security_groups(Filters=[{"Name": "group-name", "Values": [name]}])[
        "SecurityGroups"
    ]
    group = groups[0] if groups else ec2.create_security_group(GroupName=name, Description="rayprh nodes")
    group_id, rules = group["GroupId"], group.get("IpPermissions", [])
    if address_rules := [rule for rule in rules if rule.get("IpRanges")]:
        ec2.revoke_security_group_ingress(GroupId=group_id, IpPermissions=address_rules)
    required_rules = [{"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": ssh_from}]}]
    if not any(rule.get("UserIdGroupPairs") for rule in rules if rule not in address_rules):
        required_rules.append({"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group_id}]})
    ec2.authorize_security_group_ingress(GroupId=group_id, IpPermissions=required_rules)
    return str(group_id)


def _ensure_profile(iam: Any, name: str, statements: list[Config]) -> bool:
    """Create or update a role and its instance profile, and return whether the profile is new."""
    trust = {"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"}
    try:
        iam.get_role(RoleName=name)
    except iam.exceptions.NoSuchEntityException:
        iam.create_role(RoleName=name, AssumeRolePolicyDocument=_serialize_policy([trust]))
    iam.put_role_policy(RoleName=name, PolicyName="rayprh", PolicyDocument=_serialize_policy(statements))
    try:
        profile = iam.get_instance_profile(InstanceProfileName=name)
    except iam.exceptions.NoSuchEntityException:
        profile = iam.create_instance_profile(InstanceProfileName=name)
    if is_new := not profile["InstanceProfile"]["Roles"]:
        iam.add_role_to_instance_profile(InstanceProfileName=name, RoleName=name)
    return is_new
