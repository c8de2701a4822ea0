import harness  # noqa: F401  (before any test, as it sets up a rehearsal)


def pytest_runtest_logreport(report):
    """Prints a failure at once. pytest would wait for the end, which a job that times out never reaches."""
    if report.failed:
        print(f"\n{report.longreprtext}")


pytest_collectreport = pytest_runtest_logreport
