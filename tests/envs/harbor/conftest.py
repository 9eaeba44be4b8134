from harbor_tasks import harbor  # noqa: F401
