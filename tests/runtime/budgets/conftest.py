from tests.support.tenants import within_one_hour

__all__ = ["within_one_hour"]
