"""Schedulers assign runnable lanes to workers: `local` on threads, `aws` on Step Functions."""
