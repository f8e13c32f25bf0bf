"""Programs that the tests run in processes of their own, on the dry device or a real GPU."""
