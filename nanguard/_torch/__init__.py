"""Every private interface of torch. Each is looked up when it is first used, and none on import."""
