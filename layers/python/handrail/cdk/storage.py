"""The stack's data stores: encrypted, recoverable to a point in time, and kept when the stack is deleted."""

from aws_cdk import Duration, RemovalPolicy
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_s3 as s3
from constructs import Construct

from handrail.cdk.nag import suppress_rules
from handrail.stores.dynamodb.schema import DOCUMENT_PREFIX, INDEXES, JOURNAL_ATTRIBUTES

# Documents that steer runs or report on them. A step may read them and not write them.
CONTROL_NAMESPACES = ("rules", "releases", "keys", "rollups", "totals")
_RECOVERY_DAYS = 35


class Storage(Construct):
    def __init__(self, scope: Construct, id: str, key: kms.IKey | None) -> None:
        super().__init__(scope, id)
        self.key = key
        self.journal = self._create_table(
            "Journal", _make_string_attribute("lane"), _make_number_attribute("seq")
        )
        self.index = self._create_table("Index", _make_string_attribute("pk"), _make_string_attribute("sk"))
        for name, (partition, sort_key) in INDEXES.items():
            # Leases are not projected, so taking one writes to no index.
            self.index.add_global_secondary_index(
                index_name=name,
                partition_key=_make_string_attribute(partition),
                sort_key=_make_number_attribute(sort_key),
                projection_type=dynamodb.ProjectionType.INCLUDE,
                non_key_attributes=["row"],
            )
        day = Duration.days(1)
        self.bucket = s3.Bucket(
            self,
            "Values",
            encryption=s3.BucketEncryption.KMS if key else s3.BucketEncryption.S3_MANAGED,
            encryption_key=key,
            bucket_key_enabled=True if key else None,
            block_public_access=s3.BlockPublicAccess.BLOCK_ALL,
            enforce_ssl=True,
            versioned=True,
            lifecycle_rules=[
                s3.LifecycleRule(
                    noncurrent_version_expiration=Duration.days(_RECOVERY_DAYS),
                    expired_object_delete_marker=True,
                ),
                s3.LifecycleRule(prefix="files/calls/", expiration=day, noncurrent_version_expiration=day),
            ],
            removal_policy=RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE,
        )
        assert self.bucket.policy
        self.bucket.policy.apply_removal_policy(RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE)  # it demands TLS
        suppress_rules(
            self.bucket, {"AwsSolutions-S1": "The journal records each write; CloudTrail can log reads"}
        )

    def build_statements(self, *, control: bool) -> list[iam.PolicyStatement]:
        """Build a role's statements. None may change a journal record; only `control` may write answers."""
        journal, index = self.journal.table_arn, self.index.table_arn
        writes = ["dynamodb:PutItem", "dynamodb:UpdateItem", "dynamodb:DeleteItem"]
        only_step_records = {"ForAllValues:StringEquals": {"dynamodb:Attributes": list(JOURNAL_ATTRIBUTES)}}
        statements = [
            build_allow_statement(["dynamodb:Query"], [journal]),
            build_allow_statement(["dynamodb:PutItem"], [journal], None if control else only_step_records),
            build_allow_statement(["dynamodb:GetItem", "dynamodb:Query", *writes], [index]),
            build_allow_statement(["s3:GetObject", "s3:PutObject"], [self.bucket.arn_for_objects("*")]),
            # Without this, a missing file reads as a denial.
            build_allow_statement(["s3:ListBucket"], [self.bucket.bucket_arn]),
        ]
        if self.key:
            statements.append(
                build_allow_statement(["kms:Decrypt", "kms:GenerateDataKey"], [self.key.key_arn])
            )
        if control:
            return [
                *statements,
                build_allow_statement(["dynamodb:Query"], [f"{index}/index/{name}" for name in INDEXES]),
            ]
        spaces = [f"{DOCUMENT_PREFIX}{space}*" for space in CONTROL_NAMESPACES]
        denial = iam.PolicyStatement(
            effect=iam.Effect.DENY,
            actions=writes,
            resources=[index],
            conditions={"ForAnyValue:StringLike": {"dynamodb:LeadingKeys": spaces}},
        )
        return [*statements, denial]

    def _create_table(
        self, id: str, partition: dynamodb.Attribute, sort_key: dynamodb.Attribute
    ) -> dynamodb.Table:
        encryption = dynamodb.TableEncryption
        return dynamodb.Table(
            self,
            id,
            partition_key=partition,
            sort_key=sort_key,
            billing_mode=dynamodb.BillingMode.PAY_PER_REQUEST,
            encryption=encryption.CUSTOMER_MANAGED if self.key else encryption.AWS_MANAGED,
            encryption_key=self.key,
            point_in_time_recovery_specification=dynamodb.PointInTimeRecoverySpecification(
                point_in_time_recovery_enabled=True
            ),
            removal_policy=RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE,
        )


def build_allow_statement(
    actions: list[str], resources: list[str], conditions: object = None
) -> iam.PolicyStatement:
    return iam.PolicyStatement(actions=actions, resources=resources, conditions=conditions)  # type: ignore[arg-type]


def _make_string_attribute(name: str) -> dynamodb.Attribute:
    return dynamodb.Attribute(name=name, type=dynamodb.AttributeType.STRING)


def _make_number_attribute(name: str) -> dynamodb.Attribute:
    return dynamodb.Attribute(name=name, type=dynamodb.AttributeType.NUMBER)
