"""The AWS store, on DynamoDB and S3."""
